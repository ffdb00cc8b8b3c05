"""A `loss_fn`, tap or hook that switches the model's state, such as its adapter, while other stages are using it.

The switch shows when the function next calls the model. By then other stages may have seen it, so the call starts again
with one stage working at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

from shardpipe.compat.peft_models import adapter_switches
from shardpipe.engine.runtime.snapshots import Container, Watch

_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)  # Set while stages overlap with users' code.


class NeedsTurns(BaseException):  # Not an Exception, which the user's function might catch.
    """Ends a call whose stages must not overlap."""


@contextmanager
def watching(containers: list[Container] | None) -> Iterator[None]:
    token = _WATCH.set(None if containers is None else Watch(containers))
    try:
        yield
    finally:
        _WATCH.reset(token)


def check_unswitched(*, writes_state: bool = False) -> None:
    """For users' code on its way into the model. `writes_state`: what it calls is not safe in two threads at once."""
    watch = _WATCH.get()
    if watch is not None and (writes_state or not watch.is_current()):
        raise NeedsTurns


@contextmanager
def switched_back(modules: list[nn.Module]) -> Iterator[None]:
    """Refuse a switch that lasts: earlier micro-batches ran before it, and later ones after."""
    before = switches(modules)
    yield
    if switches(modules) != before:
        raise RuntimeError(
            "a `loss_fn`, tap or hook left the model in another mode or with another adapter, so rows of one batch "
            "saw different models: switch back before the function returns, or switch between calls."
        )


def switches(modules: list[nn.Module]) -> list[object]:
    return [[module.training for module in modules], repr(adapter_switches(modules))]
