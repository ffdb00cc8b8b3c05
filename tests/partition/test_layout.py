"""Trees, their micro-batches and their slots, with no model."""

import random
from itertools import accumulate

import numpy as np
import pytest

from shardpipe.partition.layout.arranging import Limits, arrange, rounded_width
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.schedule import one_f_one_b
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.layout.tree import Tree, grow
from tests.forests import distinct_tokens, grown_rows


def forest_of(rows, groups=None):
    keys = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return grow(keys, np.array(list(map(len, rows))), groups)


def stacks(lengths, limits, shared=0, **fields):
    micro_batches = arrange(Demand(Tree.after(shared, lengths), **fields), limits)
    return [list(each.leaves) for each in micro_batches if not each.is_shared_prefix]


@pytest.mark.parametrize(("count", "ending"), [(1, ", 1 shared start"), (2, ", 2 shared starts")])
def test_a_layout_counts_its_shared_starts(count, ending):
    assert str(Layout((MicroBatch((0, 1), 0, 4, (1, 4)),) * count)).endswith(ending)


def test_the_tree_in_the_docstring():
    forest = forest_of([[1, 4], [1, 2, 5, 6], [1, 2], [1, 2, 3], [1, 4]])
    assert forest.tree == Tree((3, 4, 2), (0, 2, 1))
    assert forest.leaves.tolist() == [2, 1, 0, 0, 2]


def test_a_row_shares_nothing_from_its_first_private_token_on():
    assert grow(np.array([[7, 0, 5], [7, 0, 5]]), np.array([9, 3])).tree == Tree((9, 3), (0, 1))


def test_leaves_are_stacked_longest_first():
    assert stacks((3, 9, 5, 9, 4), Limits(256, lines=2)) == [[1, 3], [2, 4], [0]]


def test_a_limit_on_tokens_counts_padding_but_not_shared_positions():
    assert stacks((10, 4, 4, 4, 4), Limits(16)) == [[0], [1, 2, 3, 4]]
    assert stacks((10, 4, 4, 4, 4), Limits(8), shared=2) == [[0], [1, 2, 3, 4]]


def test_a_row_longer_than_the_limit_still_runs():
    assert stacks((50, 50), Limits(8)) == [[0], [1]]


def test_rows_that_may_not_be_padded_go_only_with_their_equals():
    assert stacks((5, 7, 5, 6), Limits(256, lines=8), may_pad=False) == [[1], [3], [0, 2]]


def test_each_chunk_reads_the_shared_prefix_and_its_own_rows_earlier_chunks():
    micro_batches = arrange(
        Demand(Tree.after(4, (12, 8))), Limits(8, lines=1), lambda start, stop, _: range(start, stop, 4)
    )
    assert micro_batches == (
        MicroBatch(range(2), 0, 4, (1, 4), is_read=True, held_until=3),
        MicroBatch((0,), 4, 8, (1, 4), reads=(0,), is_read=True, held_until=2),
        MicroBatch((0,), 8, 12, (1, 4), reads=(0, 1), held_until=2),
        MicroBatch((1,), 4, 8, (1, 4), reads=(0,), held_until=3),
    )


def test_a_first_token_that_all_rows_have_gets_no_micro_batch_unless_it_is_the_prompt():
    for has_prompt in (False, True):
        micro_batches = arrange(Demand(Tree.after(1, (200,) * 50), has_prompt=has_prompt), Limits(400))
        assert micro_batches[0].is_shared_prefix == has_prompt


def test_widths_are_rounded_to_eight_an_octave_and_never_past_the_limit():
    assert len({rounded_width(width, 10_000) for width in range(513, 1025)}) == 8
    assert all(width <= rounded_width(width, 10_000) <= width * 1.125 for width in range(1, 2000))
    assert rounded_width(1001, 1003) == 1003
    assert rounded_width(1001, 0) == 1001


def test_of_a_chunked_row_only_the_last_chunk_is_rounded():
    demand = Demand(Tree.after(0, (8211,)), round_up_to=10_000)
    chunks = arrange(demand, Limits(10_000), lambda start, stop, _: range(start, stop - 500, 500))
    assert [each.shape[1] for each in chunks] == [500] * 15 + [768]


@pytest.mark.parametrize("seed", range(60))
def test_each_position_of_each_row_has_one_slot_which_sees_exactly_that_rows_start(seed):
    rng = random.Random(seed)
    rows = grown_rows(rng, [(range(1, 4), range(1, 9)), *[(range(1, 4), range(12))] * 3], vocab=6)
    groups = np.unique([rng.randrange(5) for _ in rows], return_inverse=True)[1] if seed % 3 == 0 else None
    forest = forest_of(rows, groups)
    assert groups is not None or forest.tree.tokens == distinct_tokens(rows)
    demand = Demand(forest.tree, pack_limit=rng.choice([30, 1000]), round_up_to=rng.choice([0, 60]))
    micro_batches = arrange(
        demand, Limits(rng.choice([8, 40]), seed % 2 == 0), lambda start, stop, _: range(start, stop, 7)
    )
    held, found = [], {row: [] for row in range(len(rows))}
    for i, micro_batch in enumerate(micro_batches):
        slots = Slots.of(forest, micro_batch)
        lines = np.vectorize(lambda row, position: rows[row][position])(slots.source_rows, slots.source_positions)
        held.append(lines)
        assert lines.shape == micro_batch.shape and (not micro_batch.is_pack or micro_batch.keys <= demand.pack_limit)
        for row, table in zip(slots.rows, slots.table, strict=True):
            found[row].append(i)
            for position, slot in enumerate(table[table >= 0], micro_batch.start):
                line, own = divmod(slot, micro_batch.shape[1])
                cached = [token for j in micro_batch.reads for token in held[j][line % len(held[j])]]
                seen = [lines[line, k] for k in range(own + 1) if not micro_batch.is_pack or own < slots.ends[k]]
                assert cached + seen == rows[row][: position + 1] and slots.positions[0, own] == position
    for row, where in found.items():
        assert micro_batches[where[-1]].stop >= len(rows[row]) and list(micro_batches[where[-1]].reads) == where[:-1]
        mates = [row] if groups is None else np.flatnonzero(groups == groups[row])
        assert all(micro_batches[i].held_until >= found[mate][-1] for i in where for mate in mates)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("has_groups", [False, True])
def test_what_a_stage_holds_does_not_grow_with_the_groups(packs, has_groups):
    def most_held(count):
        rows = sorted(grown_rows(random.Random(0), [(1, 40), (count, 50), (8, 30)], vocab=10**6))
        forest = forest_of(rows, np.arange(len(rows)) // 8 if has_groups else None)
        micro_batches = arrange(Demand(forest.tree, pack_limit=1000), Limits(100, packs))
        actions = one_f_one_b(2, micro_batches, 1).stages[0]
        return max(accumulate(micro_batches[i].slots * (1 if kind == "F" else -1) for kind, i in actions))

    assert most_held(40) == most_held(4)


def test_replicas_get_whole_groups_and_even_work():
    rows = grown_rows(random.Random(0), [(12, 20), (4, range(3, 9))])
    groups = np.unique([row[:20] for row in rows], axis=0, return_inverse=True)[1].ravel()
    forest = forest_of(rows, groups)
    parts = [forest.part(index, 3) for index in range(3)]
    assert (sum(part.leaves >= 0 for part in parts) == 1).all()
    assert all(len(set(groups[part.leaves >= 0])) == 4 for part in parts)
    assert [forest_of(rows[:1]).part(index, 2) is None for index in range(2)] == [False, True]
