"""The quantizers' own unpacking, each of one matrix as [outputs, inputs], and the experts' own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The rows of `x` up to each of `ends`, times that group's matrix. transformers knows which kernel a device has."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(x.contiguous(), weights, ends)


def unpack_fp8(block: Sequence[int] | None, packed: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """transformers infers a block's size from the number of scales, so a last block that is cut short is filled."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight, scales = packed
    dequantize, (rows, columns) = Fp8Dequantize(None)._dequantize_one, weight.shape
    if block is None or not weight.is_floating_point() or not (rows % block[0] or columns % block[1]):
        return dequantize(weight, scales, dtype)
    filled = functional.pad(weight.view(torch.uint8), (0, -columns % block[1], 0, -rows % block[0]))
    return dequantize(filled.view(weight.dtype), scales, dtype)[:rows, :columns]


def unpack_layer(layer: nn.Linear) -> Tensor:
    """Of a linear layer of bitsandbytes or torchao."""
    weight = layer.weight
    if not type(weight).__module__.startswith("bitsandbytes."):
        return weight.dequantize()
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    if "quant_state" in vars(weight):
        return dequantize_4bit(weight.data, vars(weight)["quant_state"])
    scales = vars(weight)["SCB"]  # The first forward moves them to the layer.
    return int8_vectorwise_dequant(weight.data, vars(layer)["state"].SCB if scales is None else scales)


def expert_gate(experts: nn.Module, gate_up: Tensor) -> Tensor:
    """The activation between an expert's two products."""
    gate = experts._apply_gate if getattr(experts, "has_gate", True) else experts.act_fn
    assert callable(gate)
    return gate(gate_up)
