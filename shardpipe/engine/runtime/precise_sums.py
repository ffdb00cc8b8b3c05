"""Summing in fp32 the gradients that many micro-batches give one half-precision tensor.

Autograd sums in the tensor's own dtype. In bf16, a sum of 128 micro-batches' gradients is 1% off, and of 512 over 15%.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from shardpipe.compat.pytrees import tree_map_only
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS


def needs_precise_sum(x: Tensor) -> bool:
    return x.requires_grad and x.itemsize < 4


class LeafSums:
    """For micro-batches that each run their own backward. After each, a leaf's `.grad` moves into its sum."""

    def __init__(self) -> None:
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._sums: dict[Tensor, Tensor] = {}

    def start(self, leaf: Tensor) -> None:
        if needs_precise_sum(leaf) and leaf not in self._hooks:
            self._hooks[leaf] = leaf.register_post_accumulate_grad_hook(self._add)

    def finish(self, leaf: Tensor) -> None:
        """Put the sum in `leaf.grad`."""
        if leaf in self._hooks:
            self._hooks.pop(leaf).remove()
        if leaf in self._sums:
            self._add(leaf)
            leaf.grad = self._sums.pop(leaf).to(leaf.dtype)

    def finish_all(self) -> None:
        for leaf in list(self._hooks):
            self.finish(leaf)

    def _add(self, leaf: Tensor) -> None:
        if leaf.grad is not None:
            self._sums[leaf] = self._sums[leaf].add_(leaf.grad) if leaf in self._sums else leaf.grad.float()
            leaf.grad = None


class Aliases:
    """For micro-batches on one graph. Every few uses of a tensor get a new alias, and their gradients meet in fp32."""

    def __init__(self) -> None:
        self._uses: Counter[Tensor] = Counter()
        self._junctions: dict[Tensor, Tensor] = {}
        self._latest: dict[Tensor, Tensor] = {}

    def of(self, x: Tensor) -> Tensor:
        if not needs_precise_sum(x) or not torch.is_grad_enabled():
            return x
        if x not in self._junctions:  # It stands for `x` in fp32, and takes no memory.
            self._junctions[x] = _Alias.apply(x, torch.zeros((), dtype=torch.float32, device=x.device).expand(x.shape))
        if self._uses[x] % MOST_HALF_PRECISION_TERMS == 0:
            self._latest[x] = _Alias.apply(self._junctions[x], x.detach())
        self._uses[x] += 1
        return self._latest[x]


class UsingAliases(TorchFunctionMode):
    """Around users' code, which may close over a tensor that it trains."""

    def __init__(self, aliases: Aliases) -> None:
        super().__init__()
        self._aliases = aliases

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        writes = name.endswith("_") and not name.endswith("__")
        if not writes and name not in ("__get__", "__set__", "__hash__", "register_hook"):
            args, kwargs = tree_map_only(Tensor, self._of_leaf, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _of_leaf(self, x: Tensor) -> Tensor:
        return self._aliases.of(x) if x.is_leaf else x


class _Alias(torch.autograd.Function):
    """Has `value`, and sends its gradient to `source`. Autograd casts that to the dtype of `source`."""

    @staticmethod
    def forward(ctx: FunctionCtx, source: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None
