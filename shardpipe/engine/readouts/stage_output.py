"""The readout of `model(...)` for hand-built stages: the last one's output, for all rows."""

from typing import cast

from shardpipe.engine.call import Value
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.readout import Piece, Readout
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.joiner import Joiner
from shardpipe.engine.runtime.transfer import arrive


class StageOutput(Readout[Value]):
    def __init__(self, rows: Rows) -> None:
        self._rows, self._is_tuple = rows, False
        self._joiners: list[Joiner] = []

    def read(self, piece: Piece) -> Roots:
        output = cast(Value, piece.output)
        tensors, self._is_tuple = (output, True) if isinstance(output, tuple) else ((output,), False)
        self._joiners = self._joiners or [Joiner((self._rows.count,), x.device) for x in tensors]
        for joiner, x in zip(self._joiners, tensors, strict=True):
            joiner.add(piece.placing.rows, x)
        return []

    def result(self, group: RankGroup) -> Value:
        joined = tuple(arrive(joiner.whole(), self._rows.output_device) for joiner in self._joiners)
        return joined if self._is_tuple else joined[0]
