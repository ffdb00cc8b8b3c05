"""One long-lived thread for each stage. The threads end when this object is closed or dropped."""

import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from shardpipe.engine.modes import Modes


class Cancelled(BaseException):  # Not an Exception, which a user's hook might catch.
    """Stops a stage because another failed or the caller was interrupted."""


class Workers:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._threads: list[ThreadPoolExecutor] = []
        self._cores = 0

    def run(self, tasks: Sequence[Callable[[], None]], cancel: Callable[[], None]) -> None:
        """Run a task on each stage's thread, and raise the first error once all have stopped."""
        self._start()
        modes = Modes(self._devices)
        errors: list[BaseException] = []

        def guarded(task: Callable[[], None], device: torch.device) -> None:
            try:
                with modes.applied(device):
                    task()
            except Cancelled:
                pass
            except BaseException as error:
                errors.append(error)
                cancel()

        futures: list[Future[None]] = []
        unstarted = list(zip(self._threads, tasks, self._devices, strict=True))
        while True:
            try:
                while unstarted and not errors:
                    thread, task, device = unstarted.pop(0)
                    futures.append(thread.submit(contextvars.copy_context().run, guarded, task, device))
                wait(futures)
                break
            except BaseException as interrupt:  # Ctrl-C. Gradients can be put back only once no stage writes them.
                errors.append(interrupt)
                cancel()
        if errors:
            del errors[1:]
            raise errors.pop()  # Left in the list, it would keep the stages' tensors alive in a cycle.

    def _start(self) -> None:
        if not self._threads:
            self._threads = [ThreadPoolExecutor(1, f"shardpipe-stage-{i}") for i in range(len(self._devices))]
        cores = torch.get_num_threads()
        if cores != self._cores:
            share = max(1, cores // max(1, sum(device.type == "cpu" for device in self._devices)))
            for thread, device in zip(self._threads, self._devices, strict=True):
                thread.submit(_use_cores, share if device.type == "cpu" else 1).result()
            torch.set_num_threads(cores)  # A worker's setting leaks into threads started later.
            self._cores = cores

    def close(self) -> None:
        threads, self._threads, self._cores = self._threads, [], 0
        for thread in threads:
            thread.shutdown()


def _use_cores(count: int) -> None:
    torch.get_num_threads()  # The first use in a thread resets the setting, so get that over with.
    torch.set_num_threads(count)
