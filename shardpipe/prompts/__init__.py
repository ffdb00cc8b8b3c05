"""Soft and discrete prompts, built on the public API alone."""
