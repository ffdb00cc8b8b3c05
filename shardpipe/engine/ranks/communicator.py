"""This rank's place in a mesh, and the rounds in which ranks compare notes, so that none waits for one that failed."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh

from shardpipe.compat.distributed import read_job_timeout
from shardpipe.partition.model.placement import as_device

# Tags on the control group. The last two also name the kinds of link: to the next stage, and between the two ends.
NOTES_TAG, NEIGHBOURS_TAG, ENDS_TAG = 1, 2, 3
# Sums start right after a round, so all ranks join them together, and a wait this long means that one is gone.
_SUM_TIMEOUT = timedelta(seconds=45)
_Note = TypeVar("_Note")


class RankError(dist.DistError):
    """Another rank failed, is gone, or made a different call."""


@dataclass
class Round:
    mine: object = None  # Set inside the `with` block; anything that JSON can hold.
    everyone: list[Any] = field(default_factory=list)  # By rank, after the block, as `json.loads` gives them.


@dataclass(frozen=True)
class Way:
    """One direction of one link."""

    group: dist.ProcessGroup | None
    stream: torch.Stream | None  # Kept from call to call, since the allocator caches memory by stream.


class Communicator:
    """Creating one is a collective call of all ranks."""

    def __init__(self, mesh: DeviceMesh) -> None:
        grid = _read_mesh(mesh)  # [replica][stage]
        self.rank = dist.get_rank()
        self.replicas, self.stages = len(grid), len(grid[0])
        self.replica, self.stage = next((i, row.index(self.rank)) for i, row in enumerate(grid) if self.rank in row)
        self.grid, self.pipeline = grid, grid[self.replica]
        self.peers = [row[self.stage] for row in grid]  # The ranks with this stage.
        job_timeout, is_chosen = read_job_timeout()
        self.timeout = job_timeout if is_chosen else default_pg_timeout
        # On the host, so that reading a note or a shape never waits for a GPU.
        self.control = dist.new_group(timeout=self.timeout, backend="gloo")
        is_cpu = mesh.device_type == "cpu"
        self.device = as_device("cpu" if is_cpu else f"{mesh.device_type}:{self._own_index()}")
        self._backend = dist.get_default_backend_for_device(self.device)
        # On a GPU a sum queues behind the step's own work.
        timeout = _SUM_TIMEOUT if is_cpu and not is_chosen else job_timeout
        self.along_pp = [self._group(row, timeout) for row in grid][self.replica]
        self.along_dp = [self._group(list(column), timeout) for column in zip(*grid, strict=True)][self.stage]
        self.both_ends = self._group(sorted({rank for row in grid for rank in (row[0], row[-1])}), timeout)
        self.ways = self._connect(job_timeout)

    def _own_index(self) -> int:
        """The current device, unless all of a host's ranks are on one: then each moves to its own.

        `init_device_mesh` sets the device only if nothing has used CUDA before it.
        """
        index = torch.accelerator.current_device_index()
        host = [socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")]
        local = {rank: note[1] for rank, note in enumerate(self._exchange([host, index])) if note[0] == host}
        if 1 < len(local) <= torch.accelerator.device_count() and set(local.values()) == {index}:
            index = list(local).index(self.rank)
            torch.accelerator.set_device_index(index)
        return index

    def _connect(self, timeout: timedelta) -> dict[tuple[int, int, int], Way]:
        """This rank's ways, by sender, receiver and tag. NCCL matches in order and has no tags, so each is a group."""
        links = [(a, b, NEIGHBOURS_TAG) for row in self.grid for a, b in pairwise(row)]
        links += [(row[0], row[-1], ENDS_TAG) for row in self.grid if len(row) > 1]
        groups = {(*ends, tag): self._group([*ends], timeout) for a, b, tag in links for ends in ((a, b), (b, a))}
        ways = {}
        for (sender, receiver, tag), group in groups.items():
            if self.rank in (sender, receiver):
                # NCCL connects on first use, and holds up the sender until the receiver is there too.
                operation, peer = (dist.send, receiver) if self.rank == sender else (dist.recv, sender)
                operation(torch.zeros(1, device=self.device), peer, group)
                ways[sender, receiver, tag] = Way(
                    group, None if self.device.type == "cpu" else torch.Stream(self.device)
                )
        return ways

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Communicator":
        """One for each mesh: a group's threads and sockets last until the process group is destroyed."""
        _read_mesh(mesh)
        if "_shardpipe_communicator" not in vars(mesh):
            vars(mesh)["_shardpipe_communicator"] = cls(mesh)
        return vars(mesh)["_shardpipe_communicator"]

    def _group(self, ranks: list[int], timeout: timedelta) -> dist.ProcessGroup | None:
        return dist.new_group(ranks, timeout, self._backend) if len(ranks) > 1 else None

    @contextmanager
    def together(self, doing: str) -> Iterator[Round]:
        """If the block raises on any rank, it raises on all. `doing` must be the same on all."""
        notes = Round()
        try:
            yield notes
        except BaseException as error:
            self.tell_of(error)
            raise
        notes.everyone = self.compare(doing, notes.mine)

    def tell_of(self, error: BaseException) -> None:
        """In place of this rank's next note. The others then raise."""
        self._exchange({"error": f"{type(error).__name__}: {error}"})

    def compare(self, doing: str, mine: _Note) -> list[_Note]:
        """Everyone's note, by rank, as `json.loads` gives it. `doing` must be the same on all."""
        everyone = self._exchange({"doing": doing, "value": mine})
        for rank, note in enumerate(everyone):
            if "error" in note:
                raise RankError(f"rank {rank} failed with {note['error']}")
            if note["doing"] != doing:
                raise RankError(
                    f"rank {rank} is in `{note['doing']}` while rank {self.rank} is in `{doing}`: "
                    "every rank must make the same calls in the same order."
                )
        return [cast(_Note, note["value"]) for note in everyone]

    def _exchange(self, note: _Note) -> list[_Note]:
        """Everyone's note. Each pair talks directly, so a rank that is gone holds up no other."""
        payload = torch.frombuffer(bytearray(json.dumps(note).encode()), dtype=torch.uint8)
        notes: list[_Note | None] = [note if rank == self.rank else None for rank in range(dist.get_world_size())]
        sends = {}
        for rank in (rank for rank in range(len(notes)) if rank != self.rank):
            try:
                parts = (torch.tensor([len(payload)], device="cpu"), payload)
                sends[rank] = [dist.isend(part, rank, self.control, NOTES_TAG) for part in parts]
            except RuntimeError:
                continue
        for rank, works in sends.items():
            try:
                size = torch.zeros(1, dtype=torch.long, device="cpu")
                dist.recv(size, rank, self.control, NOTES_TAG)
                received = torch.empty(int(size), dtype=torch.uint8, device="cpu")
                dist.recv(received, rank, self.control, NOTES_TAG)
                notes[rank] = json.loads(received.numpy().tobytes())
            except RuntimeError:
                works.clear()
        for rank, works in sends.items():
            try:
                for work in filter(None, works):
                    work.wait()
            except RuntimeError:
                notes[rank] = None
        if None in notes:
            gone = ", ".join(str(rank) for rank, note in enumerate(notes) if note is None)
            raise RankError(f"rank {gone} is gone: see its own output for the cause, then start all ranks again.")
        return [note for note in notes if note is not None]

    def sum_(self, x: Tensor, group: dist.ProcessGroup | None) -> None:
        if group is not None:
            with _in_contact():
                dist.all_reduce(x, group=group)

    def broadcast_(self, x: Tensor, source: int, group: dist.ProcessGroup | None) -> None:
        if group is not None:
            with _in_contact():
                dist.broadcast(x, source, group)

    def spread_(self, x: Tensor, stage: int) -> None:
        """Give every rank the sum over the replicas of `stage`'s `x`."""
        if self.stage == stage:
            self.sum_(x, self.along_dp)
        self.broadcast_(x, self.pipeline[stage], self.along_pp)


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankError(f"a rank stopped answering: see the others' output for the cause ({error}).") from error


def _read_mesh(mesh: DeviceMesh) -> list[list[int]]:
    names = mesh.mesh_dim_names if isinstance(mesh, DeviceMesh) else None
    if names not in (("pp",), ("dp", "pp"), ("pp", "dp")):
        raise ValueError('`mesh` must be init_device_mesh(..., mesh_dim_names=("dp", "pp")), or have only "pp".')
    if mesh.size() != dist.get_world_size():
        raise ValueError(f"`mesh` has {mesh.size()} of the {dist.get_world_size()} ranks: pass the whole mesh.")
    ranks = mesh.mesh.T if names == ("pp", "dp") else mesh.mesh
    return ranks.reshape(-1, ranks.shape[-1]).tolist()
