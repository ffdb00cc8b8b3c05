"""The kernels behind `scaled_dot_product_attention`, called by name. torch's own way to choose one is process-wide."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

_BIAS_ALIGNMENT = 16  # Elements. The efficient kernel reads each row of a bias from an aligned address.
_FLASH_ALIGNMENT = 8  # Of a head's size on CUDA. Others are padded by `scaled_dot_product_attention`, not the kernel.
_WITHOUT_DATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_meta", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__, Tensor.is_floating_point),
}


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout_p: float, scale: float | None
) -> Tensor:
    bias = _aligned(bias, query, key.shape[-2])
    return torch._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, scale=scale)[0]


def attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The result and each query's log-sum-exp, with no causal mask. CUDA's flash kernel takes no bias."""
    if bias is None:
        return flash_forward(query, key, value, False, scale)[:2]
    if not query.is_cuda:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=scale)
    bias = _aligned(bias, query, key.shape[-2])
    out, lse, *_ = torch._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=scale)
    return out, lse[..., : query.shape[2]]  # The kernel rounds their count up.


def _aligned(bias: Tensor, query: Tensor, keys: int) -> Tensor:
    bias = bias.expand(*bias.shape[:-1], keys)
    if bias.stride(-1) != 1 or any(x % _BIAS_ALIGNMENT for x in (bias.storage_offset(), *bias.stride()[:-1])):
        bias = functional.pad(bias, (0, _BIAS_ALIGNMENT - keys % _BIAS_ALIGNMENT)).contiguous()[..., :keys]
    return bias.expand(*query.shape[:-1], keys)


def math_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout_p: float, scale: float | None
) -> Tensor:
    return torch._scaled_dot_product_attention_math(query, key, value, bias, dropout_p, scale=scale)[0]


def can_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether `flash_forward` takes these, and the user has not switched the flash kernels off."""
    if not cuda.flash_sdp_enabled() or len({(x.dtype, x.shape[3], x.stride(3)) for x in (query, key, value)}) > 1:
        return False
    if not query.is_cuda:
        return query.stride(3) == 1
    is_aligned = query.shape[3] % _FLASH_ALIGNMENT == 0
    is_causal = (
        query.shape[2] == key.shape[2]
    )  # One new token sees all its keys, and torch refuses to call that causal.
    return is_aligned and cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, is_causal, True))


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """The result, each query's log-sum-exp, and a random state that CUDA's backward wants even without dropout."""
    if not query.is_cuda:
        return *torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, scale=scale), ()
    found = torch.ops.aten._scaled_dot_product_flash_attention.default(query, key, value, 0.0, is_causal, scale=scale)
    return found[0], found[1], found[6:8]


def flash_backward(
    by_query: Sequence[Tensor],
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float,
    random_state: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """To the query, key and value. `by_query` is the result's gradient, the query, the result and its `lse`."""
    aten, (upstream, query, out, lse) = torch.ops.aten, by_query
    upstream = upstream if upstream.stride(3) == 1 else upstream.contiguous()
    if not query.is_cuda:
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return backward(upstream, query, key, value, out, lse, 0.0, is_causal, scale=scale)
    lengths = None, None, query.shape[2], key.shape[2]
    return aten._scaled_dot_product_flash_attention_backward.default(
        upstream, query, key, value, out, lse.contiguous(), *lengths, 0.0, is_causal, *random_state, scale=scale
    )


class LazyTensor(Tensor):
    """Has a shape, a dtype and a device, but no data. A subclass answers every operation in `__torch_function__`."""

    @classmethod
    def without_data(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @staticmethod
    def reads_no_data(func: object) -> bool:
        return func in _WITHOUT_DATA

    @staticmethod
    def as_plain_tensor(func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> object:  # type: ignore[override]
        raise RuntimeError(f"{func} cannot read a prefix in place: set `FastPaths(in_place=False)`.")


@contextmanager
def beneath_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter `mode` so that the modes which are active already see each call before it does."""
    count = sum(not isinstance(each, DeviceContext) for each in _get_current_function_mode_stack())  # That stays last.
    others = [_pop_mode() for _ in range(count)]
    for each in (mode, *reversed(others)):
        _push_mode(each)
    try:
        yield
    finally:
        for _ in range(count + 1):
            _pop_mode()
        for each in reversed(others):
            _push_mode(each)
