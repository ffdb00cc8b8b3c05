"""Unpacking MXFP4 in five launches, for any number of experts. transformers' own unpacking is the plain twin.

A byte holds two 4-bit floats, the first in its low half. Each 16 bytes share a scale, which is a power of two.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from shardpipe.compat.transforms import outside_transforms

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By the low three bits. The fourth is the sign.
_SCALE_BIAS = 127.0


def unpack_mxfp4(packed: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """From [..., outputs, blocks, 16] bytes and their scales, to [..., outputs, inputs]."""
    blocks, scales = packed
    table = torch.empty(256, 2, dtype=dtype, device="meta") if blocks.is_meta else _pairs(blocks.device, dtype)
    values = functional.embedding(blocks.int(), table)
    return values.mul_((scales - _SCALE_BIAS).exp2_()[..., None, None]).flatten(-3)


@cache
def _pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The two values of each byte. It is kept, since an upload would make the host wait for the device."""
    values = [*_MAGNITUDES, *(-x for x in _MAGNITUDES)]
    with torch.inference_mode(False), outside_transforms():
        return torch.tensor([[low, high] for high in values for low in values], dtype=dtype, device=device)
