"""A call on a transformers causal LM, from its arguments to its results, on either path."""
