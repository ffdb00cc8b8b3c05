"""Keeping padding out of the gradients of an intervention.

The function is given zeros at padding, and what it makes of them is dropped. But `gain * x / x.norm()` makes NaN there,
and NaN times a gradient of 0 is NaN, which would reach `gain.grad`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import TracebackType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_REARRANGING = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "T", "mT"),
    *("view_as", "reshape_as", "swapaxes", "swapdims", "moveaxis", "t", "expand", "expand_as"),
    *("__getitem__", "unbind", "split", "chunk", "tensor_split", "select", "narrow", "index_select"),
}


class QuietPadding(TorchFunctionMode):
    """Makes finite the padding of all that the function saved for backward, and of the gradients that pass through it.

    The first is done on leaving, so the function's results are as they would have been.
    """

    def __init__(self, given: Tensor, is_padding: Tensor) -> None:
        super().__init__()
        self._is_padding = is_padding  # [rows, columns]
        self._made = {id(given): (given, is_padding.view(*is_padding.shape, *[1] * (given.ndim - 2)))}
        self._known = dict(self._made)  # With the views of those.

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        for x, mask in self._masks(func, args, kwargs or {}, result if isinstance(result, tuple) else (result,)):
            is_own = id(x) in self._made or (x._base is None and all(x is not each for each in args))
            if is_own or id(x._base) in self._made:  # Other views, and arguments handed back, may be the user's own.
                self._known[id(x)] = (x, mask)
            if is_own:
                self._made[id(x)] = (x, mask)
                if x.requires_grad:
                    x.register_hook(partial(_without_faults, mask))
        return result

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        super().__exit__(kind, error, trace)
        made, self._made, self._known = self._made, {}, {}
        for x, mask in made.values():  # Through `.data`, which autograd does not take for a change.
            x.data.copy_(torch.where(mask, x.data.nan_to_num(), x.data))

    def _masks(
        self,
        func: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        results: Sequence[object],
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The results that are by token, each with its padding."""
        known = [self._known[id(each)] for each in args if id(each) in self._known]
        rearranges = _name(func) in _REARRANGING and torch.dtype not in map(type, (*args, *kwargs.values()))
        if rearranges and known and known[0][0] is args[0] and "out" not in kwargs:
            source, mask = known[0]
            moved = func(mask.expand(source.shape).contiguous(), *args[1:], **kwargs)
            pairs = zip(results, moved if isinstance(moved, tuple) else (moved,), strict=True)
            yield from ((x, each) for x, each in pairs if isinstance(x, Tensor) and isinstance(each, Tensor))
            return
        for x in (x for x in results if isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided):
            found = (self._mask(x), *(_fitted(mask, source, x) for source, mask in known))
            yield from islice(((x, mask) for mask in found if mask is not None), 1)

    def _mask(self, x: Tensor) -> Tensor | None:
        """The padding, shaped to fit `x`, if that is by token."""
        for mask in (self._is_padding, self._is_padding.flatten()):
            if x.shape[: mask.ndim] == mask.shape and x.device == mask.device:
                return mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim))
        return None


def _name(func: Callable[..., object]) -> str:
    """A property, such as `mT`, comes as the getter of its descriptor."""
    name = getattr(func, "__name__", "")
    return getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else name


def _fitted(mask: Tensor, source: Tensor, x: Tensor) -> Tensor | None:
    """The padding of `source` for an `x` that is computed from it by element, or by sums over some of its axes."""
    is_last_dropped = x.shape == source.shape[:-1]
    shape = (*x.shape, 1) if is_last_dropped else x.shape
    if x.device != mask.device or len(shape) != source.ndim:
        return None
    if any(own != other and 1 not in (own, other) for own, other in zip(shape, source.shape, strict=True)):
        return None
    summed = [axis for axis, size in enumerate(shape) if size < mask.shape[axis]]
    mask = mask.all(summed, keepdim=True) if summed else mask
    return mask[..., 0] if is_last_dropped else mask


def _without_faults(is_padding: Tensor, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.masked_fill(is_padding & ~grad.isfinite(), 0)
