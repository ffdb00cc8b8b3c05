"""Between a module's output for one micro-batch and whole rows in the caller's columns."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.observers.observer import Act
from shardpipe.engine.runtime.frames import Frame, upload
from shardpipe.engine.runtime.joiner import Joiner
from shardpipe.engine.runtime.precise_sums import UsingAliases
from shardpipe.engine.runtime.switches import users_code
from shardpipe.partition.model.sites import Site

# The user's: given whole rows, and their indices in the batch or None. Any one function takes only one of the two.
RowFunction = Callable[..., Tensor]


def not_by_token(site: Site) -> str:
    return (
        f"{site} is not [rows, tokens, ...], so it cannot be put in the caller's rows and columns: "
        "use a plain hook (`register_forward_hook`) for this module."
    )


class Columns:
    def __init__(self, frame: Frame, site: Site, x: object) -> None:
        assert frame.rows is not None
        self.frame, self.rows = frame, frame.rows
        leading = (len(frame.rows),) if frame.columns is None else frame.shape or frame.columns.shape
        if not isinstance(x, Tensor) or x.shape[: len(leading)] != leading:
            raise ValueError(not_by_token(site))

    def without_ended_rows(self) -> "Columns":
        """In `generate`, a row that has ended is all padding."""
        frame, loop = self.frame, self.frame.execution.loop
        if loop is None or loop.ended is None or frame.columns is None:
            return self
        return self._with(columns=np.where(loop.ended[self.rows, None], -1, frame.columns))

    def selected(self, where: np.ndarray | None) -> "Columns":
        """With the tokens that `where` does not select taken for padding."""
        columns, loop = self.frame.columns, self.frame.execution.loop
        if where is None or columns is None:
            return self
        rows, own = (
            (self.rows, columns) if loop is None else (loop.callers_rows[self.rows], columns + loop.first_column)
        )
        is_selected = (own < where.shape[1]) & where[rows[:, None], own.clip(0, where.shape[1] - 1)]
        return self._with(columns=np.where(is_selected, columns, -1))

    def of_rows(self, which: np.ndarray) -> "Columns":
        """For some of `rows`, by a mask."""
        frame = self.frame
        assert frame.columns is not None
        slots = np.arange(frame.columns.size).reshape(frame.columns.shape) if frame.slots is None else frame.slots
        return self._with(rows=self.rows[which], columns=frame.columns[which], slots=slots[which])

    def _with(self, columns: np.ndarray, rows: np.ndarray | None = None, slots: np.ndarray | None = None) -> "Columns":
        result = copy.copy(self)
        result.rows = self.rows if rows is None else rows
        slots = self.frame.slots if slots is None else slots
        result.frame = replace(self.frame, rows=result.rows, columns=columns, slots=slots)
        return result

    @property
    def has_tokens(self) -> np.ndarray:
        """For each of `rows`."""
        columns = self.frame.columns
        return np.ones(len(self.rows), dtype=bool) if columns is None else np.asarray((columns >= 0).any(1))

    def tokens(self, among: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For each token of the rows `among`, which are sorted: its flat place in those rows, and its slot."""
        frame = self.frame
        assert frame.columns is not None
        here = np.arange(len(self.rows)) if among is None else np.flatnonzero(np.isin(self.rows, among))
        row, offset = np.nonzero(frame.columns[here] >= 0)
        row = here[row]
        slots = row * frame.columns.shape[1] + offset if frame.slots is None else frame.slots[row, offset]
        place = row if among is None else np.searchsorted(among, self.rows[row])
        return place * frame.caller_width + frame.columns[row, offset], slots

    def to_caller(self, x: Tensor) -> Tensor:
        """A copy, with zeros at padding."""
        return x.clone() if self.frame.columns is None else whole_rows([(self, x)], None)

    def from_caller(self, new: Tensor, x: Tensor) -> Tensor:
        if self.frame.columns is None:
            return new
        places, slots = self.tokens()
        index = np.stack([*np.divmod(slots, x.shape[1]), *np.divmod(places, new.shape[1])])
        line, slot, row, column = upload(index, x.device).unbind()
        return x.index_put((line, slot), new[row, column])


Part = tuple[Columns, Tensor]


def whole_rows(parts: Iterable[Part], rows: np.ndarray | None) -> Tensor:
    """Some `rows`, sorted, from the values that hold their tokens. None stands for all, which each part then has."""
    joiner = None
    for columns, x in parts:
        joiner = joiner or Joiner((len(columns.rows if rows is None else rows), columns.frame.caller_width))
        places, slots = columns.tokens(rows)
        joiner.add(places, x.flatten(0, 1), slots)
    assert joiner is not None
    return joiner.whole()


def filled(parts: Sequence[Part]) -> Tensor:
    """As `whole_rows`, with a copy of one real token in place of the zeros at padding."""
    (columns, x), whole = parts[-1], whole_rows(parts, None)
    is_token = np.zeros(whole.shape[:2], dtype=bool)
    for each, _ in parts:
        is_token.flat[each.tokens()[0]] = True
    token = x.detach().flatten(0, 1)[columns.tokens()[1][0]]
    return whole.where(upload(is_token, x.device).view(*is_token.shape, *[1] * token.ndim), token)


def in_callers_rows(act: Callable[[str, Tensor, Columns], Tensor]) -> Act:
    """For an observer that shows values to the user. `act` gets the module's name, and gives the value to go on."""

    def at_site(frame: Frame, site: Site, x: object) -> Tensor | None:
        if frame.rows is None:
            return None
        columns = Columns(frame, site, x)
        assert isinstance(x, Tensor)  # `Columns` has refused all else.
        with outside(frame):
            return act(site.module, x, columns)

    return at_site


def outside(frame: Frame) -> AbstractContextManager[None]:
    """The user's function may itself call modules, as `unembed` does: they are not part of the row's forward."""
    return replace(frame, rows=None, columns=None, dropout=None, stop=None, records=None, keeps=None).entered()


def call_on_rows(function: RowFunction, x: Tensor, rows: np.ndarray, frame: Frame, *, counts_dropout: bool) -> Tensor:
    """Dropout inside `function` is keyed by these rows. Unless it counts, it does not move the block's later masks."""
    keys = frame.dropout
    if keys is None:
        return _called(function, x, rows, frame)
    before = dict(vars(keys))
    if frame.slots is not None and frame.execution.seeds is not None:
        keys.seeds, keys.tokens = frame.execution.seeds[rows], x.shape[1]
        keys.positions, keys.is_pack = None, False
    try:
        return _called(function, x, rows, frame)
    finally:
        vars(keys).update(before | ({"count": keys.count, "draws": keys.draws} if counts_dropout else {}))


def _called(function: RowFunction, x: Tensor, rows: np.ndarray, frame: Frame) -> Tensor:
    aliases, loop = frame.execution.aliases, frame.execution.loop
    with users_code(), nullcontext() if aliases is None else UsingAliases(aliases):
        return function(x, torch.from_numpy(rows.copy() if loop is None else loop.callers_rows[rows]))
