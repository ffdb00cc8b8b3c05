"""Between a module's output for one micro-batch and whole rows in the caller's columns."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.runtime.frames import Frame, upload
from shardpipe.partition.layout.demand import loss_fn_tokens
from shardpipe.partition.model.sites import Site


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
        frame, ended = self.frame, self.frame.call.ended
        if ended is None or frame.columns is None:
            return self
        ended = ended if len(ended) == len(self.rows) else ended[self.rows]  # Rows that run apart are only some.
        result = copy.copy(self)
        result.frame = replace(frame, columns=np.where(ended[:, None], -1, frame.columns))
        return result

    def _index(self, x: Tensor, among: np.ndarray | None = None) -> tuple[Tensor, ...]:
        """The line and slot in `x` of each token of the rows `among`, sorted, and its row among them and column."""
        frame = self.frame
        assert frame.columns is not None
        here = np.arange(len(self.rows)) if among is None else np.flatnonzero(np.isin(self.rows, among))
        row, offset = np.nonzero(frame.columns[here] >= 0)
        row = here[row]
        line, slot = (row, offset) if frame.slots is None else np.divmod(frame.slots[row, offset], x.shape[1])
        place = row if among is None else np.searchsorted(among, self.rows[row])
        return upload(np.stack([line, slot, place, frame.columns[row, offset]]), x.device).unbind()

    def blank(self, x: Tensor, rows: int) -> Tensor:
        return x.new_zeros(rows, self.frame.caller_width, *x.shape[2:])

    def write(self, x: Tensor, whole: Tensor, among: np.ndarray | None = None) -> Tensor:
        line, slot, row, column = self._index(x, among)
        return whole.index_put_((row, column), x[line, slot])

    @property
    def has_padding(self) -> bool:
        columns = self.frame.columns
        return columns is not None and 0 < (columns >= 0).sum() < len(self.rows) * self.frame.caller_width

    def to_caller(self, x: Tensor) -> Tensor:
        return x.clone() if self.frame.columns is None else self.write(x, self.blank(x, len(self.rows)))

    def filled(self, x: Tensor) -> Tensor:
        """As `to_caller`, with a copy of one real token in place of the zeros at padding."""
        line, slot, _, _ = self._index(x)
        return self.write(x, self.blank(x, len(self.rows)) + x.detach()[line[:1], slot[:1]])

    def from_caller(self, new: Tensor, x: Tensor) -> Tensor:
        if self.frame.columns is None:
            return new
        line, slot, row, column = self._index(x)
        return x.index_put((line, slot), new[row, column])


class RowJoiner:
    """Puts together rows whose tokens lie in several micro-batches, in whatever order those come."""

    def __init__(self) -> None:
        self._held: list[tuple[Columns, Tensor, set[int]]] = []  # Each with the rows that it still has a part of.
        self._seen: np.ndarray | None = None

    def add(self, columns: Columns, x: Tensor) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The rows that are whole now, a few at a time: shared tokens and padding take room only here."""
        frame, totals = columns.frame, columns.frame.call.row_tokens
        if totals is None or frame.columns is None:
            yield columns.rows, columns.to_caller(x)
            return
        self._seen = seen = np.zeros_like(totals) if self._seen is None else self._seen
        counts = (frame.columns >= 0).sum(1)
        seen[columns.rows] += counts
        rows = columns.rows[counts > 0]
        done = np.sort(rows[seen[rows] == totals[rows]])
        seen[done] = 0  # A second backward through the same graph starts again.
        # What is held is copied, since the model may go on to change it in place.
        self._held.append((columns, x if len(done) == len(rows) else x.clone(), set(rows.tolist())))
        most = max(loss_fn_tokens(x.shape[0] * x.shape[1]) // frame.caller_width, 1)
        for some in (done[start : start + most] for start in range(0, len(done), most)):
            whole = columns.blank(x, len(some))
            for part, values, missing in self._held:
                if not missing.isdisjoint(some.tolist()):
                    part.write(values, whole, some)
                    missing.difference_update(some.tolist())
            yield some, whole
        self._held = [each for each in self._held if each[2]]


def as_rows(rows: np.ndarray) -> Tensor:
    """For a user's function, which may change what it is given."""
    return torch.from_numpy(rows.copy())
