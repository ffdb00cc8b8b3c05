"""Logits in the columns that the caller keeps."""

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.classified_rows import ClassifiedRows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.readout import Needs, Piece, Readout, distinct
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.joiner import Joiner


class KeptColumns:
    """`logits_to_keep`, or where a classifier scores each row. A column that it names twice is computed once."""

    def __init__(self, rows: TokenRows) -> None:
        batch = rows.batch
        self._repeats: np.ndarray | None = None
        if isinstance(rows, ClassifiedRows):  # The position may be in a soft prompt, and so have no column.
            self.width, self.places = 1, rows.at_scored(rows.owners)
            return
        kept = batch.kept_by_row[:, distinct(batch.kept)[0]] if batch.kept.ndim == 1 else batch.kept
        self.width = kept.shape[1]
        index = np.full(batch.shape, -1)
        np.put_along_axis(index, kept, np.arange(self.width), 1)
        self.places = rows.places(rows.by_position(index, -1), self.width)
        picks = np.take_along_axis(index, batch.kept_by_row, 1)
        self._repeats = None if picks.shape == kept.shape and (picks == np.arange(self.width)).all() else picks

    def repeated(self, logits: Tensor, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """`logits` are those of the caller's `rows`."""
        if self._repeats is None:
            return logits
        lines = torch.arange(len(logits), device=logits.device)[:, None]
        return logits[lines, upload(self._repeats[rows], logits.device)]


class Logits(Readout[Tensor]):
    """[rows, kept columns, vocabulary], and 0 at padding."""

    def __init__(self, rows: TokenRows) -> None:
        self._kept = KeptColumns(rows)
        self._joiner = Joiner((rows.count, self._kept.width))
        self.needs = Needs(logits=self._kept.places)

    def read(self, piece: Piece) -> Roots:
        if piece.may_skip(self._kept.places):
            return []
        places, slots = piece.placing.find(self._kept.places)
        if piece.ended is None:
            self._joiner.adopt(places, piece.head.logits(piece.states), slots)
        else:
            firsts, repeats = distinct(slots)
            self._joiner.add(places, piece.logits(slots[firsts]), repeats)
        return []

    def result(self, group: RankGroup) -> Tensor:
        return self._kept.repeated(self._joiner.whole())
