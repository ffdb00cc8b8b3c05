"""Code that is not a library's. A trial shows only what it does now, and a weight that starts at zero hides that."""

from collections import Counter

import torch
from torch import Tensor, nn

from shardpipe.compat.trl_forward import patched_forward

_LIBRARIES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "shardpipe.")


def is_stock(module: nn.Module) -> bool:
    origin = getattr(type(module).forward, "__module__", None) or ""
    return patched_forward(module) is None and origin.startswith(_LIBRARIES)


def woken_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """Small values for the weights that such code may use, and that are all zero. Tied ones must stay themselves."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    suspects = {weight for module in model.modules() if not is_stock(module) for weight in module.parameters()}
    plain = (x for x in suspects if type(x) is nn.Parameter and x.is_floating_point() and x.itemsize > 1)
    return {x: _woken(x) for x in plain if uses[x] == 1 and not x.is_meta and not x.any()}


def _woken(weight: Tensor) -> Tensor:
    scale = (weight.numel() // len(weight)) ** -0.5 if weight.ndim and weight.numel() else 1.0
    values = scale / 2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return nn.Parameter(values.to(weight), weight.requires_grad)
