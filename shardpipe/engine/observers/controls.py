"""What a user switches on between calls, and which calls it reaches."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import nn

from shardpipe.engine.observers.capture import Capture
from shardpipe.engine.observers.observer import Observer, Observers


@dataclass(frozen=True, eq=False)
class _Context:
    """One open `capture` or `intervene`."""

    observer: Observer
    modules: frozenset[nn.Module]
    thread: int
    depth: int  # How many calls of the model it was opened inside.


_INSIDE: ContextVar[tuple[int, ...]] = ContextVar("inside", default=())  # The models whose calls this thread is in.
# The contexts that this thread has opened, for each model on which it has ever opened one.
_OPENED: ContextVar[Mapping[object, tuple[weakref.ref[_Context], ...]] | None] = ContextVar("opened", default=None)


class Controls:
    """Shared by a model's runner and its block wrappers, which must not keep the runner alive."""

    def __init__(self) -> None:
        self.recompute = False
        self._contexts: list[_Context] = []
        self._key = object()  # In `_OPENED`, which outlives the model.

    @property
    def depth(self) -> int:
        """How many calls of the model this thread is inside. Stages count as inside their call."""
        return _INSIDE.get().count(id(self))

    @contextmanager
    def inside_call(self) -> Iterator[None]:
        token = _INSIDE.set((*_INSIDE.get(), id(self)))
        try:
            yield
        finally:
            _INSIDE.reset(token)

    @contextmanager
    def opened(self, observer: Observer, modules: Iterable[nn.Module]) -> Iterator[None]:
        context = _Context(observer, frozenset(modules), threading.get_ident(), self.depth)
        by_model = _OPENED.get() or {}
        alive = (each for each in by_model.get(self._key, ()) if each() is not None)
        _OPENED.set({**by_model, self._key: (*alive, weakref.ref(context))})
        self._contexts.append(context)
        try:
            yield
        finally:
            self._contexts.remove(context)

    def observers(self) -> Observers:
        """Those that a call made here and now must serve, in the order in which they were opened."""
        return tuple(context.observer for context in self._reaching())

    def refuse_unwatched(self, part: nn.Module, kind: type[Observer] = Observer) -> None:
        """For a part of the model that is about to run outside a call, where nothing knows the caller's rows."""
        for context in self._reaching():
            if isinstance(context.observer, kind) and not context.modules.isdisjoint(part.modules()):
                raise RuntimeError(
                    f"an open `{'capture' if isinstance(context.observer, Capture) else 'intervene'}` is on this "
                    f"{type(part).__name__}, but cannot follow a call that goes around the sharded model: use "
                    "`model(...)`, `model.get_decoder()(...)` or `model.generate`, or make the call after the `with`."
                )

    def _reaching(self) -> list[_Context]:
        """A thread's own contexts. One that has never opened any, as in a streaming `generate`, takes another's."""
        if not self._contexts:
            return []
        depth, opened = self.depth, (_OPENED.get() or {}).get(self._key)
        contexts = [context for context in tuple(self._contexts) if context.depth == depth]
        if opened is not None or depth:
            own = [each() for each in opened or ()]
            return [context for context in contexts if context in own]
        if len({context.thread for context in contexts}) > 1:
            raise RuntimeError(
                "several threads have a `capture` or `intervene` open, and this thread has none, so it is unclear "
                "which its call should use: open them in the thread that makes the call."
            )
        return contexts
