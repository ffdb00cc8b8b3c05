"""What a cache holds that the caller's mask and positions may not show: a soft prompt's columns, and padding."""

from collections.abc import Mapping
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from shardpipe.engine.inputs.splice import Splice
from shardpipe.partition.model.anatomy import CACHE_NAMES

_PROMPT_LENGTH = "_shardpipe_prompt_length"  # On the cache itself, so that its copies have it too.
_ENDS_IN_PADDING = "_shardpipe_ends_in_padding"


def cache_in(named: Mapping[str, object]) -> object:
    """Among a call's keywords or its outputs; None if there is none."""
    return next((named[name] for name in CACHE_NAMES if named.get(name) is not None), None)


def _has_columns(cache: object) -> TypeGuard[Cache]:
    """One with only recurrent states has none."""
    return isinstance(cache, Cache) and any(hasattr(layer, "keys") for layer in getattr(cache, "layers", []))


def cached_columns(cache: object) -> int:
    return int(cache.get_seq_length()) if _has_columns(cache) else 0


def is_unused(cache: object) -> bool:
    """Whether a forward with `cache` sees no earlier token."""
    return cache is None or (_has_columns(cache) and not cache.get_seq_length())


def held_prompt(cache: object) -> int:
    """The length of the soft prompt in `cache`, or 0."""
    length: int = getattr(cache, _PROMPT_LENGTH, 0)
    return length if length and cached_columns(cache) else 0


def note_prompt(cache: object, length: int) -> None:
    if isinstance(cache, Cache) and (length or hasattr(cache, _PROMPT_LENGTH)):
        setattr(cache, _PROMPT_LENGTH, length)


def ends_in_padding(cache: object) -> bool:
    """Whether a row's last token in `cache` is followed by padding."""
    return getattr(cache, _ENDS_IN_PADDING, False)


def note_padding(cache: object, real: np.ndarray) -> None:
    """`real` is the mask of the call that has just added to `cache`."""
    is_padded = bool((real.any(1) & ~real[:, -1]).any())
    if isinstance(cache, Cache) and (is_padded or hasattr(cache, _ENDS_IN_PADDING)):
        setattr(cache, _ENDS_IN_PADDING, is_padded)


def prompt_first(real: np.ndarray, length: int) -> np.ndarray:
    """The mask with a prompt before each row. Unless a row has holes, a prompt elsewhere in it gives the same."""
    return Splice(real, length, np.zeros(len(real), dtype=np.int64)).mask


def after_cache(
    cache: object, mask: object, positions: np.ndarray | None, width: int
) -> tuple[object, np.ndarray | None]:
    """The mask and positions for `width` new columns. Those that count the cache's prompt already are left alone."""
    held, length = cached_columns(cache), held_prompt(cache)
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] < held + width:
        if mask.shape[1] != held - length + width:
            raise ValueError(
                f"`attention_mask` has {mask.shape[1]} columns, but must have {held - length + width}: the "
                f"{held - length} that are in the cache, and then the {width} new ones."
            )
        mask = torch.from_numpy(prompt_first(mask.bool().cpu().numpy(), length)).long()
    elif mask is not None or positions is None or positions[:, 0].max() >= held:
        return mask, positions
    return mask, None if positions is None else positions + length
