"""Attention on `meta`, as the kernel that torch would choose on the real device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardpipe.compat.attention import LazyTensor
from shardpipe.partition.planning.machine import Capability
from shardpipe.partition.planning.meter import FLOPS, OPS, Meter

PREFIX_ATTENTION_OPS = (18, 22)  # That the kernel dispatches, forward and backward, for several lines after one prefix.


class Kernels(NamedTuple):
    """Which fused attention a device has. CUDA's rules are those of torch's `sdp_utils.cpp`."""

    capability: Capability | None = None  # None unless it is CUDA.
    autocast_dtype: torch.dtype | None = None

    def can_fuse(self, query: Tensor, key: Tensor, value: Tensor, *, has_mask: bool) -> bool:
        sizes = query.shape[-1], value.shape[-1]
        if self.capability is None:
            return sizes[0] == sizes[1]
        dtype = self.autocast_dtype or query.dtype
        if not has_mask and _has_flash(self.capability, dtype, *sizes):
            return True
        return query.shape[1] == key.shape[1] and _has_efficient(self.capability, dtype, *sizes)

    def can_flash(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        sizes, dtype = (query.shape[-1], value.shape[-1]), self.autocast_dtype or query.dtype
        if self.capability is None:
            return sizes[0] == sizes[1]
        return sizes[0] % 8 == 0 and _has_flash(self.capability, dtype, *sizes)


def _has_flash(capability: Capability, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """The only one of the two kernels that lets several heads of queries share one of keys."""
    has_little_shared_memory = (8, 6) <= capability <= (8, 9) or capability >= (12, 0)
    lacks_backward = has_little_shared_memory and 192 < key_size <= 224
    return capability >= (8, 0) and dtype.itemsize == 2 and key_size == value_size <= 256 and not lacks_backward


def _has_efficient(capability: Capability, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """The only one that takes a mask."""
    if dtype == torch.float64 or (dtype == torch.bfloat16 and capability < (8, 0)):
        return False
    uses_tensor_cores = capability >= ((7, 0) if dtype.itemsize == 2 else (8, 0))
    alignment = 16 // dtype.itemsize if uses_tensor_cores else 1
    return key_size % alignment == value_size % alignment == 0


class FusedAttention(TorchFunctionMode):
    """On `meta`, attention makes and keeps every score. This does as the device's kernel would, if it has one."""

    def __init__(self, meter: Meter, kernels: Kernels) -> None:
        super().__init__()
        self._meter, self._kernels = meter, kernels

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is functional.scaled_dot_product_attention:
            named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | (kwargs or {})
            given = {name: x for name, x in named.items() if isinstance(x, Tensor)}
            query, key, value, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
            if not isinstance(key, LazyTensor) and self._kernels.can_fuse(query, key, value, has_mask=mask is not None):
                if mask is not None and mask.dtype == torch.bool:
                    mask = query.new_empty(mask.shape)
                return _Attention.apply(query, key, value, mask, self._meter, self._kernels.capability is not None)
        return func(*args, **(kwargs or {}))


class _Context(FunctionCtx):
    save_for_backward: Callable[..., None]  # It takes None too.
    saved_tensors: tuple[Tensor, ...]
    meter: Meter
    is_cuda: bool
    flops: int


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, meter: Meter, is_cuda: bool
    ) -> Tensor:
        rows, heads, width, size = query.shape
        output = query.new_empty(rows, width, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(rows, heads, width, dtype=torch.float32))
        ctx.meter, ctx.is_cuda = meter, is_cuda
        ctx.flops = rows * heads * width * key.shape[2] * (size + value.shape[-1])
        meter.charge(FLOPS, 2 * ctx.flops)
        return output

    @staticmethod
    def backward(ctx: _Context, _upstream: Tensor) -> tuple[Tensor | None, ...]:
        ctx.meter.charge(FLOPS, 5 * ctx.flops)
        query, key, value = inputs = ctx.saved_tensors[:3]
        # CUDA's kernels sum the query's gradient in fp32, and first give each query head its own key and value's.
        shapes = [query.shape, (*query.shape[:2], *key.shape[2:])] if ctx.is_cuda else []
        _scratch = [value.new_empty(shape, dtype=torch.float32) for shape in shapes]
        gradients = [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in inputs]
        return *gradients, None, None, None


def prefix_attention_on_meta(
    meter: Meter, kernels: Kernels, query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], *_: object
) -> Tensor:
    """For the prefix attention kernel, whose own sizes would not be products of the meter's primes."""
    return _PrefixAttention.apply(query, keys[-1], values[-1], meter, kernels.capability is not None)


class _PrefixAttention(torch.autograd.Function):
    """As one flash call, with what the second call and the merge add. The prefix counts as long as all the keys."""

    @staticmethod
    def forward(ctx: _Context, query: Tensor, key: Tensor, value: Tensor, meter: Meter, is_cuda: bool) -> Tensor:
        output = _Attention.forward(ctx, query, key, value, None, meter, is_cuda)
        meter.charge(FLOPS, -2 * ctx.flops)
        ctx.flops = ctx.flops // key.shape[2] * meter.primes[2]
        meter.charge(FLOPS, 2 * ctx.flops)
        meter.charge(OPS, PREFIX_ATTENTION_OPS[0] - 2)
        torch.empty_like(output)
        return output

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, (query, key) = _Attention.backward(ctx, upstream), ctx.saved_tensors[:2]
        heads = query.shape[1] if ctx.is_cuda else key.shape[1]
        _scratch = torch.empty_like(query), key.new_empty(2, heads, ctx.meter.primes[2], key.shape[3])
        ctx.meter.charge(OPS, PREFIX_ATTENTION_OPS[1] - 8)
        return gradients[:5]
