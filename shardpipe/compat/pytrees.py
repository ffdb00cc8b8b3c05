"""Walking nested tuples, lists, dicts and model outputs. torch keeps these functions in a private module."""

from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]
