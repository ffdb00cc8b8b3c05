"""The `forward` that TRL's trainers put on a model.

Given `fused_lm_head=True`, it calls the backbone and applies the head itself. Otherwise it is the one that it replaced.
"""

import inspect

from torch import nn

TRL_KEYWORD = "fused_lm_head"


def patched_forward(module: nn.Module) -> object:
    """What has been put in the place of the class's `forward`, and changes what plain calls do; or None."""
    forward = _under_trl(vars(module).get("forward"))
    is_the_classes = inspect.ismethod(forward) and forward == type(module).forward.__get__(module)
    return None if is_the_classes else forward


def drop_copied_trl_forwards(model: nn.Module) -> None:
    """In a deep copy, TRL's `forward` hands plain calls to the model that was copied. A trainer puts on a new one."""
    for module in model.modules():
        forward = vars(module).get("forward")
        if is_trl_forward(forward, module) and getattr(_under_trl(forward), "__self__", module) is not module:
            del vars(module)["forward"]


def _under_trl(forward: object) -> object:
    while inspect.ismethod(forward) and is_trl_forward(forward, forward.__self__):
        forward = inspect.getclosurevars(forward).nonlocals.get("original_forward", forward.__func__)
    return forward


def is_trl_forward(forward: object, module: object) -> bool:
    if not inspect.ismethod(forward) or forward.__self__ is not module or not inspect.isfunction(forward.__func__):
        return False
    function = forward.__func__
    return function.__globals__["__name__"].startswith("trl.") and TRL_KEYWORD in (function.__kwdefaults__ or ())
