"""Weights that wait on disk. Each is a tensor on a private mapping of its file, so it can be read like any other.

A load reads the file and not the mapping, whose pages would count as resident, and crash the process if it shrank.
"""

import json
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

_PAGE_TABLE = "/proc/self/pagemap"  # A number for each page, with these flags.
_PRESENT, _SWAPPED, _OF_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_ALIGNMENT = 64
_OPEN: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()  # Their tensors keep them alive.


class MappedFile(mmap.mmap):
    """`path` is None for a temporary file, which nobody else can reach."""

    def __new__(cls, file: BinaryIO, path: str | None) -> "MappedFile":
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_COPY)

    def __init__(self, file: BinaryIO, path: str | None) -> None:
        self.path = path and os.path.abspath(path)
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._signature = _signature(os.fstat(self._descriptor))
        self.address = torch.frombuffer(self, dtype=torch.uint8, count=1).data_ptr()
        _OPEN.add(self)

    def tensor(self, offset: int, like: Tensor) -> Tensor:
        return torch.frombuffer(self, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape)

    def offset_of(self, key: str) -> int:
        """In a safetensors file."""
        return self._offsets[key]

    @cached_property
    def _offsets(self) -> dict[str, int]:
        start = 8 + int.from_bytes(self[:8], "little")
        header = json.loads(self[8:start])
        return {key: start + entry["data_offsets"][0] for key, entry in header.items() if key != "__metadata__"}

    def check_unchanged(self) -> None:
        if self.path and not (os.path.exists(self.path) and _signature(os.stat(self.path)) == self._signature):
            raise OSError(
                f"{self.path} has changed or gone since the model was loaded, and offloaded weights are read from it: "
                "load the model again, from a copy that nothing writes to."
            )

    def read_into(self, target: Tensor, address: int) -> None:
        buffer, offset = memoryview(target.numpy()), address - self.address  # type: ignore[arg-type]
        while len(buffer) and (count := os.preadv(self._descriptor, [buffer], offset)):
            buffer, offset = buffer[count:], offset + count
        self.check_unchanged()


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def file_of(x: Tensor) -> MappedFile | None:
    address = x.data_ptr() if _OPEN and x.device.type == "cpu" else 0
    return next((file for file in list(_OPEN) if 0 <= address - file.address < len(file)), None) if address else None


def as_bytes(x: Tensor) -> Tensor:
    return x.detach().contiguous().view(-1).view(torch.uint8)


def copy_bytes(target: Tensor, source: Tensor) -> None:
    """Between two flat tensors of bytes on the host."""
    file = file_of(source)
    if file is None or _may_be_written(source):
        target.copy_(source)
    else:
        file.read_into(target, source.data_ptr())


def _may_be_written(x: Tensor) -> bool:
    """A write, as by merging an adapter, gives the process its own copy of a page, and leaves the file as it is."""
    if not os.access(_PAGE_TABLE, os.R_OK):
        return True
    first, last = x.data_ptr() // mmap.PAGESIZE, (x.data_ptr() + x.nbytes - 1) // mmap.PAGESIZE
    with open(_PAGE_TABLE, "rb", buffering=0) as table:
        pages = np.frombuffer(os.pread(table.fileno(), 8 * (last - first + 1), 8 * first), np.uint64)
    return bool(((pages & (_PRESENT | _SWAPPED) > 0) & (pages & _OF_FILE == 0)).any())


def written_out(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same values in a temporary file, which is gone when they are."""
    offsets = []
    try:
        with tempfile.TemporaryFile(prefix="shardpipe-") as file:
            for x in tensors:
                offsets.append(file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR))
                file.write(as_bytes(x).cpu().numpy().data)
            file.flush()
            mapped = MappedFile(file, None)
    except OSError as error:
        raise OSError(
            f"offloaded weights that differ from the checkpoint's cannot be written to {tempfile.gettempdir()} "
            f"({error.strerror}): set TMPDIR to a folder on a disk with room."
        ) from error
    return list(map(mapped.tensor, offsets, tensors))
