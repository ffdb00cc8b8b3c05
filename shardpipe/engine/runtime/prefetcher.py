"""Loading offloaded blocks, from the host or from disk, just before they compute.

    prefetcher   load block 3   load block 5          load block 7
    stage                       F0 F1 F2 of 3, 4      F0 F1 F2 of 5, 6

The model itself never changes: a stage runs a shallow copy of the block, which has the loaded weights. So after an
error there is nothing to undo.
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
from shardpipe.partition.layout.schedule import load_window
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.weights.mapped import MappedFile
from shardpipe.partition.weights.offloaded import bring_the_rest, files_of, is_away, large_tensors, offloadable_tensors
from shardpipe.partition.weights.quantized_layers import keep_packed


def _key(x: Tensor) -> Hashable:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


class LoadedWeights:
    """Copies on the device of one block's offloaded tensors. They are freed with the last reference to them."""

    def __init__(self, block: nn.Module, device: torch.device, side_stream: torch.Stream | None) -> None:
        self._device = device
        sources = {_key(x): x.detach() for x in large_tensors(block) if not x.requires_grad and is_away(x, device)}
        # Allocated on the stage's own stream, so that they reuse the memory of the block that was just freed.
        self._copies = {key: (torch.empty(x.shape, dtype=x.dtype, device=device), x) for key, x in sources.items()}
        self._stream = side_stream and torch.accelerator.current_stream(device)
        self.arrival = in_background(partial(upload, list(self._copies.values()), side_stream, mark_ready(device)))

    def wait(self) -> None:
        if self.arrival.exception() is not None:
            self._copies.clear()
            try:
                self.arrival.result()
            finally:
                self.arrival = futures.Future()  # The old one's error holds the stage's frames in a cycle.
                self.arrival.set_result(None)
        if self._stream is not None and (stream := torch.accelerator.current_stream(self._device)) != self._stream:
            for copy, _ in self._copies.values():
                copy.record_stream(stream)

    def copy_of(self, x: Tensor) -> Tensor:
        """`x` on the device. If the user has replaced it since the block was loaded, it is copied now."""
        if x.requires_grad or not is_away(x, self._device):
            return arrive(x, self._device)
        if _key(x) not in self._copies:
            copy = move_weight(x.detach(), self._device).clone(memory_format=torch.contiguous_format)
            self._copies[_key(x)] = copy, x.detach()
        return self._copies[_key(x)][0]

    def sources(self) -> dict[int, Tensor]:
        """The offloaded tensors, by the address of their copies."""
        return {copy.data_ptr(): x for copy, x in self._copies.values() if x.numel()}


class Prefetcher:
    """Keeps two of a stage's offloaded blocks loaded: the one that computes, and the next, as `load_window` says."""

    def __init__(self, device: torch.device, order: Sequence[int], prefetches: bool) -> None:
        self.device, self.order, self._prefetches = device, list(order), prefetches
        self.blocks: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.calls = 0  # The engine's calls in progress. Between calls weights may change, so no copy is kept.
        self._side_stream = None if device.type == "cpu" or not order else torch.Stream(device)
        self._loads: dict[int, LoadedWeights] = {}
        self._latest_parked: futures.Future[list[Tensor]] | None = None
        self._lock = threading.RLock()

    def runner(self, index: int, module: nn.Module, swaps: Mapping[Tensor, Tensor]) -> "LoadedBlock":
        loaded = self.load(index)
        copy = with_tensors(module, lambda x: swaps[x] if x in swaps else loaded.copy_of(x), keep_hooks=True)
        keep_packed(copy, with_bitsandbytes=True)
        return LoadedBlock(self, index, copy, loaded.sources())

    def load(self, index: int) -> LoadedWeights:
        """Waits until this block's weights are on the device, and starts to load the next block's."""
        with self._lock, torch.inference_mode(False), outside_transforms(), outside_dispatch_modes():
            order = self.order[::-1] if is_in_backward() else self.order
            if is_in_backward() and not self.calls:
                after_backward(self.clear)
            is_in_call = bool(self.calls) or is_in_backward()
            if not is_in_call:  # Then any code may have run since the block before, and changed a weight.
                self._keep_only([])
            (current, *ahead), kept = load_window(order, index, self._prefetches and is_in_call)
            self._keep_only(kept)
            try:
                self._started(current).wait()
                for each in ahead:
                    self._started(each)
            except BaseException:
                self.clear()
                raise
            return self._loads[index]

    def after_forward(self) -> None:
        """Frees the block if the engine did not run it, as in `model.module(ids)`."""
        if not self.calls and not is_in_backward():
            self._keep_only([])

    def park(self, parked: Parked) -> None:
        """Starts to copy a block's inputs to the host, once the block before's are there: this bounds the memory."""
        if self._latest_parked is not None:
            self._latest_parked.result()
        parked.send_to_host()
        self._latest_parked = parked.on_host

    def clear(self) -> None:
        self._keep_only([])
        futures.wait([self._latest_parked] if self._latest_parked else [])
        self._latest_parked = None

    def _started(self, index: int) -> LoadedWeights:
        if index not in self._loads:
            self._loads[index] = LoadedWeights(self.blocks[index], self.device, self._side_stream)
        return self._loads[index]

    def _keep_only(self, kept: Sequence[int]) -> None:
        with self._lock:
            for index in [index for index in self._loads if index not in kept]:
                futures.wait([self._loads[index].arrival])  # Or its memory would be taken twice for a moment.
                del self._loads[index]


class LoadedBlock:
    """A copy of a block with its weights on the device. Autograd saves not those, but how to load them again."""

    def __init__(self, prefetcher: Prefetcher, index: int, module: nn.Module, sources: dict[int, Tensor]) -> None:
        self._prefetcher, self._index, self._sources = prefetcher, index, sources
        self.module = module

    def run(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        try:
            with saving_apart(partial(_reloader, self._prefetcher, self._index, self._sources)):
                return forward(*args, **kwargs)
        finally:
            self._prefetcher.after_forward()


def _reloader(prefetcher: Prefetcher, index: int, sources: dict[int, Tensor], x: Tensor) -> Callable[[], Tensor] | None:
    """If `x` is a view of a loaded weight, a function that loads the weight again and returns that view."""
    is_plain = x.layout == torch.strided and not hasattr(x, "__tensor_flatten__")
    source = sources.get(x.untyped_storage().data_ptr()) if is_plain and x.device == prefetcher.device else None
    if source is None:
        return None
    version, dtype, geometry = source._version, x.dtype, (x.storage_offset(), x.shape, x.stride())

    def reload() -> Tensor:
        if source._version != version:
            raise RuntimeError("a weight of an offloaded block has changed in place: run backward first.")
        copy = prefetcher.load(index).copy_of(source)
        return copy.new_empty(0, dtype=dtype).set_(copy.untyped_storage(), *geometry)

    return reload


class Prefetchers:
    """A prefetcher for each of this process's stages, if the model has offloaded blocks."""

    def __init__(self, placement: Placement, stages: Sequence[int]) -> None:
        offloaded = {stage: [i for i in placement.blocks[stage] if i in placement.offloaded] for stage in stages}
        self.of_stages = {
            stage: Prefetcher(placement.devices[stage], order, placement.prefetches)
            for stage, order in offloaded.items()
            if placement.offloaded
        }
        self.offloaded_bytes = 0
        self.files: set[MappedFile] = set()

    def settle(self, anatomy: Anatomy) -> bool:
        """Gives each prefetcher its blocks, and makes resident what cannot be offloaded. Says if anything moved."""
        by_block, has_moved, offloaded = offloadable_tensors(anatomy) if self.of_stages else [], False, []
        for prefetcher in self.of_stages.values():
            prefetcher.clear()
            for index in prefetcher.order:
                block = prefetcher.blocks[index] = anatomy.module(anatomy.blocks[index])
                has_moved |= bring_the_rest(block, by_block[index], prefetcher.device, move_weight)
                offloaded += by_block[index]
        self.offloaded_bytes, self.files = size_of(offloaded), files_of(anatomy.model) if self.of_stages else set()
        return has_moved

    def opened(self) -> AbstractContextManager[None]:
        """Around a call of the engine. Only inside it are blocks prefetched, and kept from one use to the next."""
        return self._opened() if self.of_stages else nullcontext()

    @contextmanager
    def _opened(self) -> Iterator[None]:
        for file in self.files:
            file.check_unchanged()
        prefetchers = self.of_stages.values()
        before = [prefetcher.calls for prefetcher in prefetchers]
        try:
            for prefetcher in prefetchers:
                prefetcher.clear()
                prefetcher.calls += 1
            yield
        finally:
            for prefetcher, calls in zip(prefetchers, before, strict=True):
                prefetcher.calls = calls
            for prefetcher in prefetchers:
                prefetcher.clear()
