"""Whether a function that treats all rows alike also treats each token alone, as it must where rows share tokens.

Values alone would not show it: a vector of zeros that is added to the last token changes none, but gets a gradient.
So its operations are watched, on a row whose length is a prime that no other axis is likely to have.
"""

from collections.abc import Iterable, Sequence
from itertools import count

import torch
from torch import Tensor

from shardpipe.compat.modes import TorchDispatchMode
from shardpipe.compat.ops import Op, argument_names
from shardpipe.compat.pytrees import tree_leaves
from shardpipe.engine.observers.columns import RowFunction
from shardpipe.engine.runtime.restart import NeedsRows
from shardpipe.engine.runtime.switches import users_code

_LEAST_TOKENS = 101
_ROUNDINGS, _MOST_ROUNDING = 64, 0.03  # Of a token's size. A product of matrices may round otherwise in another shape.
_FILLS = ("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full", "expand")


@torch.no_grad()
def check_by_token(function: RowFunction, tokens: Tensor, width: int) -> None:
    """It must do the same to one row of over `width` tokens as to that many rows. Otherwise the call starts again."""
    primes = (n for n in count(max(width + 1, _LEAST_TOKENS)) if all(n % i for i in range(2, int(n**0.5) + 1)))
    length = next(n for n in primes if tokens[0].numel() % n)
    sample = tokens[torch.arange(length, device=tokens.device) % len(tokens)]
    watches, results = [_Watch(length), _Watch(length)], []
    try:
        for axis, watch in enumerate(watches):
            given = sample.unsqueeze(axis).clone()
            with users_code(), watch:
                result = function(given, None)
            results.append(result.reshape(length, -1).float())
    except (AttributeError, IndexError, ValueError, RuntimeError) as error:
        raise NeedsRows from error  # On whole rows it raises again, unless these shapes were the cause.
    one, other = (x.nan_to_num(0, 0, 0) for x in results)
    tolerance = min(_ROUNDINGS * torch.finfo(sample.dtype).eps, _MOST_ROUNDING) if sample.is_floating_point() else 0
    agree = one.shape == other.shape and bool(((one - other).norm(dim=1) <= tolerance * one.norm(dim=1)).all())
    if not agree or watches[0].pointwise != watches[1].pointwise or any(each.mixes_tokens for each in watches):
        raise NeedsRows


class _Watch(TorchDispatchMode):
    """A tensor has the tokens if `length` divides its size."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self.mixes_tokens, self.pointwise = length, False, 0

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        given = dict(zip(argument_names(func), args, strict=False)) | (kwargs or {})
        inputs, outputs = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (given, result))
        self.pointwise += torch.Tag.pointwise in func.tags and func.overloadpacket.__name__ != "clone"
        self.mixes_tokens |= torch.Tag.nondeterministic_seeded in func.tags
        if any(map(self._has_tokens, inputs)):
            self.mixes_tokens |= not all(
                self._has_tokens(x) and x.numel() % self._length**2 for x in outputs if x.numel()
            )
            self.mixes_tokens |= not func.is_view and self._is_along_tokens(inputs[0], given)
        elif any(map(self._has_tokens, outputs)):  # Such as a table's first rows, or each token's number.
            self.mixes_tokens |= func.overloadpacket.__name__ not in _FILLS
        return result

    def _has_tokens(self, x: Tensor) -> bool:
        return x.numel() > 0 and x.numel() % self._length == 0

    def _is_along_tokens(self, x: Tensor, given: dict[str, object]) -> bool:
        axes = [axis for axis in tree_leaves(given.get("dim", given.get("dims"))) if isinstance(axis, int)]
        if isinstance(indices := given.get("indices"), Iterable) and not isinstance(indices, Tensor):
            axes += [i for i, index in enumerate(indices) if index is not None and not self._has_tokens(index)]
        return any(-x.ndim <= axis < x.ndim and x.shape[axis] % self._length == 0 for axis in axes)
