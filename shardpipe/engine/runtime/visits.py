"""Frozen blocks that wait on the host or on disk, and visit their device to compute.

    door     block 3 arrives     block 5 arrives     block 7 arrives
    stage                        F0 F1 F2 of 3, 4    F0 F1 F2 of 5, 6

The model itself never changes: a visit makes a twin of the block, with copies of its weights. So after an error there
is nothing to undo.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from shardpipe.compat.modes import after_backward, is_in_backward, outside_dispatch_modes, saving_apart
from shardpipe.compat.quantizers import size_of, with_tensors
from shardpipe.compat.transforms import outside_transforms
from shardpipe.engine.runtime.transfer import arrive, mark_ready, move_weight
from shardpipe.engine.runtime.uploads import Parked, in_background, upload
from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.checkpoints.mapped import MappedFile
from shardpipe.partition.placement import Placement
from shardpipe.partition.quantized.layers import keep_packed
from shardpipe.partition.waiting import bring_the_rest, files_of, is_away, large_tensors, visitors


def _key(x: Tensor) -> Hashable:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


class Visit:
    """One block's waiting tensors on the device. They are freed with the last reference to them."""

    def __init__(self, block: nn.Module, device: torch.device, side_stream: torch.Stream | None) -> None:
        self._device = device
        waiting = {_key(x): x.detach() for x in large_tensors(block) if not x.requires_grad and is_away(x, device)}
        # On the stage's own stream, which thus reuses the memory of the block that has just left.
        self._copies = {key: (torch.empty(x.shape, dtype=x.dtype, device=device), x) for key, x in waiting.items()}
        self._stream = side_stream and torch.accelerator.current_stream(device)
        self.arrival = in_background(partial(upload, list(self._copies.values()), side_stream, mark_ready(device)))

    def wait(self) -> None:
        if self.arrival.exception() is not None:
            self._copies.clear()
            try:
                self.arrival.result()
            finally:
                self.arrival = futures.Future()  # With the error, it would hold the stage's frames in a cycle.
                self.arrival.set_result(None)
        if self._stream is not None and (stream := torch.accelerator.current_stream(self._device)) != self._stream:
            for copy, _ in self._copies.values():
                copy.record_stream(stream)

    def copy_of(self, x: Tensor) -> Tensor:
        """What to compute with in its place. A tensor that the user has changed since the visit began comes now."""
        if x.requires_grad or not is_away(x, self._device):
            return arrive(x, self._device)
        if _key(x) not in self._copies:
            copy = move_weight(x.detach(), self._device).clone(memory_format=torch.contiguous_format)
            self._copies[_key(x)] = copy, x.detach()
        return self._copies[_key(x)][0]

    def sources(self) -> dict[int, Tensor]:
        """The waiting tensors, by the address of their copies."""
        return {copy.data_ptr(): x for copy, x in self._copies.values() if x.numel()}


class Door:
    """Lets one stage's visiting blocks in: the one that computes, and the next in the direction of travel."""

    def __init__(self, device: torch.device, order: Sequence[int], prefetches: bool) -> None:
        self.device, self.order, self._prefetches = device, list(order), prefetches
        self.blocks: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.calls = 0  # Of ours, in progress. Between them the user may change weights, so no copy is kept.
        self._side_stream = None if device.type == "cpu" or not order else torch.Stream(device)
        self._visits: dict[int, Visit] = {}
        self._latest_parked: futures.Future[list[Tensor]] | None = None
        self._lock = threading.RLock()

    def runner(self, index: int, module: nn.Module, swaps: Mapping[Tensor, Tensor]) -> "VisitingBlock":
        visit = self.enter(index)
        copy = with_tensors(module, lambda x: swaps[x] if x in swaps else visit.copy_of(x), keep_hooks=True)
        keep_packed(copy, with_bitsandbytes=True)
        return VisitingBlock(self, index, copy, visit.sources())

    def enter(self, index: int) -> Visit:
        with self._lock, torch.inference_mode(False), outside_transforms(), outside_dispatch_modes():
            order = self.order[::-1] if is_in_backward() else self.order
            if is_in_backward() and not self.calls:
                after_backward(self.clear)
            place, is_on_the_way = order.index(index), bool(self.calls) or is_in_backward()
            if not is_on_the_way:  # Outside a call of ours, any code may run between two blocks and change a weight.
                self._keep_only([])
            prefetches = self._prefetches and is_on_the_way
            ahead = order[place + 1 : place + 2] * prefetches
            # At the end of the way the block before stays, since it is the next on the way back.
            self._keep_only([index, *(ahead or order[place - 1 : place] * prefetches)])
            try:
                self._started(index).wait()
                for each in ahead:
                    self._started(each)
            except BaseException:
                self.clear()
                raise
            return self._visits[index]

    def leave(self) -> None:
        """After a forward that is not part of a call of ours, such as one of `model.module(ids)`."""
        if not self.calls and not is_in_backward():
            self._keep_only([])

    def park(self, parked: Parked) -> None:
        """Waits for the block before, so that no more than two blocks' inputs are on their way."""
        if self._latest_parked is not None:
            self._latest_parked.result()
        parked.leave()
        self._latest_parked = parked.on_host

    def clear(self) -> None:
        self._keep_only([])
        futures.wait([self._latest_parked] if self._latest_parked else [])
        self._latest_parked = None

    def _started(self, index: int) -> Visit:
        if index not in self._visits:
            self._visits[index] = Visit(self.blocks[index], self.device, self._side_stream)
        return self._visits[index]

    def _keep_only(self, kept: Sequence[int]) -> None:
        with self._lock:
            for index in [index for index in self._visits if index not in kept]:
                futures.wait([self._visits[index].arrival])  # Or its memory would be taken twice for a moment.
                del self._visits[index]


class VisitingBlock:
    """A block's twin on its device. What autograd saves of its weights is only where to find them again."""

    def __init__(self, door: Door, index: int, module: nn.Module, sources: dict[int, Tensor]) -> None:
        self._door, self._index, self._sources = door, index, sources
        self.module = module

    def run(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            with saving_apart(partial(_way_back, self._door, self._index, self._sources)):
                return forward(*args, **kwargs)
        finally:
            self._door.leave()


def _way_back(door: Door, index: int, sources: dict[int, Tensor], x: Tensor) -> Callable[[], Tensor] | None:
    """If `x` is a view of a visiting weight, the function that makes it again."""
    is_plain = x.layout == torch.strided and not hasattr(x, "__tensor_flatten__")
    source = sources.get(x.untyped_storage().data_ptr()) if is_plain and x.device == door.device else None
    if source is None:
        return None
    version, dtype, geometry = source._version, x.dtype, (x.storage_offset(), x.shape, x.stride())

    def again() -> Tensor:
        if source._version != version:
            raise RuntimeError("a weight of an offloaded block has changed in place: run backward first.")
        copy = door.enter(index).copy_of(source)
        return copy.new_empty(0, dtype=dtype).set_(copy.untyped_storage(), *geometry)

    return again


class Doors:
    """A door for each of this process's stages, if the model has visiting blocks."""

    def __init__(self, placement: Placement, stages: Sequence[int]) -> None:
        visiting = {stage: [i for i in placement.blocks[stage] if i in placement.visiting] for stage in stages}
        self.of_stages = {
            stage: Door(placement.devices[stage], order, placement.prefetches)
            for stage, order in visiting.items()
            if placement.visiting
        }
        self.waiting_bytes = 0
        self.files: set[MappedFile] = set()

    def settle(self, anatomy: Anatomy) -> bool:
        """Take on these blocks, and make what may not wait resident. Returns whether anything was not."""
        by_block, has_moved, waiting = visitors(anatomy) if self.of_stages else [], False, []
        for door in self.of_stages.values():
            door.clear()
            for index in door.order:
                block = door.blocks[index] = anatomy.module(anatomy.blocks[index])
                has_moved |= bring_the_rest(block, by_block[index], door.device, move_weight)
                waiting += by_block[index]
        self.waiting_bytes, self.files = size_of(waiting), files_of(anatomy.model) if self.of_stages else set()
        return has_moved

    def opened(self) -> AbstractContextManager[None]:
        """For the length of a call."""
        return self._opened() if self.of_stages else nullcontext()

    @contextmanager
    def _opened(self) -> Iterator[None]:
        for file in self.files:
            file.check_unchanged()
        doors = self.of_stages.values()
        before = [door.calls for door in doors]
        try:
            for door in doors:
                door.clear()
                door.calls += 1
            yield
        finally:
            for door, calls in zip(doors, before, strict=True):
                door.calls = calls
            for door in doors:
                door.clear()
