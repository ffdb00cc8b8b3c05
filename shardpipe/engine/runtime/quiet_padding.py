"""Keeping padding out of the gradients of an intervention.

The function is given zeros at padding, and what it makes of them is dropped. But `gain * x / x.norm()` makes NaN there,
and NaN times a gradient of 0 is NaN, which would reach `gain.grad`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import TracebackType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class QuietPadding(TorchFunctionMode):
    """Makes finite the padding of all that the function saved for backward, and of the gradients that pass through it.

    The first is done on leaving, so the function's results are as they would have been.
    """

    def __init__(self, given: Tensor, is_padding: Tensor) -> None:
        super().__init__()
        self._is_padding = is_padding  # [rows, columns]
        self._made = {id(given): (given, is_padding.view(*is_padding.shape, *[1] * (given.ndim - 2)))}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple) else (result,):
            if not isinstance(x, Tensor) or not x.is_floating_point() or (mask := self._mask(x)) is None:
                continue
            # A view, or an argument that is handed back, may be of a tensor of the user's own.
            if id(x) in self._made or (x._base is None and all(x is not each for each in args)):
                self._made[id(x)] = (x, mask)
                if x.requires_grad:
                    x.register_hook(partial(_without_faults, mask))
        return result

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        super().__exit__(kind, error, trace)
        made, self._made = self._made, {}
        for x, mask in made.values():  # Through `.data`, which autograd does not take for a change.
            x.data.copy_(torch.where(mask, x.data.nan_to_num(), x.data))

    def _mask(self, x: Tensor) -> Tensor | None:
        """The padding, shaped to fit `x`, if that is by token."""
        for mask in (self._is_padding, self._is_padding.flatten()):
            if x.shape[: mask.ndim] == mask.shape and x.device == mask.device and x.layout == torch.strided:
                return mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim))
        return None


def _without_faults(is_padding: Tensor, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.masked_fill(is_padding & ~grad.isfinite(), 0)
