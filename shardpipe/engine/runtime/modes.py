"""The caller's thread-local settings, carried into the workers, which would otherwise lose them."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from shardpipe.compat.modes import ModeStacks


class Numerics:
    """Grad mode and autocast, as they are in the thread that makes it."""

    def __init__(self) -> None:
        self._inference = torch.is_inference_mode_enabled()
        self._grad = torch.is_grad_enabled()
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in _autocast_kinds()}
        self._autocast_cache = torch.is_autocast_cache_enabled()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))  # It resets grad mode, so it goes first.
            stack.enter_context(torch.set_grad_enabled(self._grad))
            stack.enter_context(without_autocast())
            # Entered once a call: autocast keeps a copy of each trained weight every time.
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._autocast_cache))
            yield


class Modes:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        accelerators = [device for device in dict.fromkeys(devices) if device.type != "cpu"]
        self._streams = [torch.accelerator.current_stream(device) for device in accelerators]
        self._numerics, self._stacks = Numerics(), ModeStacks()

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        # Setting a stream sets its device, and this comes first so that no unnamed device gets a context.
        for stream in sorted(self._streams, key=lambda stream: stream.device == device):
            torch.accelerator.set_device_index(stream.device_index)
            torch.accelerator.set_stream(stream)
        # Each worker runs its own backward: autograd's threads are one a device, and the CPU has none.
        with self._numerics.applied(), torch.autograd.set_multithreading_enabled(False), ExitStack() as stack:
            self._stacks.apply(stack)
            yield


def _autocast_kinds() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return [kind for kind in kinds if torch.is_autocast_enabled(kind)]


def without_autocast() -> AbstractContextManager[object]:
    """For backward, which must run in the dtypes that forward chose."""
    kinds = _autocast_kinds()
    return _disabling_autocast(kinds) if kinds else nullcontext()


@contextmanager
def _disabling_autocast(kinds: list[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
