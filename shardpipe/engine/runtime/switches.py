"""A `loss_fn`, observer or hook that switches the model's state, such as its adapter, while other stages are using it.

The switch shows when the function next calls the model or computes with a switched module's weights. By then other
stages may have seen it, so the call starts again with one stage working at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardpipe.engine.runtime.restart import NeedsTurns
from shardpipe.partition.model.snapshots import Watch
from shardpipe.partition.model.state import ModelState, read_switches, switches_of

_FREEZING = (Tensor.requires_grad_, vars(Tensor.__base__)["requires_grad"].__set__)


class _SwitchWatch(TorchFunctionMode):
    """Sees each use of a weight. It only takes note: an error could leave PEFT halfway through a switch."""

    def __init__(self, state: ModelState) -> None:
        super().__init__()
        self.state = Watch(state.watch.containers)
        self.has_seen_switch = False
        self._holders, self._before = state.holders, state.switches

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for x in () if torch.compiler.is_compiling() else args:
            for module in self._holders.get(id(x), ()):
                if func in _FREEZING or switches_of(module) != self._before[module]:
                    self.has_seen_switch = True
        return func(*args, **(kwargs or {}))


_WATCH: ContextVar[_SwitchWatch | None] = ContextVar("watch", default=None)  # Set while stages overlap.


@contextmanager
def watching_switches(state: ModelState, *, overlaps: bool) -> Iterator[None]:
    """Around the stages of a call that has users' code in it."""
    before = state.switches
    watch = _SwitchWatch(state) if overlaps else None
    token = _WATCH.set(watch)
    try:
        yield
    except Exception:
        if watch is None or not watch.has_seen_switch:  # Otherwise the switch may be the error's cause.
            raise
    finally:
        _WATCH.reset(token)
    if read_switches(state.modules) != before:
        raise RuntimeError(
            "a `loss_fn`, observer or hook left the model in another mode or with another adapter, so rows of one "
            "batch saw different models: switch back before the function returns, or switch between calls."
        )
    if watch is not None and watch.has_seen_switch:
        raise NeedsTurns


def users_code() -> AbstractContextManager[object]:
    """Around code on a stage that may switch the model."""
    return _WATCH.get() or nullcontext()


def check_unswitched(*, writes_state: bool = False) -> None:
    """For users' code on its way into the model. `writes_state`: what it calls is not safe in two threads at once."""
    watch = _WATCH.get()
    if watch is not None and (writes_state or not watch.state.is_current()):
        raise NeedsTurns
