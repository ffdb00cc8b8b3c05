import random

import pytest

from shardpipe.partition.planning.layout import Demand, MicroBatch, group_rows, lay_out, rounded_width


def test_rows_are_grouped_longest_first_and_empty_rows_are_left_out():
    demand = Demand(lengths=(3, 9, 0, 5, 9, 4))
    assert group_rows(demand, max_rows=2) == [[1, 4], [3, 5], [0]]


def test_a_limit_on_tokens_counts_padding_but_not_shared_positions():
    assert group_rows(Demand((10, 4, 4, 4, 4)), max_tokens=16) == [[0], [1, 2, 3, 4]]
    assert group_rows(Demand((10, 4, 4, 4, 4), shared=2), max_tokens=16) == [[0, 1], [2, 3, 4]]


def test_a_row_longer_than_the_limit_still_runs():
    assert group_rows(Demand((50, 50)), max_tokens=8) == [[0], [1]]


def test_rows_that_may_not_be_padded_go_only_with_their_equals():
    assert group_rows(Demand((5, 7, 5, 6), may_pad=False), max_rows=8) == [[1], [3], [0, 2]]


def test_each_chunk_reads_the_shared_positions_and_its_own_rows_earlier_chunks():
    demand = Demand((12, 8), shared=4)
    assert lay_out(demand, [[0], [1]], lambda start, stop: range(start, stop, 4)) == (
        MicroBatch((), 0, 4, (), is_read=True),
        MicroBatch((0,), 4, 8, (0,), is_read=True),
        MicroBatch((0,), 8, 12, (0, 1)),
        MicroBatch((1,), 4, 8, (0,)),
    )


def test_widths_are_rounded_to_eight_an_octave_and_never_past_the_limit():
    assert len({rounded_width(width, 10_000) for width in range(513, 1025)}) == 8
    assert all(width <= rounded_width(width, 10_000) <= width * 1.125 for width in range(1, 2000))
    assert rounded_width(1001, 1003) == 1003
    assert rounded_width(1001, 0) == 1001


@pytest.mark.parametrize("seed", range(10))
def test_every_position_is_computed_once(seed):
    rng = random.Random(seed)
    shared = rng.choice([0, 5])
    demand = Demand(tuple(shared + rng.randint(1, 40) for _ in range(9)), shared, round_up_to=rng.choice([0, 45]))
    pieces = lay_out(demand, group_rows(demand, max_tokens=60), lambda start, stop: range(start, stop, 7))
    for row, length in enumerate(demand.lengths):
        positions = [x for each in pieces if row in each.rows or not each.rows for x in range(each.start, each.stop)]
        assert positions == list(range(len(positions)))
        assert length <= len(positions) <= 45
