"""The parts of `generate`: its checked arguments, and the forward that transformers' loop calls."""
