"""Telling from one of transformers' mask functions what it will hide, without making the mask."""

import math
from collections.abc import Callable
from types import FunctionType

from transformers import masking_utils

_SLIDING = masking_utils.sliding_window_overlay(1)
_BOTH = masking_utils.and_masks(_SLIDING)


def window_of(rule: Callable[..., object]) -> float | None:
    """How many keys a query sees, its own last: infinite for plain causal attention. None for any other rule."""
    if rule is masking_utils.causal_mask_function:
        return math.inf
    parts = _enclosed(rule, _BOTH)
    if not isinstance(parts, tuple) or len(parts) != 2 or parts[1] is not masking_utils.causal_mask_function:
        return None
    size = _enclosed(parts[0], _SLIDING)
    is_as_read = isinstance(size, int) and size > 0 and parts[0](0, 0, size, 1) and not parts[0](0, 0, size, 0)
    return size if is_as_read and isinstance(size, int) else None


def _enclosed(function: object, like: object) -> object:
    """The one value that `function` closes over, if it has the code of `like`."""
    if not isinstance(function, FunctionType) or function.__code__ is not getattr(like, "__code__", None):
        return None
    cells = function.__closure__ or ()
    return cells[0].cell_contents if len(cells) == 1 else None
