"""Which of an offloaded block's tensors wait elsewhere, and putting them there."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from shardpipe.compat.quantizers import follow_contents, is_quantized, memory_of, own_tensors, size_of, undo_cpu_order
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.weights.mapped import MappedFile, file_of, written_out

HOST = torch.device("cpu")
_MOST_CODES = 256  # A quantizer's table of values is no longer.


def large_tensors(block: nn.Module) -> list[Tensor]:
    """Its matrices, and their scales. Buffers stay: a forward may write to one, and nothing is copied back."""
    found: list[Tensor] = []
    for part in block.modules():
        if "forward" in vars(part):  # It may be bound to the module itself, which does not get the loaded weights.
            continue
        small = {id(x) for x in (*part.buffers(False), *(x for x in part.parameters(False) if x.ndim < 2))}
        least = _MOST_CODES * is_quantized(part)
        found += (x for x in own_tensors(part) if id(x) not in small and x.numel() > least)
    return found


def offloadable_tensors(anatomy: Anatomy) -> list[list[Tensor]]:
    """For each block, the tensors that may wait: large, frozen, and its own."""
    users: Counter[Tensor] = Counter(weight for name in anatomy.parts for weight in anatomy.module(name).parameters())
    large = (large_tensors(anatomy.module(name)) for name in anatomy.blocks)
    return [[x for x in tensors if not x.requires_grad and users[x] < 2] for tensors in large]


def is_away(x: Tensor, device: torch.device) -> bool:
    return x.device != device or file_of(x) is not None


def files_of(model: nn.Module) -> set[MappedFile]:
    return {file for part in model.modules() for x in own_tensors(part) if (file := file_of(x)) is not None}


def send_away(tensors: Sequence[Tensor], offload: str) -> int:
    """Returns the bytes that had to be written to disk."""
    if offload == "cpu":
        _replace([x for x in tensors if x.device != HOST], lambda each: [x.cpu() for x in each])
        return 0
    unmapped = [x for x in tensors if file_of(x) is None or not x.is_contiguous()]
    _replace(unmapped, written_out)
    return size_of(unmapped)


def bring_the_rest(
    block: nn.Module, waiting: Iterable[Tensor], device: torch.device, move: Callable[[Tensor, torch.device], Tensor]
) -> bool:
    """Make all of a block's other tensors resident. Returns whether any was not."""
    for weight in block.parameters():
        undo_cpu_order(weight)
    staying_away = set(map(id, waiting))
    rest = [
        x for part in block.modules() for x in own_tensors(part) if id(x) not in staying_away and is_away(x, device)
    ]
    rest += [x.grad for x in rest if x.grad is not None]
    _replace(rest, lambda each: [x.clone() if x.device == device else move(x, device) for x in each])
    follow_contents(block)
    return bool(rest)


def _replace(tensors: Sequence[Tensor], copy: Callable[[list[Tensor]], list[Tensor]]) -> None:
    """In place, so that all who hold a tensor see it. Two names for one memory stay that."""
    keys = list(map(memory_of, tensors))
    distinct = {key: x.data for key, x in zip(keys, tensors, strict=True)}
    copies = dict(zip(distinct, copy(list(distinct.values())), strict=True)) if distinct else {}
    for key, x in zip(keys, tensors, strict=True):
        x.data = copies[key]
