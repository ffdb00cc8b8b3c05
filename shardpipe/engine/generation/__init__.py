"""transformers' `generate`, on stages."""
