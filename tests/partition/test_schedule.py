import doctest
from itertools import accumulate, product

import numpy as np
import pytest
import torch

from shardpipe.partition.layout.arranging import Limits, arrange
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.schedule import (
    Action,
    Schedule,
    breadth_first,
    interleaved,
    one_f_one_b,
    with_loads,
)
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.planning import simulator
from shardpipe.partition.planning.simulator import coarsened, draw, simulate
from shardpipe.partition.planning.timing import Times


def single_rows(lengths, shared=0, chunk=99):
    demand = Demand(Tree.after(shared, lengths), has_prompt=True)
    return arrange(demand, Limits(1, lines=1), lambda start, stop, _: range(start, stop, chunk))


def most_in_flight(actions):
    return max(accumulate(1 if action.kind == "F" else -1 for action in actions))


def test_the_drawings_in_the_docstring_are_true():
    assert doctest.testmod(simulator) == (0, 5)


def test_a_shared_prompt_goes_back_after_its_readers():
    micro_batches = single_rows((5, 5), shared=2)
    assert draw(one_f_one_b(2, micro_batches)).splitlines() == [
        "stage 0  F0 F1 F2 .. B1 .. B2 B0",
        "stage 1  .. F0 F1 B1 F2 B2 B0 ..",
    ]


def test_chunks_go_back_in_reverse():
    micro_batches = single_rows((6,), chunk=2)
    assert draw(one_f_one_b(2, micro_batches)).splitlines() == [
        "stage 0  F0 F1 F2 .. .. B2 B1 B0",
        "stage 1  .. F0 F1 F2 B2 B1 B0 ..",
    ]


@pytest.mark.parametrize(("stages", "lookahead"), list(product([1, 2, 3, 5], [0, 1, 3])))
def test_no_schedule_deadlocks_and_readers_go_back_first(stages, lookahead):
    for rows, shared, chunk in product([1, 2, 7], [0, 3], [2, 9]):
        micro_batches = single_rows((8,) * rows, shared, chunk)
        schedule = one_f_one_b(stages, micro_batches, lookahead)
        assert len(draw(schedule).splitlines()) == stages
        for order in schedule.stages:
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
        draw(Schedule((0, 1), ([(0, backward), (0, forward)], [(1, forward), (1, backward)])))


def even_times(virtual_stages, micro_batches, host_seconds=0.0):
    """A forward takes 1 second and a backward 2. The last column is the lent head's."""
    total = np.zeros((3, micro_batches, virtual_stages + 1))
    total[0, :, :-1], total[1, :, :-1] = 1, 2
    return Times(total, (total > 0) * host_seconds, total)


def gpus(count):
    return [torch.device("cuda", i) for i in range(count)]


def simulated(names, micro_batches, host_seconds=0.0):
    times = even_times(len(names), micro_batches, host_seconds)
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


@pytest.mark.parametrize(("stages", "rounds"), [(2, 2), (4, 3), (8, 2)])
def test_interleaved_virtual_stages_are_as_busy_as_theory_says(stages, rounds):
    schedule = interleaved([*range(stages)] * rounds, single_rows((4,) * 32))
    outcome = simulate(schedule, even_times(stages * rounds, 32), gpus(stages))
    assert outcome.busy == pytest.approx([32 * rounds / (32 * rounds + stages - 1)] * stages)


def test_the_interleaved_schedule_is_megatrons():
    assert draw(interleaved([0, 1, 0, 1], single_rows((4,) * 2))).splitlines() == [
        "stage 0  F0@0 F1@0 F0@2 F1@2 ..   B0@2 ..   B1@2 B0@0 B1@0",
        "stage 1  ..   F0@1 F1@1 F0@3 B0@3 F1@3 B1@3 B0@1 B1@1 ..",
    ]


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_no_interleaved_schedule_deadlocks_and_messages_need_no_tags(stages):
    for rows, shared, chunk, count in product([1, 2, 7, 16], [0, 3], [2, 9], [stages + 1, 2 * stages, 3 * stages]):
        micro_batches, owners = single_rows((8,) * rows, shared, chunk), [i % stages for i in range(count)]
        schedule = interleaved(owners, micro_batches)
        draw(schedule)
        for stage, kind in product(range(stages), "FB"):
            step = 1 if kind == "F" else -1
            own, other = schedule.programs[stage], schedule.programs[(stage + step) % stages]
            sent = [(i + step, action) for i, action in own if action.kind == kind and 0 <= i + step < count]
            assert sent == [(i, action) for i, action in other if action.kind == kind and 0 <= i - step < count]
        for i, (reader, micro_batch) in product(range(count), enumerate(micro_batches)):
            place = schedule.programs[owners[i]].index
            assert all(place((i, ("B", reader))) < place((i, ("B", source))) for source in micro_batch.reads)


def offloaded_seconds(owners, layout, times, load_seconds, prefetches=True):
    every = range(len(owners))
    schedule = with_loads(breadth_first(owners, layout.micro_batches, layout.wave), every, every, prefetches)
    return simulate(schedule, times, gpus(max(owners) + 1), load_seconds=[load_seconds] * len(owners)).seconds


def test_prefetching_hides_all_loads_but_the_first_if_a_wave_has_enough_work():
    layout, times, work = Layout(single_rows((4,) * 8)), even_times(5, 8), 5 * 8 * 3
    assert offloaded_seconds([0] * 5, layout, times, 8) == work + 8
    assert offloaded_seconds([0] * 5, layout, times, 8, prefetches=False) == work + (5 + 4) * 8
    assert offloaded_seconds([0] * 5, layout, times, 100) > (5 + 3) * 100


@pytest.mark.parametrize(("stages", "wave", "load_seconds"), list(product([1, 2, 4], [0, 37], [0, 60])))
def test_merging_micro_batches_changes_the_simulated_time_little(stages, wave, load_seconds):
    owners, layout = list(range(stages)) * (48 // stages), Layout(single_rows((4,) * 99, shared=2), wave=wave)
    times = even_times(len(owners), 100)
    fewer, merged_times = coarsened(layout, times, owners)
    assert len(fewer.micro_batches) < 25 and fewer.waves == layout.waves
    exact = offloaded_seconds(owners, layout, times, load_seconds)
    assert offloaded_seconds(owners, fewer, merged_times, load_seconds) == pytest.approx(exact, rel=0.08)
