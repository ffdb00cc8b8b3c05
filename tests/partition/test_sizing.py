import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

from shardpipe import make_plan
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import MicroBatch
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.planning.candidates import fixed_layout
from shardpipe.partition.planning.costs import Costs, Mode, Workload
from shardpipe.partition.planning.forecast import Forecast
from shardpipe.partition.planning.sizing import Sizer

CPUS = [("cpu", range(8)), ("cpu", range(8, 12))]
GPUS = [("cuda:0", range(8)), ("cuda:1", range(8, 12))]


@pytest.fixture(scope="module")
def anatomy():
    with torch.device("meta"):
        return find_anatomy(AutoModelForCausalLM.from_config(GPT2Config()).eval().requires_grad_(False))


def sizer_for(anatomy, stages=CPUS, max_memory="1000GiB"):
    plan = make_plan(anatomy.model, stages=stages, max_memory=max_memory, batch_size=1, seq_len=8)
    return Sizer(anatomy, plan), plan


def chosen(anatomy, demand, stages=CPUS, rows=None):
    return sizer_for(anatomy, stages)[0].layout(demand, micro_batch_size=rows, recompute=False)


def dense(rows, length, **fields):
    return Demand(Tree.after(0, (length,) * rows), (length,) * rows, (0,) * rows, **{"may_chunk": True} | fields)


def ragged(rows, shared=20, seed=0):
    rng = random.Random(seed)
    lengths = [shared + rng.randint(8, 45) for _ in range(rows)]
    return Demand(
        Tree.after(shared, lengths), (1,) * rows, tuple(n - 1 for n in lengths), has_prompt=True, may_chunk=True
    )


def tokens(layout):
    return [each.shape[0] * each.shape[1] for each in layout.micro_batches if not each.is_shared_prefix]


def peaks(anatomy, plan, demand, layout, autocast=False):
    costs = Costs(anatomy, plan.placement.devices)
    mode = Mode.of(costs, demand, layout.recompute, autocast)
    return Forecast(costs, mode, plan.placement, plan.budgets, "adamw").peak_bytes(demand, layout)


def test_a_given_size_is_kept_to_the_letter(anatomy):
    layout = chosen(anatomy, dense(7, 1000), rows=3)
    assert [each.shape for each in layout.micro_batches] == [(3, 1000), (3, 1000), (1, 1000)]
    assert layout.lookahead == 0


@pytest.mark.parametrize("seed", range(5))
def test_ragged_rows_make_similar_micro_batches_with_little_padding(anatomy, seed):
    demand = ragged(32, seed=seed)
    layout = chosen(anatomy, demand)
    assert sorted(row for each in layout.micro_batches if not each.is_shared_prefix for row in each.leaves) == list(
        range(32)
    )
    assert 5 <= len(tokens(layout)) <= 10
    assert max(tokens(layout)) <= 1.3 * sum(tokens(layout)) / len(tokens(layout))
    assert sum(tokens(layout)) <= 1.15 * (demand.tree.tokens - 20)


def test_ten_times_the_rows_make_no_larger_micro_batches(anatomy):
    assert max(tokens(chosen(anatomy, dense(160, 64)))) == max(tokens(chosen(anatomy, dense(16, 64)))) == 256


def test_the_choice_does_not_depend_on_earlier_calls(anatomy):
    sizer, _ = sizer_for(anatomy)
    layouts = [sizer.layout(ragged(9, seed=seed), micro_batch_size=None, recompute=False) for seed in range(70)]
    assert layouts[-1] == chosen(anatomy, ragged(9, seed=69))
    assert layouts[0] == sizer.layout(ragged(9, seed=0), micro_batch_size=None, recompute=False)


def test_one_long_row_is_cut_into_chunks_of_equal_work_with_some_late_heads(anatomy):
    chunks = chosen(anatomy, dense(1, 1024)).micro_batches
    assert 6 <= len(chunks) <= 12
    assert (chunks[0].start, chunks[-1].stop) == (0, 1024)
    assert all(before.stop == after.start for before, after in pairwise(chunks))
    assert chunks[0].shape[1] > chunks[-1].shape[1]
    assert 0 < sum(chunk.late_head for chunk in chunks) < len(chunks)


@pytest.mark.parametrize(
    ("demand", "stages"),
    [
        (dense(1, 1024, may_chunk=False), CPUS),
        (dense(16, 1024), CPUS),
        (dense(1, 16), CPUS),
        (dense(1, 1024), ["cpu"]),
        (dense(1, 1024), ["cuda:0", "cuda:0"]),
    ],
)
def test_rows_stay_whole_where_chunks_are_forbidden_or_gain_nothing(anatomy, demand, stages):
    assert not any(each.is_read for each in chosen(anatomy, demand, stages).micro_batches)


def test_a_long_shared_prompt_is_chunked_and_a_short_one_is_not(anatomy):
    counts = [
        sum(each.is_shared_prefix for each in chosen(anatomy, ragged(32, shared)).micro_batches) for shared in (20, 500)
    ]
    assert counts[0] == 1
    assert counts[1] > 2


def test_a_gpu_gets_larger_micro_batches_than_a_cpu(anatomy):
    assert min(tokens(chosen(anatomy, dense(64, 64), GPUS))) > 2 * max(tokens(chosen(anatomy, dense(64, 64))))
    assert len(tokens(chosen(anatomy, dense(32, 64), ["cuda:0", "cuda:0"]))) == 1


def test_lookahead_is_taken_only_where_it_pays(anatomy):
    assert chosen(anatomy, dense(160, 64), [("cpu", range(9)), ("cpu", range(9, 12))]).lookahead == 1
    assert chosen(anatomy, dense(160, 64), [("cpu", range(2)), ("cpu", range(2, 12))]).lookahead == 0


def test_a_heavy_head_is_lent_until_both_ends_are_busy_and_a_light_one_is_not(anatomy):
    sizer, plan = sizer_for(anatomy, [("cpu", range(7)), ("cpu", range(7, 12))])
    demand, costs = dense(64, 64, may_lend=True), Costs(anatomy, plan.placement.devices)
    forecast = Forecast(costs, Mode.of(costs, demand, False), plan.placement, plan.budgets, None)
    lending, keeping = (sizer.layout(each, micro_batch_size=None, recompute=False) for each in (demand, dense(64, 64)))
    assert min(forecast.outcome(demand, lending).busy) > 0.9 > 0.7 > min(forecast.outcome(demand, keeping).busy)
    light = sizer.layout(replace(ragged(32), may_lend=True), micro_batch_size=None, recompute=False)
    assert not any(each.lent_head for each in light.micro_batches)


@pytest.mark.parametrize("stages", [CPUS, GPUS, ["cuda:0"]])
@pytest.mark.parametrize("limit", [130, 1024])
def test_packs_hold_each_row_once_and_stay_inside_their_limit(anatomy, stages, limit):
    demand = replace(ragged(32), pack_limit=limit)
    micro_batches = chosen(anatomy, demand, stages).micro_batches
    assert sorted(row for each in micro_batches if not each.is_shared_prefix for row in each.leaves) == list(range(32))
    assert all(each.keys <= limit for each in micro_batches if each.is_pack)
    if limit == 1024:
        assert sum(each.shape[0] * each.shape[1] for each in micro_batches) == demand.tree.tokens


@pytest.mark.parametrize(
    ("demand", "mebibytes"),
    [(dense(64, 128), 700), (dense(500, 30), 700), (ragged(200), 700), (dense(64, 512, backward=False), 550)],
)
def test_a_larger_call_than_planned_stays_inside_the_budget(anatomy, demand, mebibytes):
    sizer, plan = sizer_for(anatomy, GPUS, f"{mebibytes}MiB")
    layout = sizer.layout(demand, micro_batch_size=None, recompute=False)
    assert max(peaks(anatomy, plan, demand, layout)) <= mebibytes * 2**20
    assert max(peaks(anatomy, plan, demand, chosen(anatomy, demand, GPUS))) > mebibytes * 2**20
    assert not layout.recompute


def test_a_row_too_long_for_the_budget_is_recomputed_and_then_warned_of(anatomy):
    sizer, plan = sizer_for(anatomy, GPUS, "700MiB")
    layout = sizer.layout(dense(2, 512), micro_batch_size=None, recompute=False)
    assert layout.recompute
    assert max(peaks(anatomy, plan, dense(2, 512), layout)) <= 700 * 2**20
    with pytest.warns(UserWarning, match="a row of 9000 tokens is expected to pass the budget of cuda:0 by"):
        sizer.layout(dense(2, 9000), micro_batch_size=None, recompute=False)
    one_group = replace(dense(64, 512), tree=Tree((512,) * 64, (0,) * 64, (0,) * 64), loss_fn_columns=1)
    with pytest.warns(UserWarning, match="with its group, .* smaller groups"):
        sizer.layout(one_group, micro_batch_size=None, recompute=False)


def test_autocast_counts_a_copy_of_the_weights_for_each_micro_batch_in_flight(anatomy):
    plan, demand = sizer_for(anatomy)[1], dense(8, 16)
    layout = chosen(anatomy, demand, rows=1)
    added = peaks(anatomy, plan, demand, layout, autocast=True) - peaks(anatomy, plan, demand, layout)
    block_bytes = sum(weight.nbytes for weight in anatomy.module(anatomy.blocks[0]).parameters())
    assert added[0] >= 2 * 8 * block_bytes / 2


def test_the_forecast_counts_each_read_of_an_earlier_micro_batch(anatomy):
    demand, plan = ragged(4), sizer_for(anatomy)[1]
    costs, last = Costs(anatomy, plan.placement.devices), chosen(anatomy, demand).micro_batches[-1]
    forecast = Forecast(costs, Mode.of(costs, demand, False), plan.placement, plan.budgets, "adamw")
    shallow, deep = (forecast.work_seconds(demand, [last._replace(reads=tuple(range(n)))]) for n in (1, 20))
    assert deep > shallow


def test_a_shared_prefix_runs_the_head_once_for_each_token_that_follows_it(anatomy):
    """Six rows have 4 tokens in common, and then go on with two different ones."""
    demand = Demand(Tree((9,) * 6, (0, 5, 5, 4, 6, 5)), (9,) * 6, (0,) * 6)
    chunks = [MicroBatch(range(6), start, start + 2, (1, 2), is_read=True) for start in (0, 2)]
    workload = Workload.of(Costs(anatomy, [torch.device("cpu")]), demand, chunks)
    assert workload.most_head_tokens.tolist() == [2, 1 + 2]


def test_the_forecast_follows_any_schedule_over_virtual_stages(anatomy, monkeypatch):
    """Interleaved 1F1B is busier than plain 1F1B, and holds more, but not more with more micro-batches."""
    devices = (torch.device("cpu"),) * 2
    costs = Costs(anatomy, devices)

    def figures(blocks, rows):
        demand = replace(dense(rows, 64), label_counts=(), label_starts=())
        forecast = Forecast(costs, Mode.of(costs, demand, False), Placement(devices, blocks), {}, None)
        layout = fixed_layout(demand, 1)
        return forecast.outcome(demand, layout).busy[0], forecast.peak_bytes(demand, layout)[0]

    plain_busy, plain_peak = figures((range(6), range(6, 12)), 4)
    (busy, peak), (_, longer_peak) = (figures(((0, 1, 2, 6, 7, 8), (3, 4, 5, 9, 10, 11)), rows) for rows in (4, 16))
    assert (plain_busy, busy) == pytest.approx((4 / 5, 8 / 9), abs=0.02)
    assert plain_peak < peak == pytest.approx(longer_peak, rel=0.001)
