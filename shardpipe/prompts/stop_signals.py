"""Ctrl-C and SIGTERM, held back until a step ends."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from shardpipe.prompts.ranks import largest


class Stopped(KeyboardInterrupt):
    """A signal ended a run, after its work was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the signal any rank has received, or 0. A second Ctrl-C is not held back."""
    received = 0

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    # Python delivers signals to the main thread, and lets no other set a handler.
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: largest(received)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
