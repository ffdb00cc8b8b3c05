"""A call's rows as a tree of tokens, the micro-batches that compute it, and their order in time. No tensors here."""
