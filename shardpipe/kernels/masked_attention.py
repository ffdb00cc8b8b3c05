"""Keeping masked attention off cuDNN, whose backward gives NaN for some lengths of keys (pytorch/pytorch#196678).

Packs need a mask where a row alone has none, as does a prefix that is not read in place.
The kernel is chosen call by call, in the thread that makes the call, and autograd then uses the same kernel's
backward. torch's own attention is the plain twin.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardpipe.compat.attention import LazyTensor, beneath_other_modes, efficient_attention, math_attention


@cache
def prefers_cudnn(device: torch.device) -> bool:
    """torch tries it first from Hopper on, and the faulty kernel is Hopper's."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def off_cudnn(block: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call a block. A mode costs host time at every operation, so there is none without a mask and a backward."""
    has_mask = any(
        isinstance(x, Tensor) and not isinstance(x, LazyTensor) and x.ndim == 4 for x in (*args, *kwargs.values())
    )
    if not (has_mask and torch.is_grad_enabled() and cuda.cudnn_sdp_enabled()):
        return block(*args, **kwargs)
    with beneath_other_modes(_OffCudnn()):
        return block(*args, **kwargs)


class _OffCudnn(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is functional.scaled_dot_product_attention:
            func = attention_off_cudnn
        return func(*args, **(kwargs or {}))


def attention_off_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if attn_mask is None or is_causal or query.itemsize != 2:  # cuDNN takes only half precision.
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.full_like(attn_mask, -math.inf, dtype=query.dtype).masked_fill(attn_mask, 0)
    bias = attn_mask.to(query.dtype)
    is_fused = cuda.can_use_efficient_attention(cuda.SDPAParams(query, key, value, bias, dropout_p, False, False))
    return (efficient_attention if is_fused else math_attention)(query, key, value, bias, dropout_p, scale)
