"""Copies between a device and the host that run in a thread of their own, beside the stage's compute."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread
from typing import TypeVar

import torch
from torch import Tensor

from shardpipe.compat.attention import LazyTensor
from shardpipe.engine.runtime.errors import let_go
from shardpipe.engine.runtime.transfer import arrive, mark_ready, route, use_stream
from shardpipe.partition.planning.memory import PINNED_BYTES
from shardpipe.partition.weights.mapped import as_bytes, copy_bytes
from shardpipe.partition.weights.offloaded import HOST

_Result = TypeVar("_Result")


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    future: Future[_Result] = Future()
    Thread(target=_run, args=([work], [future]), name="shardpipe-copies").start()
    return future


def _run(work: list[Callable[[], _Result]], future: list[Future[_Result]]) -> None:
    """The arguments come in lists, and are popped, so that this thread keeps no reference to them.

    Otherwise the work's tensors would outlive its future's result, and an error would be in a cycle with this frame.
    """
    try:
        result = work.pop()()
    except BaseException as error:
        let_go(error)
        future.pop().set_exception(error)
    else:
        future.pop().set_result(result)


def upload(pairs: Sequence[tuple[Tensor, Tensor]], stream: torch.Stream | None, is_free: torch.Event | None) -> None:
    """Fill each target from its source on the host, and wait for that.

    On the way to an accelerator, all passes through two pinned buffers: one is filled while the other is sent. The
    copies start after the event `is_free`, since until then the stage may still use the targets' memory.
    """
    flat = [(as_bytes(target), as_bytes(source)) for target, source in pairs]
    if stream is None or is_free is None:
        for target, source in flat:
            copy_bytes(target, source)
        return
    use_stream(stream)
    stream.wait_event(is_free)
    size = min(PINNED_BYTES // 2, max((len(source) for _, source in flat), default=1))
    buffers = [torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=True) for _ in range(2)]
    sent: list[torch.Event] = []
    try:
        for target, source in flat:
            for piece, values in zip(target.split(size), source.split(size), strict=True):
                buffer = buffers[len(sent) % 2][: len(piece)]
                if len(sent) >= 2:
                    sent[-2].synchronize()
                copy_bytes(buffer, values)
                piece.copy_(buffer, non_blocking=True)
                sent.append(stream.record_event())
    finally:
        stream.synchronize()


class Parked:
    """The inputs that a recomputed block needs in backward, which are kept on the host until then."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Recorded before the block's forward is queued, so that the copies overlap with it.
        self._is_ready = mark_ready(device)
        self._tensors: list[tuple[Tensor, int]] = []
        self.on_host: Future[list[Tensor]] = Future()

    def add(self, x: Tensor) -> Callable[[], Tensor]:
        if isinstance(x, LazyTensor):  # It takes no memory, and a copy would make it real.
            return lambda: x
        self._tensors.append((x.detach(), 0 if x.is_inference() else x._version))
        return _Handle(self, len(self._tensors) - 1, x.device)

    def keywords(self, keywords: dict[str, object]) -> dict[str, object]:
        """Parks the tensors among a block's keyword arguments, and returns those with handles in their place.

        They are masks and rotary tables. Each virtual stage makes its own, so keeping them would add up.
        """
        return {name: self._with_handles(value) for name, value in keywords.items()}

    def _with_handles(self, value: object) -> object:
        if isinstance(value, Tensor) and not isinstance(value, LazyTensor) and not value.requires_grad:
            return self.add(value)
        return tuple(map(self._with_handles, value)) if type(value) is tuple else value

    def send_to_host(self) -> None:
        tensors, self._tensors, device, is_ready = self._tensors, [], self._device, self._is_ready
        if any(not x.is_inference() and x._version != version for x, version in tensors):
            raise RuntimeError("a block that changes its input in place cannot be recomputed: raise `max_memory`.")
        way = route(device, HOST).background
        self.on_host = in_background(lambda: [way.copy(x, is_ready) if x.device == device else x for x, _ in tensors])


@dataclass(frozen=True)
class _Handle:
    """Stands for a parked tensor. Calling it brings the tensor back to its device."""

    parked: Parked
    number: int
    device: torch.device

    def __call__(self) -> Tensor:
        return arrive(self.parked.on_host.result()[self.number], self.device)


def fetched(value: object) -> object:
    """A value from `Parked.keywords`, with its tensors back in place of their handles."""
    if isinstance(value, _Handle):
        return value()
    return tuple(map(fetched, value)) if type(value) is tuple else value
