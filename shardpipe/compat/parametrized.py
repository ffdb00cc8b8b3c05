"""Keeping `parametrize.cached()` from handing one micro-batch the weight that was computed for another.

Its cache is the whole process's, and is emptied only when no thread is inside it: with overlap, that is seldom.
"""

from collections.abc import Callable

from torch import nn
from torch.nn.utils import parametrize


def adds_parametrizations(module: nn.Module) -> bool:
    """PEFT's `target_parameters` puts one on a module for the length of each forward."""
    return any(hasattr(type(part), "_activate_lora") for part in module.modules())


def has_parametrizations(module: nn.Module) -> bool:
    return adds_parametrizations(module) or any(map(parametrize.is_parametrized, module.modules()))


def run_uncached(module: nn.Module, run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """`run` calls `module`, whose cached weights last only that long."""
    try:
        return run(*args, **kwargs)
    finally:
        own, cache = set(map(id, module.modules())), parametrize._cache
        for key in list(cache):
            if key[0] in own:
                cache.pop(key, None)
