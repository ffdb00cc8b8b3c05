"""Telling when `torch.func`, forward-mode AD or a batched backward is at work. torch has no public way to ask.

They hold only in the caller's thread, and need plain ops: no `out=`, raw copy or autograd function of ours.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad


def active_transform() -> str | None:
    if _functorch.peek_interpreter_stack() is not None:
        return "a `torch.func` transform"
    return "forward-mode AD" if forward_ad._current_level >= 0 else None


def needs_plain_ops(x: Tensor) -> bool:
    """Also true of the gradients that `is_grads_batched` sends back."""
    return active_transform() is not None or _functorch.is_legacy_batchedtensor(x)


def is_batched(x: Tensor) -> bool:
    """Whether it stands for several tensors, under `vmap` or `is_grads_batched`."""
    return _functorch.is_batchedtensor(x) or _functorch.is_legacy_batchedtensor(x)


def plain_move(x: Tensor, device: torch.device) -> Tensor:
    """Under `torch.func`, autograd cannot hand a gradient from one GPU's stream to another's, so use the host."""
    if x.device == device:
        return x
    return (x.cpu() if _functorch.peek_interpreter_stack() is not None else x).to(device)


def outside_transforms() -> AbstractContextManager[object]:
    """For work that is no part of the function being transformed, such as a probe."""
    return nullcontext() if _functorch.peek_interpreter_stack() is None else temporarily_clear_interpreter_stack()


def untransformed(x: Tensor, name: str | None = None) -> Tensor:
    """The values in `x`. Under `vmap` they are the first sample's, which will not do for the argument `name`."""
    while _functorch.is_functorch_wrapped_tensor(x):
        axis = _functorch.maybe_get_bdim(x)
        if axis >= 0 and name is not None:
            raise ValueError(
                f"`vmap` cannot map over `{name}`, which is read on the host: map over `inputs_embeds`, "
                "or transform `model.module`."
            )
        x = _functorch.get_unwrapped(x)
        x = x if axis < 0 else x.select(axis, 0)
    return x
