"""Plans and layouts for models that are larger than their devices."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import GptOssConfig

from benchmarks.planning import LLAMA_70B
from shardpipe import Plan, ShardedModel, SlowPathWarning, make_plan
from shardpipe.engine.runtime import prefetcher
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.schedule import Kind
from shardpipe.partition.layout.tree import grow
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.planning import planner
from shardpipe.partition.planning.forecast import Forecast
from shardpipe.partition.planning.sizing import Sizer
from tests.offloaded import deep_model, from_disk, weight_bytes
from tests.oracle import assert_close, make_batch, make_prompt, rows_alone
from tests.quantizing import config_of

ONE, TWO = {"cuda:0": "24GiB"}, {"cuda:0": "24GiB", "cuda:1": "24GiB"}


def test_llama_70b_in_nf4_fits_two_cards():
    plan = make_plan(LLAMA_70B, max_memory=TWO, quantization_config=config_of("nested"), recompute=True)
    assert 38.5e9 < sum(stage.weight_bytes for stage in plan.stages) < 41e9


def test_gpt_oss_120b_in_mxfp4_fits_two_cards():
    config = GptOssConfig(dtype="bfloat16", quantization_config={"quant_method": "mxfp4"})
    plan = make_plan(config, max_memory={0: "80GB", 1: "80GB"})
    assert sum(stage.weight_bytes for stage in plan.stages) == pytest.approx(65.3e9, rel=0.01)  # Its files' size.


def test_llama_70b_in_bf16_is_offloaded_from_one_card(tmp_path):
    plan = make_plan(LLAMA_70B, max_memory=ONE, offload="cpu", prompt_length=20)
    (stage,) = plan.stages
    assert stage.peak_bytes <= 24 * 2**30 and 0 < 80 - len(stage.visiting) < 12
    assert stage.weight_bytes + stage.visiting_bytes == pytest.approx(141.1e9, rel=0.001)
    assert stage.visiting_bytes < plan.host_bytes < 1.1 * stage.visiting_bytes
    assert f"{stage.hiding_tokens:,}" in str(plan) and "Host memory needed" in str(plan)
    # A token's forward is two operations for each weight of every block.
    assert stage.hiding_tokens == pytest.approx(stage.visiting_bytes / 16e9 / (2 * 68.5e9 / 300e12), rel=0.3)


def test_blocks_are_dealt_out_in_rounds_so_that_stages_overlap(tmp_path):
    options = {"max_memory": TWO, "offload": "disk", "batch_size": 16, "seq_len": 16_384 // 2, "labels_per_row": 1}
    dealt = make_plan(LLAMA_70B, **options)
    cut = make_plan(LLAMA_70B, stages=[("cuda:0", range(40)), ("cuda:1", range(40, 80))], **options)
    assert dealt.stages[1].blocks == tuple(range(1, 80, 2)) and cut.stages[1].blocks == range(40, 80)
    assert dealt.stages[0].busy > 1.5 * cut.stages[0].busy
    dealt.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == dealt


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields["stages"][0]["blocks"].append(1), "remove block 1"),
        (lambda fields: fields["stages"][0]["visiting"].append(1), "the stage's own blocks"),
        (lambda fields: fields.update(offload=None), "`offload` is None"),
        (lambda fields: fields.update(offload="tape"), "`offload` is 'tape'"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, change, message):
    with open("tests/fixtures/plan-v3.json") as file:
        fields = json.load(file)
    change(fields)
    (tmp_path / "plan.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=message):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": ONE}, "can also be quantized .* or offloaded"),
        ({"max_memory": {0: "5GiB"}, "offload": "cpu"}, r"room for one block \(1.6 GiB\)"),
        ({"max_memory": ONE | {"cpu": "64GiB"}, "offload": "cpu"}, 'of host memory.* 64.0 GiB: use `offload="disk"`'),
        ({"max_memory": ONE, "offload": "cpu", "trainable": True}, "require a gradient are never offloaded"),
    ],
)
def test_what_does_not_fit_is_refused_with_a_remedy(options, message, monkeypatch):
    monkeypatch.setattr(planner, "_remedies", lambda _: ())  # They are tested elsewhere, and take a plan each.
    with pytest.raises(ValueError, match=message):
        make_plan(LLAMA_70B, **options)


def test_too_little_host_memory_is_refused_before_a_weight_is_read(tmp_path, monkeypatch):
    model = deep_model()
    model.config.dtype = torch.float32
    model.config.save_pretrained(tmp_path)
    monkeypatch.setattr(planner, "check_present", lambda _: None)
    monkeypatch.setattr(planner, "default_budget", lambda _: weight_bytes(model) // 2)
    with pytest.raises(ValueError, match="of host memory"):
        ShardedModel.from_pretrained(tmp_path, max_memory={"mps:0": weight_bytes(model) // 3}, offload="cpu")


def after_a_prompt(rows, first_tokens):
    """Rows of 12 labelled tokens after a prompt of 3, which start with so many different tokens."""
    keys = np.column_stack([np.ones((rows, 3), int), 1 + np.arange(rows) % first_tokens, 1 + np.arange(rows)])
    return Demand(grow(keys, np.full(rows, 14)).tree, (12,) * rows, (2,) * rows, has_prompt=True, may_chunk=True)


@pytest.mark.parametrize("first_tokens", [20, 1000])
def test_ten_times_the_rows_take_about_ten_times_the_waves(first_tokens):
    model = deep_model(vocab_size=1000)
    budget = int(0.7 * weight_bytes(model))
    plan = make_plan(model, stages=["cpu"] * 2, max_memory=budget, offload="disk", batch_size=8, seq_len=32)
    sizer = Sizer(find_anatomy(model), plan)
    few, many = (
        sizer.layout(after_a_prompt(rows, first_tokens), micro_batch_size=None, recompute=False) for rows in (64, 640)
    )
    assert few.waves > 1 and 5 * few.waves <= many.waves <= 12 * few.waves


def watching_layouts():
    """The mock is called with the forecast, the demand and the layout of each call whose shape is new."""
    return mock.patch.object(Forecast, "marked", autospec=True, side_effect=Forecast.marked)


def test_a_prefix_that_ends_early_for_its_many_labels_is_exact(tmp_path):
    unsplit = deep_model(num_hidden_layers=4, vocab_size=4000)
    step = {"batch_size": 2, "seq_len": 4, "prompt_length": 3}
    sharded = from_disk(tmp_path, unsplit, ["cpu"], 0.9, step=step)
    batch = make_batch((4, 2, 3) * 40, vocab=4000) | {"prompt_embeds": (prompt := make_prompt(unsplit))}
    with watching_layouts() as chosen, pytest.warns(SlowPathWarning):
        loss = sharded.forward_backward(**batch).loss
    assert chosen.call_args.args[2].micro_batches[0].shape == (1, 2)
    expected = rows_alone(unsplit, **batch).loss
    assert_close(loss, expected)
    assert_close(prompt.grad, torch.autograd.grad(expected, prompt)[0])


@pytest.mark.filterwarnings("ignore::shardpipe.SlowPathWarning")
@pytest.mark.parametrize(
    ("stages", "share", "call"),
    [(1, 0.6, "score"), (1, 0.3, "forward_backward"), (2, 0.8, "forward_backward")],
)
def test_the_forecast_has_the_loads_that_the_prefetchers_make(tmp_path, stages, share, call):
    unsplit = deep_model(num_hidden_layers=8)
    sharded = from_disk(tmp_path, unsplit, ["cpu"] * stages, share, step={"batch_size": 1, "seq_len": 8})
    batch = make_batch((8,) * 24) | {"prompt_embeds": make_prompt(unsplit)}
    getattr(sharded, call)(**batch)  # The first call's probes load blocks too.
    with (
        watching_layouts() as chosen,
        mock.patch.object(prefetcher, "upload", side_effect=prefetcher.upload) as upload,
    ):
        getattr(sharded, call)(**batch, micro_batch_size=1)
    forecast, _, layout = chosen.call_args.args
    loads = sum(action.kind == Kind.LOAD for actions in forecast.schedule(layout).stages for action in actions)
    assert len(upload.call_args_list) == loads > 0
