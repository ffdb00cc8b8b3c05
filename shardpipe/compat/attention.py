"""The kernels behind `scaled_dot_product_attention`, called by name. torch's own way to choose one is process-wide."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

_BIAS_ALIGNMENT = 16  # Elements. The efficient kernel reads each row of a bias from an aligned address.


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout_p: float, scale: float | None
) -> Tensor:
    keys = key.shape[-2]
    bias = bias.expand(*bias.shape[:-1], keys)
    if bias.stride(-1) != 1 or any(x % _BIAS_ALIGNMENT for x in (bias.storage_offset(), *bias.stride()[:-1])):
        bias = functional.pad(bias, (0, _BIAS_ALIGNMENT - keys % _BIAS_ALIGNMENT)).contiguous()[..., :keys]
    bias = bias.expand(*query.shape[:-1], keys)
    return torch._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, scale=scale)[0]


def math_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout_p: float, scale: float | None
) -> Tensor:
    return torch._scaled_dot_product_attention_math(query, key, value, bias, dropout_p, scale=scale)[0]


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
