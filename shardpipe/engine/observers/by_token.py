"""Whether a function that treats all rows alike also treats each token alone, as it must where rows share tokens."""

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardpipe.engine.observers.columns import RowFunction
from shardpipe.engine.runtime.gradients import is_scaffold, leaves_of, scaffold
from shardpipe.engine.runtime.restart import NeedsRows
from shardpipe.engine.runtime.switches import users_code

_ROUNDINGS = 64  # A product of matrices may round otherwise in another shape.


def check_by_token(function: RowFunction, tokens: Tensor, width: int) -> None:
    """It must do the same to `width` tokens as one row, and as that many rows. Otherwise the call starts again.

    Gradients count too: a vector of zeros that is added to only the last token changes no value.
    """
    count = max(width, 2)
    sample = tokens.detach()[torch.arange(count, device=tokens.device) % len(tokens)]
    # Tokens that repeat would hide a mean over the row.
    sample = sample * torch.linspace(0.5, 1, count, device=sample.device).view(-1, *[1] * (sample.ndim - 1)).to(sample)
    try:
        with saved_tensors_hooks(Tensor.detach, lambda x: x):  # Not recomputation's, which count the tensors saved.
            one_row, many_rows = (_results(function, sample, axis) for axis in (0, 1))
    except (IndexError, ValueError, RuntimeError) as error:  # On whole rows it raises again, unless this was the cause.
        raise NeedsRows from error
    tolerance = min(_ROUNDINGS * torch.finfo(sample.dtype).eps, 0.03) if sample.is_floating_point() else 0
    if len(one_row) != len(many_rows) or not all(
        _agree(a, b, tolerance) for a, b in zip(one_row, many_rows, strict=True)
    ):
        raise NeedsRows


def _results(function: RowFunction, sample: Tensor, axis: int) -> list[Tensor]:
    """Its result, and the gradient of a fixed sum of that to each tensor that it trains."""
    given = scaffold(sample.clone()) if torch.is_grad_enabled() and sample.is_floating_point() else sample
    with users_code():
        result = function(given.unsqueeze(axis).clone(), None)
    if not isinstance(result, Tensor) or result.shape != sample.unsqueeze(axis).shape:
        raise ValueError("its result has another shape")
    result = result.squeeze(axis)
    weights = torch.arange(result.numel(), device=result.device).cos().view(result.shape).add(1.5).to(result.dtype)
    leaves = leaves_of([(result, weights)], stop_at_replicas=False) if result.requires_grad else []
    leaves = [leaf for leaf in leaves if leaf is given or not is_scaffold(leaf)]
    grads = torch.autograd.grad(result, leaves, weights, retain_graph=True, allow_unused=True) if leaves else ()
    return [result.detach(), *(x for x in grads if x is not None)]


def _agree(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if one.shape != other.shape:
        return False
    one, other = (x.to_dense().double().cpu().nan_to_num(0, 0, 0) for x in (one, other))
    return bool((one - other).abs().max() <= tolerance * one.abs().max()) if one.numel() else True
