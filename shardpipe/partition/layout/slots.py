"""The one map between a micro-batch's slots and the positions of the caller's rows.

Inputs, labels, logits, observers and dropout all go through it, and so need not know a micro-batch's form.
"""

from dataclasses import dataclass

import numpy as np

from shardpipe.partition.layout.micro_batch import MicroBatch
from shardpipe.partition.layout.tree import Forest


@dataclass(frozen=True)
class Slots:
    """A slot's number counts through the lines, as in a hidden state whose first two axes are flattened."""

    # What each slot holds, [lines, slots in each]. Padding repeats a token of its line.
    source_rows: np.ndarray
    source_positions: np.ndarray
    positions: np.ndarray  # The same, but counting on through a stack's padding. It may have one line for all.
    # Where each row's positions are. A slot that rows share is listed for each of them.
    rows: np.ndarray  # Those of the caller's that have a position here.
    start: int
    table: np.ndarray  # [rows, positions from `start` on]: the slot, or -1 past the row's end.
    ends: np.ndarray | None = None  # In a pack: slots `i` to `ends[i] - 1` are those that see slot `i`.
    # Only a mask keeps some row from another's tokens: it is a pack, or a row ends within a longer one's line.
    mixes_rows: bool = False

    @classmethod
    def of(cls, forest: Forest, micro_batch: MicroBatch) -> "Slots":
        leaves, positions = np.asarray(micro_batch.leaves), np.arange(micro_batch.start, micro_batch.stop)
        longest = forest.longest_rows(leaves)
        lengths, ends = forest.lengths[longest], None
        if micro_batch.is_pack:
            owners, held, table, ends = _packed(micro_batch, lengths)
            sources, placed = longest[owners][None], held[None]
            source_positions = placed
        else:
            lines = micro_batch.shape[0]
            sources, placed = longest[:lines, None], positions[None]
            source_positions = np.minimum(positions, lengths[:lines, None] - 1)
            table = np.arange(micro_batch.slots).reshape(micro_batch.shape)
        rows, owners = forest.rows_of(leaves)
        is_here = forest.lengths[rows] > micro_batch.start
        rows, owners = rows[is_here], owners[is_here]
        table = np.where(positions < forest.lengths[rows, None], table if len(table) == 1 else table[owners], -1)
        ends_within = forest.lengths[rows] < lengths[owners].clip(max=micro_batch.stop)
        mixes_rows = micro_batch.is_pack or bool(ends_within.any())
        return cls(sources, source_positions, placed, rows, micro_batch.start, table, ends, mixes_rows)

    def of_rows(self, values: np.ndarray, missing: int) -> np.ndarray:
        """For each entry of `table`, that of `values`, [all rows, positions]."""
        found = np.full(self.table.shape, missing)
        part = values[self.rows, self.start : self.start + self.table.shape[1]]
        found[:, : part.shape[1]] = part
        found[self.table < 0] = missing
        return found


def _packed(micro_batch: MicroBatch, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each slot's leaf and position, each leaf's slots, and `Slots.ends`."""
    forks, width = np.array(micro_batch.forks), micro_batch.shape[1]
    positions = np.arange(micro_batch.start, micro_batch.stop)
    is_own = (positions >= forks[:, None]) & (positions < lengths[:, None])
    owners, offsets = np.nonzero(is_own)
    table = np.full(is_own.shape, -1)
    table[is_own] = np.arange(len(owners))
    table = np.maximum.accumulate(table)  # Before its fork, a leaf has the slots of the leaf before it.
    leaf, offset = np.nonzero(positions < lengths[:, None])
    ends = np.arange(1, width + 1)
    np.maximum.at(ends, table[leaf, offset], (lengths - forks).cumsum()[leaf])
    padding = 0, width - len(owners)
    return np.pad(owners, padding), np.pad(offsets, padding) + micro_batch.start, table, ends
