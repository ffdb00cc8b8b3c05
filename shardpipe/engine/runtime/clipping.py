"""Clipping gradients that lie on several devices by their joint norm."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardpipe.engine.runtime.transfer import arrive


def gradient_norms(weights: Iterable[Tensor], order: float, device: torch.device) -> list[Tensor]:
    """In fp32 at least: the norm of an fp16 gradient can overflow."""
    grads = (weight.grad for weight in weights if weight.grad is not None)
    norms = (torch.linalg.vector_norm(x, order, dtype=torch.promote_types(x.dtype, torch.float32)) for x in grads)
    return [arrive(norm, device) for norm in norms]


def clip_(
    weights: Iterable[Tensor], norms: list[Tensor], max_norm: float, order: float, device: torch.device
) -> Tensor:
    total = torch.linalg.vector_norm(torch.stack(norms or [torch.zeros((), device=device)]), order)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    grads = [weight.grad for weight in weights if weight.grad is not None]
    factors = {each: arrive(factor, each) for each in {grad.device for grad in grads}}
    for grad in grads:
        grad.mul_(factors[grad.device])
    return total
