"""One long-lived thread for each stage. The threads end when this object is closed or dropped."""

import contextvars
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread, current_thread

import torch

from shardpipe.compat.autotuner import make_autotuners_thread_safe
from shardpipe.engine.runtime.modes import Modes

_Inbox = SimpleQueue[Callable[[], object] | None]
_WAKE_SECONDS = 0.1  # A signal does not end a wait that begins just after it, nor one in another thread.


class Cancelled(BaseException):  # Not an Exception, which a user's hook might catch.
    """Stops a stage because another failed or the caller was interrupted."""


class Workers:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._threads: dict[Thread, _Inbox] = {}
        self._shared: tuple[int, int] | None = None  # How many cores were last shared out, and among how many stages.
        weakref.finalize(self, _stop, self._threads)

    def run(self, tasks: Sequence[Callable[[], None]], cancel: Callable[[], None]) -> None:
        """Run a task on each of the first stages' threads, and raise the first error once all have stopped."""
        self._start(len(tasks))
        if sum(device.type != "cpu" for device in self._devices) > 1:
            make_autotuners_thread_safe()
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

        unstarted = list(zip(self._threads.values(), tasks, self._devices, strict=False))
        while True:
            try:
                while unstarted and not errors:
                    inbox, task, device = unstarted.pop(0)
                    inbox.put(partial(contextvars.copy_context().run, guarded, task, device))
                self._wait()
                break
            except BaseException as interrupt:  # Ctrl-C. Gradients can be put back only once no stage writes them.
                errors.append(interrupt)
                cancel()
        if errors:
            del errors[1:]
            raise errors.pop()  # Left in the list, it would keep the stages' tensors alive in a cycle.

    def _wait(self) -> None:
        """Until each thread has run and let go of all that it was given. Safe to interrupt and call again."""
        done: SimpleQueue[None] = SimpleQueue()
        for inbox in self._threads.values():
            inbox.put(partial(done.put, None))
        busy = len(self._threads)
        while busy:
            with suppress(Empty):
                done.get(timeout=_WAKE_SECONDS)
                busy -= 1

    def _start(self, working: int) -> None:
        if sum(thread.is_alive() for thread in self._threads) < len(self._devices):  # None lives on after a fork.
            self.close()
            for stage in range(len(self._devices)):
                inbox = _Inbox()
                thread = Thread(target=_serve, args=(inbox,), name=f"shardpipe-stage-{stage}", daemon=True)
                self._threads[thread] = inbox
                thread.start()
        cores = torch.get_num_threads()
        if (cores, working) != self._shared:
            share = max(1, cores // max(1, sum(device.type == "cpu" for device in self._devices[:working])))
            for inbox, device in zip(self._threads.values(), self._devices, strict=True):
                inbox.put(partial(_use_cores, share if device.type == "cpu" else 1))
                self._wait()
            torch.set_num_threads(cores)  # A worker's setting leaks into threads started later.
            self._shared = cores, working

    def close(self) -> None:
        self._shared = None
        _stop(self._threads)


def _serve(inbox: _Inbox) -> None:
    while (task := inbox.get()) is not None:
        task()
        del task


def _stop(threads: dict[Thread, _Inbox]) -> None:
    while threads:
        thread, inbox = threads.popitem()
        inbox.put(None)
        if thread.is_alive() and thread is not current_thread():
            thread.join(1)  # An idle thread ends at once; a busy one must not hold up the process's exit.


def _use_cores(count: int) -> None:
    torch.get_num_threads()  # The first use in a thread resets the setting, so get that over with.
    torch.set_num_threads(count)
