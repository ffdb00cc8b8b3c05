"""A product with a frozen weight that is stored packed, and a gradient to its input.

The weight is unpacked for a moment in each direction. Autograd keeps only the packed tensors.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional

from shardpipe.compat.transforms import needs_plain_ops
from shardpipe.compat.unpacking import grouped_product

Unpack = Callable[[Sequence[Tensor], torch.dtype], Tensor]  # Gives the weight, [outputs, inputs].
Product = Callable[[Tensor], Tensor]


def plain_packed_linear(x: Tensor, packed: Sequence[Tensor], unpack: Unpack, bias: Tensor | None = None) -> Tensor:
    """The plain twin, for which autograd keeps the unpacked weight."""
    return functional.linear(x, unpack(packed, x.dtype), None if bias is None else bias.to(x.dtype))


def packed_linear(
    x: Tensor, packed: Sequence[Tensor], unpack: Unpack, bias: Tensor | None = None, product: Product | None = None
) -> Tensor:
    """`product` is a quantizer's own kernel for the forward, with the bias. Unlike `unpack`, it is not kept."""
    _check_frozen(packed)
    if needs_plain_ops(x):
        return plain_packed_linear(x, packed, unpack, bias)
    return _PackedLinear.apply(x, bias, unpack, product, *packed)


def _check_frozen(packed: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in packed):
        raise RuntimeError(
            "a packed weight cannot be trained: freeze it and add an adapter, or name it in `trainable` when loading."
        )


class _Context(FunctionCtx):
    unpack: Unpack
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, x: Tensor, bias: Tensor | None, unpack: Unpack, product: Product | None, *packed: Tensor
    ) -> Tensor:
        ctx.unpack = unpack
        ctx.save_for_backward(*packed)
        y = plain_packed_linear(x, packed, unpack, bias) if product is None else product(x)
        return y.detach()  # It may be a view, which the caller could then not change in place.

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        to_input, to_bias, *others = ctx.needs_input_grad
        return (
            upstream @ ctx.unpack(ctx.saved_tensors, upstream.dtype) if to_input else None,
            upstream.reshape(-1, upstream.shape[-1]).sum(0) if to_bias else None,
            *[None] * len(others),
        )


def packed_grouped_linear(x: Tensor, ends: Tensor, packed: Sequence[Tensor], unpack: Unpack) -> Tensor:
    """For experts: the rows of `x` up to each of `ends` meet that expert's weight. `unpack` gives all the weights."""
    _check_frozen(packed)
    return _PackedGroupedLinear.apply(x, unpack, ends, *packed)


class _PackedGroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, unpack: Unpack, ends: Tensor, *packed: Tensor) -> Tensor:
        ctx.unpack = unpack
        ctx.save_for_backward(ends, *packed)
        return grouped_product(x, unpack(packed, x.dtype).mT, ends)

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        ends, *packed = ctx.saved_tensors
        return grouped_product(upstream, ctx.unpack(packed, upstream.dtype), ends), None, None, *[None] * len(packed)
