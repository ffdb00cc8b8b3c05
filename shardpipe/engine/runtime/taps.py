"""Hooks that see a micro-batch in the caller's rows and columns, and `intervene`, which changes it there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.engine.runtime.columns import Columns, as_rows
from shardpipe.engine.runtime.frames import Frame, current_frame
from shardpipe.engine.runtime.switches import users_code
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.sites import Site, hook_at

TapFunction = Callable[[Tensor, Tensor], Tensor]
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


def call_on_rows(function: TapFunction, x: Tensor, rows: np.ndarray, frame: Frame, *, counts_dropout: bool) -> Tensor:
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


def _called(function: TapFunction, x: Tensor, rows: np.ndarray) -> Tensor:
    with users_code():
        return function(x, as_rows(rows))


@dataclass(frozen=True, eq=False)
class Intervention:
    sites: list[Site]
    function: TapFunction

    def begin(self, rows: int, output_device: torch.device) -> TapAct:
        return self._act

    def _act(self, name: str, x: Tensor, columns: Columns) -> Tensor:
        # What the function makes of padding is dropped. But `gain * x / x.norm()` would make NaN of zeros, and NaN
        # times a gradient of 0 is NaN, which would reach `gain.grad`. So with gradients, real tokens fill the padding.
        given = columns.to_caller(x, fills_padding=torch.is_grad_enabled())
        new = call_on_rows(self.function, given, columns.rows, columns.frame, counts_dropout=True)
        if not isinstance(new, Tensor) or new.shape != given.shape:
            found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(f"the intervention on {name} returned {found}: return a tensor {tuple(given.shape)}.")
        changed = columns.from_caller(arrive(new, x.device).to(x.dtype), x)
        if columns.frame.is_pack and changed.requires_grad:  # The function may use a tensor of its own for each row.
            changed.register_hook(columns.frame.call.check_finite)
        return changed
