"""Stages that hold several runs of blocks each, under the interleaved 1F1B schedule."""

import copy

import pytest
import torch
from transformers import LlamaConfig

from shardpipe import Plan, ShardedModel, make_plan
from tests import layouts
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone, sharded_pair
from tests.planned_step import planned_and_measured, small_model
from tests.tiny_models import tiny_model

DEEP = {"num_hidden_layers": 7}


@pytest.mark.parametrize(("model_type", "stages", "rounds"), [("gpt2", 2, 3), ("llama", 3, 2), ("lfm2", 2, 2)])
def test_results_are_the_unsplit_models(devices, model_type, stages, rounds):
    config = None if model_type == "lfm2" else DEEP
    sharded, unsplit = sharded_pair(model_type, devices[:stages], config, virtual_stages=rounds)
    batch = make_batch((9, 3, 12, 7, 6, 9, 4)) | {"prompt_embeds": make_prompt(unsplit)}
    with sharded.profile() as profile, layouts.forced(layouts.chunks_of_three) as used:
        assert_exact(sharded, unsplit, batch)
    forwards = [sum(span.action.kind == "F" for span in line) for line in profile.timeline]
    assert forwards == [3 * rounds * len(used[0].micro_batches)] * stages


def test_observers_a_loss_fn_an_early_stop_and_generation(devices):
    sharded, unsplit = sharded_pair("llama", devices[:2], DEEP, virtual_stages=3, recompute=True, micro_batch_size=1)
    batch, greedy = make_batch(), {"max_new_tokens": 3, "do_sample": False}
    with sharded.capture("layers.*") as whole:
        out = sharded.forward_backward(
            **batch, loss_fn=lambda out, rows: out.token_losses.sum(1), groups=torch.arange(5) % 2
        )
    assert_close(out.row_losses, rows_alone(unsplit, **batch).row_losses)
    for name in ("model.layers.2", "model.layers.4"):
        with sharded.capture(name, stop=True) as stopped:
            sharded(**batch | {"labels": None})
        assert_close(stopped[name], whole[name])
    ids = batch["input_ids"][2:3]
    assert torch.equal(sharded.generate(ids, **greedy).cpu(), unsplit.generate(ids, **greedy))


def test_named_blocks_keep_their_counts_and_a_plan_keeps_them_all(devices, tmp_path):
    named = [(devices[0], range(4)), (devices[1], range(4, 7))]
    assert ShardedModel(tiny_model("llama", **DEEP), stages=named).plan.cuts == [(torch.device(d), r) for d, r in named]
    sharded = ShardedModel(tiny_model("llama", **DEEP), stages=named, virtual_stages=2)
    assert [stage.blocks for stage in sharded.plan.stages] == [(0, 1, 4, 5), (2, 3, 6)]
    sharded.plan.save(tmp_path / "plan.json")
    loaded = ShardedModel(tiny_model("llama", **DEEP).bfloat16(), stages=Plan.load(tmp_path / "plan.json"))
    for other in (loaded, copy.deepcopy(sharded)):
        assert other.plan.placement == sharded.plan.placement


def test_the_planner_interleaves_only_stages_that_nobody_named():
    config = LlamaConfig(hidden_size=4096, num_hidden_layers=32, num_attention_heads=32, dtype="bfloat16")
    budgets, step = {f"cuda:{i}": "72GiB" for i in range(4)}, {"seq_len": 4096, "labels_per_row": 1}
    chosen, named = (make_plan(config, stages=stages, max_memory=budgets, **step) for stages in (None, list(budgets)))
    assert chosen.virtual_stages > named.virtual_stages == 1
    assert min(stage.busy for stage in chosen.stages) > max(stage.busy for stage in named.stages)
    assert make_plan(config, max_memory=budgets, virtual_stages=1, **step) == named


@pytest.mark.virtual
def test_the_planned_peak_holds(devices):
    model = small_model("llama", num_hidden_layers=8)
    plan, peaks = planned_and_measured(model, devices[:2], batch_size=8, seq_len=65, virtual_stages=2)
    for stage, peak in zip(plan.stages, peaks, strict=True):
        assert peak <= stage.peak_bytes <= 1.15 * peak


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": ["cpu"] * 2, "virtual_stages": 3}, "a stage has only 2"),
        ({"stages": [("cpu", range(3)), ("cpu", range(3, 4))], "virtual_stages": 2}, "a stage has only 1"),
        ({"stages": ["cpu"], "virtual_stages": 2}, "no other to interleave with"),
        ({"stages": ["cpu"] * 2, "virtual_stages": 0}, "`virtual_stages` is 0"),
        ({"stages": ["cpu"] * 2, "virtual_stages": 2, "offload": "disk"}, "leave out `virtual_stages`"),
    ],
)
def test_what_cannot_be_interleaved_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_plan(tiny_model("llama"), **options)
