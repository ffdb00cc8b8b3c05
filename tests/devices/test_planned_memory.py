from contextlib import ExitStack
from itertools import product

import pytest
import torch

from shardpipe import ShardedModel, make_plan
from shardpipe.partition.planning.plan import Step
from tests import virtual
from tests.oracle import cut
from tests.planned_step import (
    allocated,
    batch_for,
    peaks_during,
    planned_and_generated,
    planned_and_measured,
    small_model,
)

pytestmark = pytest.mark.virtual


def capacities(budgets):
    """On top of what earlier tests have left on the devices."""
    stack = ExitStack()
    for (device, budget), base in zip(budgets.items(), allocated(budgets), strict=True):
        stack.enter_context(virtual.capacity(device, base + budget))
    return stack


def assert_predicted(model, devices, most=1.15, **options):
    plan, peaks = planned_and_measured(model, devices, **options)
    for stage, peak in zip(plan.stages, peaks, strict=True):
        assert peak <= stage.peak_bytes <= most * peak


@pytest.mark.parametrize(
    ("model_type", "trained", "recompute"),
    [
        *product(["gpt2", "llama"], [False, True], [False, True]),
        ("gptj", False, False),
        ("gptj", True, True),
        ("mixtral", True, False),
        ("mixtral", False, True),
    ],
)
def test_the_predicted_peak_is_within_15_percent_and_never_under(devices, model_type, trained, recompute):
    assert_predicted(small_model(model_type, trained), devices[:2], batch_size=8, seq_len=65, recompute=recompute)


def test_it_holds_for_four_stages_half_precision_dropout_and_recurrent_blocks(devices):
    assert_predicted(small_model("gpt2", trained=True), devices, batch_size=6, seq_len=100, micro_batch_size=1)
    assert_predicted(small_model("llama").bfloat16(), devices[:2], batch_size=4, seq_len=100)
    in_fp32_sums = {"batch_size": 20, "seq_len": 16, "micro_batch_size": 1}
    assert_predicted(small_model("llama", trained=True).bfloat16(), devices[:2], **in_fp32_sums)
    assert_predicted(small_model("gpt2", trained=True).train(), devices[:2], batch_size=4, seq_len=100)
    assert_predicted(small_model("qwen3_next"), devices[:2], batch_size=3, seq_len=90)
    assert_predicted(small_model("qwen3_5_text"), devices[:2], batch_size=4, seq_len=65)
    assert_predicted(small_model("llava"), devices[:2], batch_size=4, seq_len=65)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize("tokens", [8, 100])
def test_it_is_not_under_for_one_micro_batch_whose_gradients_replace_its_activations(devices, model_type, tokens):
    """The head's gradient is counted as held and as stored, which overlap only from the second micro-batch on."""
    assert_predicted(small_model(model_type, True), devices[:2], 1.25, batch_size=2, seq_len=tokens, micro_batch_size=2)


def test_it_holds_for_a_large_table_of_positions(devices):
    model = small_model("gptj", max_position_embeddings=8192)
    assert_predicted(model, cut(devices[:3], 1, 3), batch_size=4, seq_len=12, labels_per_row=1)


@pytest.mark.parametrize("trained", [False, True])
def test_it_holds_for_lent_heads(devices, trained):
    model, stages = small_model("gpt2", trained, vocab_size=8001), cut(devices[:2], 2)
    assert_predicted(model, stages, batch_size=40, seq_len=65)
    with (sharded := ShardedModel(model, stages=stages)).profile() as profile:
        sharded.forward_backward(**batch_for(model, Step(40, 65)))
    assert any(span.action.kind == "H" for span in profile.timeline[0])


@pytest.mark.parametrize("recompute", [False, True])
def test_it_holds_for_a_shared_prompt_and_for_chunks(devices, recompute):
    model = small_model("gpt2", trained=True)
    assert_predicted(model, devices[:2], batch_size=16, seq_len=24, prompt_length=40, recompute=recompute)
    model = small_model("gpt2", max_position_embeddings=768, hidden_size=128)
    assert make_plan(model, stages=list(devices[:2]), batch_size=1, seq_len=768).micro_batches > 1
    assert_predicted(model, devices[:2], batch_size=1, seq_len=768, recompute=recompute)


@pytest.mark.parametrize(
    ("shape", "recompute"), [((16, 130, 100, 8), False), ((16, 130, 100, 8), True), ((32, 50, 40, 2), False)]
)
def test_it_holds_for_trees(devices, shape, recompute):
    step = dict(zip(("batch_size", "seq_len", "prefix_len", "group_size"), shape, strict=True))
    model = small_model("llama", trained=True)
    assert_predicted(model, devices[:2], **step, labels_per_row=shape[1] - shape[2], recompute=recompute)


def test_a_model_planned_into_tight_budgets_runs_where_the_even_split_does_not(devices):
    first, second = devices[:2]
    step, budgets = {"batch_size": 6, "seq_len": 128}, {first: 6_000_000, second: 6_000_000}
    model = small_model("gpt2", num_hidden_layers=6)
    plan = make_plan(model, max_memory=budgets, **step)
    batch = batch_for(model, plan.step)
    with capacities(budgets):
        loss = ShardedModel(model, stages=plan).forward_backward(**batch).loss.item()
    assert loss == pytest.approx(small_model("gpt2", num_hidden_layers=6)(**batch).loss.item(), rel=1e-5)

    del model
    stages = [(first, range(3)), (second, range(3, 6))]
    even = ShardedModel(small_model("gpt2", num_hidden_layers=6), stages=stages, micro_batch_size=1)
    weights = {str(stage.device): stage.weight_bytes for stage in even.plan.stages}
    room = {device: budgets[device] - weights[device] for device in budgets}
    with capacities(room), pytest.raises(torch.OutOfMemoryError):
        even.forward_backward(**batch)


@pytest.mark.parametrize("trained", [False, True])
def test_a_larger_call_than_planned_stays_inside_the_budget(devices, trained):
    devices, model = devices[:2], small_model("llama", trained)
    options = {"batch_size": 2, "seq_len": 24, "prompt_length": 4, "trainable": trained, "optimizer": "sgd"}
    roomy = make_plan(model, stages=list(devices), **options)
    budgets = {str(stage.device): stage.peak_bytes + 50_000 for stage in roomy.stages}
    batch, before = batch_for(model, Step(30, 24, prompt_length=4)), allocated(devices)
    sharded = ShardedModel(model, stages=make_plan(model, max_memory=budgets, **options))

    def calls(**options):
        return sharded.forward_backward(**batch, **options), sharded.score(**batch, **options)

    for options, fits in (({}, True), ({"micro_batch_size": 6}, False)):
        peaks = peaks_during(lambda options=options: calls(**options), devices)
        assert fits == all(peak - base <= budgets[d] for d, peak, base in zip(devices, peaks, before, strict=True))


def test_the_default_budget_is_the_devices_memory_less_a_margin(devices):
    with virtual.capacity(devices[0], 10**9), virtual.capacity(devices[1], 2 * 10**9), virtual.record() as log:
        plan = ShardedModel(small_model("gpt2"), stages=list(devices[:2])).plan
    assert [stage.budget_bytes for stage in plan.stages] == [9 * 10**8, 18 * 10**8]
    assert log.devices <= {*devices[:2], "cpu"}


def test_too_little_free_memory_raises_before_anything_moves_and_placed_weights_count_as_free(devices):
    model, stages = small_model("gpt2"), list(devices[:2])
    with capacities({devices[0]: 50_000_000}):
        others = torch.empty(49_900_000, dtype=torch.uint8, device=devices[0])
        with pytest.raises(ValueError, match=f"{devices[0]} has 97.7 KiB free, but its stages need"):
            ShardedModel(model, stages=stages)
        assert {weight.device.type for weight in model.parameters()} == {"cpu"}

        del others
        plan = ShardedModel(model, stages=stages).plan
        allocated(stages)
        _others = torch.empty(
            torch.accelerator.get_memory_info(devices[0])[0] - 200_000, dtype=torch.uint8, device=devices[0]
        )
        assert ShardedModel(model, stages=stages).plan == plan


def test_rows_too_long_for_the_budget_are_recomputed(devices):
    model, budgets = small_model("gpt2"), dict.fromkeys(devices[:2], 4_500_000)
    step = {"max_memory": budgets, "batch_size": 3, "prompt_length": 4}
    with pytest.raises(ValueError, match="It fits with recompute=True"):
        make_plan(model, seq_len=200, **step)
    plan, batch = make_plan(model, seq_len=16, **step), batch_for(model, Step(3, 200, prompt_length=4))
    with capacities(budgets):
        ShardedModel(model, stages=plan).forward_backward(**batch)
    assert batch["prompt_embeds"].grad.abs().sum() > 0


UNSHARED = {"batch_size": 8, "seq_len": 100, "new_tokens": 12}
SHARED = {"batch_size": 16, "seq_len": 120, "prefix_len": 100, "group_size": 8, "new_tokens": 12}
REPEATED = {"batch_size": 32, "seq_len": 120, "prefix_len": 120, "group_size": 16, "new_tokens": 20}


def assert_generation_predicted(model, **options):
    plan, caches, peaks = planned_and_generated(model, **options)
    assert [stage.cache_bytes for stage in plan.stages] == caches
    for stage, peak in zip(plan.stages, peaks, strict=True):
        assert peak <= stage.peak_bytes <= 1.5 * peak
    return plan


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "qwen3_5_text"])
@pytest.mark.parametrize("step", [UNSHARED, SHARED, REPEATED], ids=["unshared", "shared", "repeated"])
def test_the_cache_of_generate_is_exact_and_its_peak_never_under(devices, model_type, step):
    assert_generation_predicted(small_model(model_type), stages=list(devices[:2]), **step)


def test_generate_is_planned_beside_an_optimizer_after_a_prompt_and_for_one_token(devices):
    options = {"stages": list(devices[:2]), "batch_size": 32, "seq_len": 24, "labels_per_row": 1}
    assert_generation_predicted(small_model("llama", trained=True), **options, new_tokens=40)
    assert_generation_predicted(small_model("llama"), **options, prompt_length=30, new_tokens=40)
    assert_generation_predicted(small_model("llama"), **options, new_tokens=1)


def test_generate_is_planned_on_interleaved_stages(devices):
    options = {"stages": list(devices[:2]), "virtual_stages": 2}
    assert assert_generation_predicted(small_model("llama"), **options, **SHARED).virtual_stages == 2


def test_offloading_leaves_room_for_the_cache(devices):
    model = small_model("llama", num_hidden_layers=12, intermediate_size=512)
    step = {"stages": list(devices[:2]), "batch_size": 8, "seq_len": 60, "new_tokens": 6, "micro_batch_size": 1}
    budgets = {stage.device: stage.peak_bytes - 800_000 for stage in make_plan(model, **step).stages}
    plan = assert_generation_predicted(model, max_memory=budgets, offload="cpu", **step)
    assert all(stage.visiting and stage.peak_bytes <= stage.budget_bytes for stage in plan.stages)
