"""Hooks that see a micro-batch in the caller's rows and columns, and `intervene`, which changes it there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.engine.observers.columns import Columns, as_rows
from shardpipe.engine.observers.padding import may_spoil_gradients
from shardpipe.engine.runtime.frames import Frame, current_frame
from shardpipe.engine.runtime.switches import users_code
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.sites import Site, hook_at

RowFunction = Callable[[Tensor, Tensor], Tensor]
TapAct = Callable[[str, Tensor, Columns], Tensor]


@contextmanager
def hooked(
    modules: Mapping[Site, nn.Module], ties: Ties, act: Callable[[Frame, Site, object], Tensor | None]
) -> Iterator[None]:
    """Hooks that are on the modules for one call, and act only in frames of this model."""

    def in_frame(site: Site, x: object) -> Tensor | None:
        frame = current_frame(ties)
        return None if frame is None else act(frame, site, x)

    with ExitStack() as hooks:
        for site, module in modules.items():
            hooks.enter_context(hook_at(site, module, partial(in_frame, site)))
        yield


@dataclass(frozen=True, eq=False)
class Tap:
    """One call's use of a capture or an intervention."""

    modules: Mapping[Site, nn.Module]
    act: TapAct

    def __call__(self, frame: Frame, site: Site, x: object) -> Tensor | None:
        if frame.rows is None or self not in frame.call.taps:
            return None
        columns = Columns(frame, site, x)
        assert isinstance(x, Tensor)  # `Columns` has refused all else.
        with outside(frame):
            return self.act(site.module, x, columns)


def outside(frame: Frame) -> AbstractContextManager[None]:
    """The user's function may itself call modules, as `unembed` does: they are not part of the row's forward."""
    return replace(frame, rows=None, columns=None, dropout=None, stop=None, records=None).entered()


def call_on_rows(function: RowFunction, x: Tensor, rows: np.ndarray, frame: Frame, *, counts_dropout: bool) -> Tensor:
    """Dropout inside `function` is keyed by these rows. Unless it counts, it does not move the block's later masks."""
    keys = frame.dropout
    if keys is None:
        return _called(function, x, rows)
    before = dict(vars(keys))
    if frame.slots is not None and frame.call.seeds is not None:
        keys.seeds, keys.tokens, keys.positions, keys.is_pack = frame.call.seeds[rows], x.shape[1], None, False
    try:
        return _called(function, x, rows)
    finally:
        vars(keys).update(before | ({"count": keys.count, "draws": keys.draws} if counts_dropout else {}))


def _called(function: RowFunction, x: Tensor, rows: np.ndarray) -> Tensor:
    with users_code():
        return function(x, as_rows(rows))


@dataclass(frozen=True, eq=False)
class Intervention:
    sites: list[Site]
    function: RowFunction

    def begin(self, rows: int, output_device: torch.device) -> TapAct:
        return self._act

    def _act(self, name: str, x: Tensor, columns: Columns) -> Tensor:
        keys, given = columns.frame.dropout, columns.to_caller(x)
        drawn, entry = {} if keys is None else dict(vars(keys)), given.grad_fn
        new = self._result(name, given, columns)
        changed = columns.from_caller(new, x)
        if columns.has_padding and may_spoil_gradients(new, entry):
            if keys is not None:  # So that dropout draws the same masks again.
                vars(keys).update(drawn)
            safe = columns.from_caller(self._result(name, columns.filled(x), columns), x)
            if torch.allclose(safe, changed, equal_nan=True):
                changed = safe
            elif changed.isfinite().all() and not new.isfinite().all():
                raise ValueError(
                    f"the intervention on {name} makes NaN or infinity of the zeros at padding, which would reach its "
                    "gradients, and gives other results without them: add an epsilon where it divides."
                )
        if columns.frame.is_pack and changed.requires_grad:  # The function may use a tensor of its own for each row.
            changed.register_hook(columns.frame.call.check_finite)
        return changed

    def _result(self, name: str, given: Tensor, columns: Columns) -> Tensor:
        new = call_on_rows(self.function, given, columns.rows, columns.frame, counts_dropout=True)
        if not isinstance(new, Tensor) or new.shape != given.shape:
            found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(f"the intervention on {name} returned {found}: return a tensor {tuple(given.shape)}.")
        return arrive(new, given.device).to(given.dtype)
