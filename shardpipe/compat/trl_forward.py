"""The `forward` that TRL's trainers put on a model.

Given `fused_lm_head=True`, it calls the backbone and applies the head itself. Otherwise it is the one that it replaced.
"""

import inspect
from collections.abc import Collection

from torch import nn

_KEYWORD = "fused_lm_head"


def is_for_trl(module: nn.Module, keywords: Collection[str]) -> bool:
    return _KEYWORD in keywords and _is_trls(vars(module).get("forward"), module)


def patched_forward(module: nn.Module) -> object:
    """What has been put in the place of the class's `forward`, and changes what plain calls do; or None."""
    forward = vars(module).get("forward")
    while _is_trls(forward, module):
        assert inspect.ismethod(forward)
        forward = inspect.getclosurevars(forward).nonlocals.get("original_forward", forward.__func__)
    is_the_classes = inspect.ismethod(forward) and forward == type(module).forward.__get__(module)
    return None if is_the_classes else forward


def _is_trls(forward: object, module: nn.Module) -> bool:
    if not inspect.ismethod(forward) or forward.__self__ is not module or not inspect.isfunction(forward.__func__):
        return False
    function = forward.__func__
    return function.__globals__["__name__"].startswith("trl.") and _KEYWORD in (function.__kwdefaults__ or ())
