"""What transformers, PEFT and TRL expect of a model."""
