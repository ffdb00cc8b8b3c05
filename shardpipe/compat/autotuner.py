"""Letting two threads launch one autotuned Triton kernel at once (triton-lang/triton#11494).

An `Autotuner` keeps a launch's arguments on itself, and clears them when any launch ends. Here each thread gets its
own. That must last beyond our calls: the user's `backward()` runs each device's part in a thread of its own.
"""

import sys
import threading
from weakref import WeakKeyDictionary

_LAUNCH_STATE = ("nargs", "restore_copies")


class _PerThread(threading.local):
    """An attribute with a value for each thread. Until a thread sets one, it has what the object held before."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._values: WeakKeyDictionary[object, object] = WeakKeyDictionary()

    def __get__(self, tuner: object, _owner: type) -> object:
        return self if tuner is None else self._values.get(tuner, vars(tuner).get(self._name))

    def __set__(self, tuner: object, value: object) -> None:
        self._values[tuner] = value


def make_autotuners_thread_safe() -> None:
    """Without importing Triton: a model that launches its kernels has done so."""
    if (module := sys.modules.get("triton.runtime.autotuner")) is not None:
        for name in _LAUNCH_STATE:
            if name not in vars(module.Autotuner):
                setattr(module.Autotuner, name, _PerThread(name))
