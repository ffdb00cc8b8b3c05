"""Trials that decide which fast paths are exact for a model."""
