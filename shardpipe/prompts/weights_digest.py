"""A name for a model's weights, the same on any split and any hardware."""

import hashlib
import json
import zlib

import torch
from torch import nn

from shardpipe.prompts.ranks import from_every_rank

_CHUNK = 2**24  # values copied to the host at once


def weights_digest(model: nn.Module) -> str:
    """Quantized weights are left out, since each kind of device packs them in its own way."""
    own = {
        name: _checksum(weight)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta
    }
    checksums = {name: checksum for part in from_every_rank(own) for name, checksum in part.items()}
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:12]


def _checksum(weight: nn.Parameter) -> int:
    checksum = 0
    for chunk in weight.detach().flatten().split(_CHUNK):
        checksum = zlib.crc32(chunk.cpu().contiguous().view(torch.uint8).numpy().data, checksum)
    return checksum
