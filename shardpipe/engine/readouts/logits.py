"""Logits in the columns that the caller keeps."""

import numpy as np
from torch import Tensor

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.readout import Needs, Piece, Readout, distinct
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.joiner import Joiner


class KeptColumns:
    """`logits_to_keep`. A column that it names twice is computed once."""

    def __init__(self, rows: TokenRows) -> None:
        batch = rows.batch
        firsts, self._repeats = distinct(batch.kept)
        kept = batch.kept_by_row[:, firsts]
        self.width = kept.shape[1]
        index = np.full(batch.shape, -1)
        np.put_along_axis(index, kept, np.arange(self.width), 1)
        self.places = rows.places(rows.by_position(index, -1), self.width)

    def repeated(self, logits: Tensor) -> Tensor:
        return logits if self._repeats is None else logits[:, upload(self._repeats, logits.device)]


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
