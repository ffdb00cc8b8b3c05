"""The former home of `compat/transforms.py`."""

from shardpipe.compat.transforms import active_transform

__all__ = ["active_transform"]
