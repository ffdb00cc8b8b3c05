"""Plans for models that are larger than their devices, from a config alone."""

import json

import pytest
import torch
from transformers import GptOssConfig

from benchmarks.planning import LLAMA_70B
from shardpipe import Plan, ShardedModel, make_plan
from shardpipe.partition.planning import planner
from tests.offloaded import deep_model, weight_bytes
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
        (lambda fields: fields.update(offload=None), "must be consecutive"),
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
