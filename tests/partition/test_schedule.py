import doctest
from itertools import accumulate, product

import numpy as np
import pytest
import torch

from shardpipe.partition.layout import schedule
from shardpipe.partition.layout.arranging import Limits, arrange
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.schedule import Action, Schedule, one_f_one_b
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.planning.simulator import Times, simulate


def single_rows(lengths, shared=0, chunk=99):
    demand = Demand(Tree.after(shared, lengths), has_prompt=True)
    return arrange(demand, Limits(1, lines=1), lambda start, stop, _: range(start, stop, chunk))


def most_in_flight(actions):
    return max(accumulate(1 if action.kind == "F" else -1 for action in actions))


def test_the_drawing_in_the_docstring_is_true():
    assert doctest.testmod(schedule) == (0, 4)


def test_a_shared_prompt_goes_back_after_its_readers():
    micro_batches = single_rows((5, 5), shared=2)
    assert str(one_f_one_b(2, micro_batches)).splitlines() == [
        "stage 0  F0 F1 F2 .. B1 .. B2 B0",
        "stage 1  .. F0 F1 B1 F2 B2 B0 ..",
    ]


def test_chunks_go_back_in_reverse():
    micro_batches = single_rows((6,), chunk=2)
    assert str(one_f_one_b(2, micro_batches)).splitlines() == [
        "stage 0  F0 F1 F2 .. .. B2 B1 B0",
        "stage 1  .. F0 F1 F2 B2 B1 B0 ..",
    ]


@pytest.mark.parametrize(("stages", "lookahead"), list(product([1, 2, 3, 5], [0, 1, 3])))
def test_no_schedule_deadlocks_and_readers_go_back_first(stages, lookahead):
    for rows, shared, chunk in product([1, 2, 7], [0, 3], [2, 9]):
        micro_batches = single_rows((8,) * rows, shared, chunk)
        for spans in one_f_one_b(stages, micro_batches, lookahead).timeline():
            order = [span.action for span in spans]
            assert sorted(order) == sorted(Action(kind, i) for kind in "FB" for i in range(len(micro_batches)))
            for i, micro_batch in enumerate(micro_batches):
                assert order.index(("F", i)) < order.index(("B", i))
                assert all(order.index(("B", i)) < order.index(("B", source)) for source in micro_batch.reads)


def test_a_stage_holds_one_more_than_the_next_however_many_there_are():
    assert [most_in_flight(actions) for actions in one_f_one_b(4, 32).stages] == [4, 3, 2, 1]
    assert [most_in_flight(actions) for actions in one_f_one_b(4, 32, lookahead=1).stages] == [5, 4, 3, 1]


def test_a_deadlock_is_found_without_running():
    forward, backward = Action("F", 0), Action("B", 0)
    with pytest.raises(ValueError, match="deadlocks"):
        Schedule(((backward, forward), (forward, backward))).timeline()


def simulated(names, micro_batches, host_seconds=0.0):
    total = np.ones((3, micro_batches, len(names))) * np.array([1, 2, 0])[:, None, None]
    times = Times(total, (total > 0) * host_seconds, total)
    return simulate(one_f_one_b(len(names), micro_batches), times, [torch.device(name) for name in names])


@pytest.mark.parametrize("stages", [2, 4, 8])
def test_equal_stages_are_as_busy_as_theory_says(stages):
    outcome = simulated([f"cuda:{i}" for i in range(stages)], 32)
    assert outcome.seconds == 3 * (32 + stages - 1)
    assert outcome.busy == pytest.approx([32 / (32 + stages - 1)] * stages)


def test_stages_on_one_gpu_take_turns_and_cpu_stages_do_not():
    assert simulated(["cuda:0", "cuda:0"], 8).seconds == 48
    assert simulated(["cpu", "cpu"], 8).seconds == 27


def test_all_stages_share_the_host():
    """It has 64 seconds of work, and the GPUs need a little longer for the last actions that it queues."""
    assert simulated([f"cuda:{i}" for i in range(4)], 8, host_seconds=1).seconds == 67
