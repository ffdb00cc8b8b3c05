"""From the call that computed the contexts to the lines that go on from them."""

from functools import partial

import numpy as np

from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.readouts.next_logits import NextLogits
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.layout.cache_layout import CacheLayout
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.line_cache import Contexts, Lines, fill


def lines_after(
    runner: LanguageRunner, kept: NextLogits, copies: int, done: int, steps: int, *, may_overlap: bool
) -> tuple[list[Lines], np.ndarray]:
    """The groups of lines, with their cache filled, and each line's row in the loop. Each row has `copies` lines.

    The rows end in `done` new tokens, in which beams differ, and at most `steps` will follow.
    Across replicas, each has the lines of the rows that it computed.
    """
    assembly, lengths, leaves = runner.assembly, kept.rows.lengths.clip(1), kept.tree.leaves
    rows = np.lexsort((lengths, leaves))[(leaves < 0).sum() :].repeat(copies)
    lengths, leaves = lengths[rows], leaves[rows]
    forks = np.where(np.diff(leaves) == 0, lengths[:-1], np.array(kept.tree.tree.forks)[leaves[1:]])
    forks = np.minimum(forks, np.minimum(lengths[:-1], lengths[1:]))
    past = kept.rows.batch.past
    lengths, forks = lengths + kept.rows.batch.past_length, forks + kept.rows.batch.past_length
    tree = Tree(tuple(lengths.tolist()), (0, *forks.tolist()))
    pads = assembly.probes.decoding.mixes_lengths and lengths.max() + steps <= assembly.anatomy.left_padding_limit
    is_finite = kept.logits is not None and bool(kept.logits.isfinite().all())
    layout = CacheLayout.of(tree, least_own=done, pads=pads, mixes_rows=is_finite)
    parts = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    if pads:
        count = runner.sizer.groups_in_flight(tree, steps) if may_overlap else 1
        parts = [x for x in np.array_split(np.arange(len(rows)).reshape(-1, copies), count) if x.size]
    groups = [Lines(layout, each.ravel(), arrive, steps) for each in parts]
    found = _contexts(kept, rows)
    while kept.states:
        virtual_stage, states = kept.states.popitem()
        bring = partial(arrive, device=assembly.devices[runner.owning_stages[virtual_stage]])
        for state in [] if past is None else past.states(assembly.probes.entries[virtual_stage], bring):
            states.insert(0, {entry: x.to(states[0].get(entry, x).dtype) for entry, x in state.items()})
        fill(groups, virtual_stage, states, found)
    return groups, rows * copies + np.arange(len(rows)) % copies


def _contexts(kept: NextLogits, rows: np.ndarray) -> Contexts:
    """A prefix counts as one more forward, before the others."""
    lengths, past = kept.tree.lengths, kept.rows.batch.past_length
    table, ends = np.tile(np.arange(past + lengths.max()), (len(lengths), 1)), np.zeros((len(lengths), 2), np.int64)
    first = past
    for index, slots in sorted(kept.slots.items()):
        row, offset = np.nonzero(slots.table >= 0)
        table[slots.rows[row], past + slots.start + offset] = first + slots.table[row, offset]
        lines, width = slots.source_positions.shape
        ends[slots.rows, 0], ends[slots.rows, 1] = index + (past > 0), slots.table[:, 0] // width
        first += lines * width
    return Contexts(table, ends, rows)
