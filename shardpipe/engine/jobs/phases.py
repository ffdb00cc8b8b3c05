"""Rows that `where` parts at a block are computed once before it: a micro-batch starts small, and grows as it goes.

             blocks 0-3           blocks 4-7           blocks 8-11
row 0        a b c d              a b c d              a b c d
row 1                               b'c'd'               b'c'd'       patched at token b, after block 3
row 2                                                      c"d"       patched at token c, after block 7
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardpipe.engine.inputs.keys import confirmed_forks, marked, token_keys
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.partition.decision import Decision
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.layout.tree import Forest, Tree, grow

_LEAST_SHARE_SAVED = 0.05  # Each phase makes its own masks, and copies the hidden state once.


class Phase(NamedTuple):
    """A smaller form that a micro-batch has until a moment."""

    until: int
    micro_batch: MicroBatch
    slots: Slots


def find_phases(rows: TokenRows, tree: Forest, layout: Layout, decision: Decision) -> dict[int, list[Phase]]:
    """For each micro-batch that has any, in order."""
    if not rows.marks or not (decision.allows("share_prefix") and decision.allows("share_blocks")):
        return {}
    keys, micro_batches = token_keys(rows, prompt=decision.allows("share_prompt"), prefix=True), layout.micro_batches
    found = {
        i: list(_phases(rows, keys, tree, each))[::-1]
        for i, each in enumerate(micro_batches)
        if len(each.leaves) > 1 and not each.is_read and all(micro_batches[j].shape[0] == 1 for j in each.reads)
    }
    return {i: phases for i, phases in found.items() if phases}


def mean_slots(layout: Layout, phases: dict[int, list[Phase]], blocks: int) -> int:
    """The tokens that a block computes, on average."""
    saved = 0
    for i, own in phases.items():
        runs = np.diff([0, *((phase.until + 1) // 2 for phase in own)])
        saved += int(runs @ [layout.micro_batches[i].slots - phase.micro_batch.slots for phase in own])
    return layout.slots - saved // blocks


def growth(earlier: Slots, later: Slots) -> np.ndarray:
    """For each of the later slots, the earlier one that holds its token."""
    order = np.argsort(earlier.rows)
    places = order[np.searchsorted(earlier.rows, later.source_rows, sorter=order)]
    return earlier.table[places, later.source_positions - earlier.start]


def _phases(rows: TokenRows, keys: np.ndarray, tree: Forest, whole: MicroBatch) -> Iterator[Phase]:
    """The latest first."""
    own, start, most = tree.rows_of(np.asarray(whole.leaves))[0], whole.start, whole.slots
    own = own[tree.lengths[own] > start]
    marks = [mark._replace(tokens=mark.tokens[own, start:]) for mark in rows.marks]
    marks = [mark for mark in marks if mark.tokens.any()]

    def confirm(order: np.ndarray, forks: np.ndarray) -> np.ndarray:
        return confirmed_forks(rows, own[order], np.append(0, forks[1:] + start)).clip(start) - start

    for until in sorted({mark.moment for mark in marks} - {0}, reverse=True):
        early_keys = marked(keys[own, start:], [mark for mark in marks if mark.moment < until])
        early = grow(early_keys, tree.lengths[own] - start, None, confirm, nests=whole.is_pack)
        micro_batch = _form(early.tree, whole)
        if micro_batch.slots <= most * (1 - _LEAST_SHARE_SAVED):
            slots, most = Slots.of(replace(early, lengths=tree.lengths[own]), micro_batch), micro_batch.slots
            yield Phase(until, micro_batch, replace(slots, rows=own[slots.rows], source_rows=own[slots.source_rows]))


def _form(tree: Tree, whole: MicroBatch) -> MicroBatch:
    """`tree` counts positions from the micro-batch's start."""
    leaves = range(len(tree))
    if not whole.is_pack:
        return whole._replace(leaves=leaves, shape=(len(tree), whole.shape[1]))
    forks = tuple(whole.start + fork for fork in tree.forks) if len(tree) > 1 else ()
    return whole._replace(leaves=leaves, shape=(1, tree.tokens), forks=forks)
