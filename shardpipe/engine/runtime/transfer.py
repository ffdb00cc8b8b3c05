"""Moving tensors between devices, on side streams so that a copy overlaps compute."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from shardpipe.compat.transforms import needs_plain_ops, plain_move
from shardpipe.engine.fast_paths import SlowPathWarning
from shardpipe.partition.model.placement import as_device, check_present

_CHECKING = threading.Lock()


def transfer(x: Tensor, device: torch.device | str | int) -> Tensor:
    """Move a tensor. Its gradient makes the same move back, to any order.

    Args:
        x: A tensor on any device. It is returned as it is if it is on `device` already.
        device: Where to. Between accelerators the copy runs on side streams.
    """
    target = torch.device(device)
    if target.type != "cpu" and target.index is None:
        target = torch.device(target.type, torch.accelerator.current_device_index())
    return arrive(x, as_device(target))


class Transfer(nn.Module):
    """`transfer` as a module.

    Args:
        device: Where its input goes.
    """

    def __init__(self, device: torch.device | str | int) -> None:
        super().__init__()
        self.device = torch.device(device)

    def forward(self, x: Tensor) -> Tensor:
        """Move a tensor to this module's device.

        Args:
            x: A tensor on any device.
        """
        return transfer(x, self.device)

    def extra_repr(self) -> str:
        return str(self.device)


def arrive(x: Tensor, device: torch.device, ready: torch.Event | None = None) -> Tensor:
    """`transfer`, waiting only for the event `ready` and not for all that its device was asked to do since."""
    if x.device == device:
        return x
    if needs_plain_ops(x):
        return plain_move(x, device)
    if x.requires_grad and torch.is_grad_enabled():
        return _Transfer.apply(x, device, ready)
    return route(x.device, device).copy(x, ready)


def move_weight(x: Tensor, device: torch.device) -> Tensor:
    """For large one-off moves: pinned memory is never given back to the system, so none is used."""
    return x.to(device) if "cpu" in (x.device.type, device.type) else arrive(x, device)


def mark_ready(device: torch.device) -> torch.Event | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()


def use_stream(stream: torch.Stream | None) -> None:
    """For the rest of this thread's life."""
    if stream is not None:
        torch.accelerator.set_device_index(stream.device_index)  # First, or cuda:0 would get a context.
        torch.accelerator.set_stream(stream)


class _Context(FunctionCtx):
    source: torch.device


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, device: torch.device, ready: torch.Event | None) -> Tensor:
        ctx.source = x.device
        return route(x.device, device).copy(x, ready)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None]:
        return arrive(grad, ctx.source), None, None


class Route:
    """Copies from one device to another. Only a copy to the CPU makes the host wait."""

    def __init__(self, source: torch.device, target: torch.device) -> None:
        self._source, self._target = source, target
        # A peer copy waits on the current streams of both devices, so it needs a side stream on each.
        self._sending = None if source.type == "cpu" else torch.Stream(source)
        self._receiving = None if target.type == "cpu" else torch.Stream(target)
        self.through_host = source.type == "cpu"

    @cached_property
    def background(self) -> "Route":
        """The same route on other streams, so that small copies need not queue behind a large one."""
        route = Route(self._source, self._target)
        route.through_host = self.through_host
        return route

    def copy(self, x: Tensor, ready: torch.Event | None = None) -> Tensor:
        """Whoever gives `ready` promises not to change `x` afterwards."""
        if x.layout != torch.strided:
            return x.detach().cpu().to(self._target)
        with self._on_device():
            result = self._start(x.detach(), ready, None)
            self._finish(source_may_change=ready is None)
            if self._receiving is not None:
                result.record_stream(torch.accelerator.current_stream(self._target))
            return result

    def start(self, x: Tensor, out: Tensor) -> None:
        """Copy into `out` while both devices compute. Until `finish`, nobody may change `x` or use `out`."""
        with self._on_device():
            if self._receiving is not None:
                self._receiving.wait_stream(torch.accelerator.current_stream(self._target))
            self._start(x.detach(), None, out)

    def finish(self) -> None:
        with self._on_device():
            self._finish(source_may_change=True)

    def _on_device(self) -> torch.accelerator.device_index:
        """An event puts the current device back by setting it, which would give an unnamed cuda:0 a context."""
        return torch.accelerator.device_index((self._source if self._receiving is None else self._target).index)

    def _start(self, x: Tensor, ready: torch.Event | None, out: Tensor | None) -> Tensor:
        if self._sending is not None:
            self._sending.wait_event(ready or torch.accelerator.current_stream(self._source).record_event())
            x.record_stream(self._sending)  # The allocator could reuse this buffer while the copy still reads it.
        with _current(self._sending, self._receiving):
            if self._receiving is None:
                return x.cpu() if out is None else out.copy_(x)
            if self.through_host:
                x = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x, non_blocking=True)
                if self._sending is not None:
                    self._receiving.wait_stream(self._sending)
            result = torch.empty(x.shape, dtype=x.dtype, device=self._target) if out is None else out
            return result.copy_(x, non_blocking=True)

    def _finish(self, *, source_may_change: bool) -> None:
        if self._receiving is None:
            return  # The host has waited.
        torch.accelerator.current_stream(self._target).wait_stream(self._receiving)
        if self._sending is not None and source_may_change:  # An optimizer step, say, could overwrite it mid-copy.
            torch.accelerator.current_stream(self._source).wait_stream(self._sending)

    def fault(self) -> str | None:
        """Some hosts corrupt peer copies without an error, at times only the first."""
        can_reach = getattr(torch.get_device_module(self._source), "can_device_access_peer", None)
        if can_reach is not None and not can_reach(self._source.index, self._target.index):
            return "is missing"
        pattern = torch.arange(1, 1 << 14, dtype=torch.int32, device="cpu")
        return None if torch.equal(self.copy(pattern.to(self._source)).cpu(), pattern) else "corrupts data"


@contextmanager
def _current(*streams: torch.Stream | None) -> Iterator[None]:
    """Not `with stream`, which keeps what it must restore on the stream, where other threads overwrite it."""
    given = [stream for stream in streams if stream is not None]
    earlier = [torch.accelerator.current_stream(stream.device) for stream in given]
    try:
        for stream in given:
            torch.accelerator.set_stream(stream)
        yield
    finally:
        for stream in earlier:
            torch.accelerator.set_stream(stream)


def check_routes(devices: Sequence[torch.device]) -> None:
    """Now, because a check waits for the devices, which no stage should."""
    for a, b in {*pairwise(devices), *((devices[0], device) for device in devices)}:
        if a != b:
            route(a, b)


def route(source: torch.device, target: torch.device) -> Route:
    with _CHECKING:
        return _checked_routes(frozenset((source, target)))[source]


@cache  # A link belongs to the machine, so it is checked once a process, both ways.
def _checked_routes(pair: frozenset[torch.device]) -> dict[torch.device, Route]:
    check_present(pair)
    a, b = sorted(pair, key=str)
    routes = {a: Route(a, b), b: Route(b, a)}
    faults = [] if a.type == "cpu" else [fault for each in routes.values() if (fault := each.fault())]
    if faults:
        message = f"the direct link between {a} and {b} {faults[0]}: copies go through host memory, which is slower."
        warnings.warn(message, SlowPathWarning, stacklevel=2)
        for each in routes.values():
            each.through_host = True
    return routes
