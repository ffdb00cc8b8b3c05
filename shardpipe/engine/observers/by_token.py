"""Whether a function that treats all rows alike also treats each token alone, as it must where rows share tokens.

Values alone would not show it: a vector of zeros that is added to the last token changes none, but gets a gradient.
A trial of gradients would run the caller's tensor hooks. So the function's operations are watched, on a number of
tokens that is a prime, which no other axis is likely to have.
"""

from collections.abc import Iterable, Sequence
from itertools import count

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardpipe.compat.modes import TorchDispatchMode
from shardpipe.compat.ops import Op, argument_names
from shardpipe.compat.pytrees import tree_leaves
from shardpipe.engine.observers.columns import RowFunction
from shardpipe.engine.runtime.restart import NeedsRows
from shardpipe.engine.runtime.switches import users_code

_LEAST_TOKENS = 101
_ROUNDINGS, _MOST_ROUNDING = 64, 0.03  # Of a token's size. A product of matrices may round otherwise in another shape.
_FILLS = ("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full", "expand")
_AXIS_ARGUMENTS = {"dim", "dims", "indices"}
# These name no axis, and yet keep tokens apart if their results have the right size. A convolution, say, does not.
_KEEP_TOKENS_APART = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "linear", "matmul", "embedding", "cdist_forward"),
    *("euclidean_dist", "native_layer_norm", "fused_rms_norm", "to_copy", "copy", "fill", "zero", "masked_fill"),
    *("unsafe_view", "squeeze", "unsqueeze", "empty_like", "zeros_like", "ones_like", "full_like", *_FILLS),
    *("repeat", "prelu_kernel", "log_sigmoid_forward", "hardswish", "floor_divide", "bucketize"),
}


def check_by_token(function: RowFunction, tokens: Tensor, width: int) -> None:
    """It must treat rows of one token as it does one long row, and one of `width`. Otherwise the call starts again."""
    primes = (n for n in count(max(width + 1, _LEAST_TOKENS)) if all(n % i for i in range(2, int(n**0.5) + 1)))
    length = next(n for n in primes if tokens[0].numel() % n)
    sample = tokens.detach()[torch.arange(length, device=tokens.device) % len(tokens)]
    sample.requires_grad_(tokens.requires_grad)
    tolerance = min(_ROUNDINGS * torch.finfo(sample.dtype).eps, _MOST_ROUNDING) if sample.is_floating_point() else 0
    expected, arithmetic = _try(function, sample[:, None], length)
    for row in (sample, sample[:width]):
        found, other = _try(function, row[None], length)
        errors, sizes = (x.norm(dim=1) for x in (found - expected[: len(row)], found))
        if other != arithmetic or not (errors <= tolerance * sizes).all():
            raise NeedsRows


def _try(function: RowFunction, given: Tensor, length: int) -> tuple[Tensor, list[object]]:
    """Its result by token, and its arithmetic. Gradients stay on, as the function may keep what it computes."""
    given, watch = given.clone(), _Watch(length)
    try:
        # Recomputation's own hooks would count the tensors that are saved here.
        with users_code(), saved_tensors_hooks(Tensor.detach, lambda x: x), watch:
            result = function(given, None)
    except Exception as error:  # On whole rows it raises again, unless the trial was the cause.
        raise NeedsRows from error
    if watch.mixes_tokens or not isinstance(result, Tensor) or result.shape != given.shape:
        raise NeedsRows
    return result.detach().reshape(given.shape[:2].numel(), -1).float().nan_to_num(0, 0, 0), watch.arithmetic


class _Watch(TorchDispatchMode):
    """A tensor has the tokens if `length` divides its size."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self.mixes_tokens = length, False
        self.arithmetic: list[object] = []  # The numbers given to each pointwise operation.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch would never compile a function again that it has met here.

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if torch.is_inference_mode_enabled():  # Then composite operations, such as `einsum`, arrive whole.
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__.strip("_")
        given = dict(zip(argument_names(func), args, strict=False)) | (kwargs or {})
        inputs, outputs = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (given, result))
        is_pointwise = torch.Tag.pointwise in func.tags
        if is_pointwise and name != "clone":
            self.arithmetic.append([repr(x) for x in given.values() if isinstance(x, int | float)])
        self.mixes_tokens |= torch.Tag.nondeterministic_seeded in func.tags
        if any(map(self._has_tokens, inputs)):
            self.mixes_tokens |= not all(
                self._has_tokens(x) and x.numel() % self._length**2 for x in outputs if x.numel()
            )
            if _AXIS_ARGUMENTS.intersection(argument_names(func)):
                self.mixes_tokens |= not func.is_view and self._is_along_tokens(inputs[0], given)
            else:
                self.mixes_tokens |= not (func.is_view or is_pointwise or name in _KEEP_TOKENS_APART)
        elif any(map(self._has_tokens, outputs)):  # Such as a table's first rows, or each token's number.
            self.mixes_tokens |= name not in _FILLS
        return result

    def _has_tokens(self, x: Tensor) -> bool:
        return x.numel() > 0 and x.numel() % self._length == 0

    def _is_along_tokens(self, x: Tensor, given: dict[str, object]) -> bool:
        axes = [axis for axis in tree_leaves(given.get("dim", given.get("dims"))) if isinstance(axis, int)]
        if isinstance(indices := given.get("indices"), Iterable) and not isinstance(indices, Tensor):
            axes += [i for i, index in enumerate(indices) if index is not None and not self._has_tokens(index)]
        return any(-x.ndim <= axis < x.ndim and x.shape[axis] % self._length == 0 for axis in axes)
