"""Names for a model's weights, the same on any split."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from shardpipe.prompts.ranks import from_every_rank

_CHUNK = 2**24  # values copied to the host at once


def weights_digest(model: nn.Module) -> str:
    """Of the weights that are not quantized."""
    weights = model.named_parameters(remove_duplicate=False)
    return _digest((name, weight) for name, weight in weights if _is_plain(weight) and not weight.is_meta)


def other_state_digest(model: nn.Module) -> str:
    """Of all else that the model would save: quantized weights, their scales, and buffers."""
    state: dict[str, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        # One module at a time, since a quantizer makes up some state even for one that another rank has.
        if not any(weight.is_meta for weight in module.parameters(recurse=False)):
            module._save_to_state_dict(state, f"{path}.", keep_vars=True)
    tensors = ((name, each) for name, each in state.items() if isinstance(each, Tensor) and not each.is_meta)
    return _digest(part for name, each in tensors if not _is_plain(each) for part in _parts(name, each))


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def _parts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A weight of torchao's only holds other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for inner in tensor.__tensor_flatten__()[0]:
            yield from _parts(f"{name}.{inner}", getattr(tensor, inner))
    else:
        yield name, tensor


def _digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    own = {name: _checksum(tensor) for name, tensor in tensors}
    checksums = {name: checksum for part in from_every_rank(own) for name, checksum in part.items()}
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:12]


def _checksum(tensor: Tensor) -> int:
    checksum = 0
    for chunk in tensor.data.flatten().split(_CHUNK):
        checksum = zlib.crc32(chunk.cpu().contiguous().view(torch.uint8).numpy().data, checksum)
    return checksum
