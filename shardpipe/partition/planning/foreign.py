"""Keeping `meta` tensors from kernels that are not torch's. They would be launched on null pointers, and a GPU that
has tried that is lost to the process."""

from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from shardpipe.compat.quantizers import is_quantized, linear_shape
from shardpipe.partition.weights.quantized_layers import OwnKernel, Packed

_REFUSAL = "Cannot access data pointer"  # How torch's error starts.


def describe_failure(error: Exception) -> str:
    return "they call a kernel that is not torch's" if _REFUSAL in str(error) else str(error).partition("\n")[0][:100]


def replace_quantized(outline: nn.Module) -> None:
    """In a copy on `meta`, keep quantizers' code from running at all: it loads kernels, and shares the real state."""
    for module in outline.modules():
        if isinstance(module, Packed) and not isinstance(module, OwnKernel):  # Plain torch, unpacking and all.
            continue
        if shape := linear_shape(module):
            vars(module)["forward"] = partial(_dequantize_and_multiply, shape)
        elif is_quantized(module) and not isinstance(module, nn.Embedding):
            vars(module)["forward"] = partial(_refuse, type(module).__name__)


def _refuse(name: str, /, *_args: object, **_kwargs: object) -> NoReturn:
    raise ValueError(f"{name} is quantized")


def _dequantize_and_multiply(shape: tuple[int, int], x: Tensor) -> Tensor:
    return _QuantizedLinear.apply(x, shape)


class _QuantizedLinear(torch.autograd.Function):
    """Costs what a quantized layer does at worst: its weight is dequantized for each product, and never kept."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, shape: tuple[int, int]) -> Tensor:
        vars(ctx)["shape"] = shape
        return x @ x.new_empty(shape).T

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ upstream.new_empty(vars(ctx)["shape"]), None
