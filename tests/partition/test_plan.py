import json
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch

from shardpipe import Plan, make_plan
from shardpipe.partition.planning.plan import StagePlan, Step
from shardpipe.partition.planning.units import parse_bytes
from tests.tiny_models import tiny_config

FIXTURE = Path(__file__).parents[1] / "fixtures" / "plan-v1.json"
GIB = 2**30
SAVED = Plan(
    stages=(
        StagePlan(torch.device("cuda:1"), range(2), 6 * GIB, 12 * GIB, 24 * GIB, 0.9),
        StagePlan(torch.device("cuda:0"), range(2, 3), 2 * GIB, 3 * GIB, 12 * GIB, 0.5),
        StagePlan(torch.device("cuda:0"), range(3, 4), 2 * GIB, 6 * GIB, 12 * GIB, 0.45),
    ),
    model="GPT2LMHeadModel",
    dtype="bfloat16",
    step=Step(batch_size=16, seq_len=64, prompt_length=20, labels_per_row=1),
    micro_batches=5,
    recompute=True,
    micro_batch_size=4,
)


def test_a_plan_of_version_1_always_opens():
    assert Plan.load(FIXTURE) == SAVED


def test_a_plan_of_version_2_always_opens():
    saved = replace(SAVED, step=replace(SAVED.step, prefix_len=40, group_size=4))
    assert Plan.load(FIXTURE.with_name("plan-v2.json")) == saved


def test_a_plan_of_version_3_always_opens():
    plan = Plan.load(FIXTURE.with_name("plan-v3.json"))
    assert (plan.offload, plan.stages[1].blocks) == ("cpu", (1, 3, 5, 7, 9, 11))
    saved = json.loads(FIXTURE.with_name("plan-v3.json").read_text())["stages"]
    assert json.loads(plan.to_json())["stages"] == [stage | {"cache_bytes": 0} for stage in saved]


def test_a_plan_of_version_4_always_opens():
    plan = Plan.load(FIXTURE.with_name("plan-v4.json"))
    assert (plan.virtual_stages, plan.stages[1].blocks) == (2, (3, 4, 5, 9, 10, 11))
    assert "3-5, 9-11" in str(plan) and "2 virtual stages" in str(plan)
    assert json.loads(plan.to_json())["stages"] == json.loads(FIXTURE.with_name("plan-v4.json").read_text())["stages"]


def test_a_plan_prints_as_a_table_with_a_bar_for_each_device():
    assert str(SAVED).splitlines() == [
        "GPT2LMHeadModel, bfloat16: 16 x 64 tokens after a prompt of 20, in 5 micro-batches, with recompute",
        "",
        "stage  device  blocks  weights  peak      busy",
        "0      cuda:1  0-1     6.0 GiB  12.0 GiB  90%",
        "1      cuda:0  2-2     2.0 GiB  3.0 GiB   50%",
        "2      cuda:0  3-3     2.0 GiB  6.0 GiB   45%",
        "",
        "cuda:1  [######++++++............]  12.0 GiB of 24.0 GiB",
        "cuda:0  [########++++++++++......]  9.0 GiB of 12.0 GiB",
        "# weights   + the rest of the step   . unused",
    ]


def test_a_made_plan_survives_saving(tmp_path):
    plan = make_plan(tiny_config("gpt2"), stages=["cuda:0", "cpu"], max_memory="1GiB", seq_len=32)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    assert json.loads(plan.to_json())["stages"][0]["peak_bytes"] == plan.stages[0].peak_bytes
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_another_editor_or_shell_opens(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(FIXTURE.read_text(), encoding=encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == SAVED


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 5', "version 5"),
        ('"shardpipe plan"', '"other"', "format"),
        ('"stages"', '"stagez"', "lacks 'stages'"),
        ('"start": 2', '"start": 1', "remove block 1"),
        ('"stop": 4', '"stop": 3', "a block in each"),
        ('"cuda:1"', '"gpu1"', "not a device"),
        ('"recompute"', '"recompute_"', "recompute_"),
        ('"recompute": true', '"recompute": "no"', "`recompute`"),
        ('"micro_batch_size": 4', '"micro_batch_size": 0', "`micro_batch_size`"),
        ('"bfloat16"', '"int8"', "`dtype`"),
        ('"adamw"', '"lion"', "`optimizer`"),
        ("]\n}", "", "line"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(tmp_path, old, new, cause):
    (tmp_path / "plan.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"plan.json cannot be read as a plan: .*{cause}"):
        Plan.load(tmp_path / "plan.json")


def places(value, path=()):
    """The path to each value in a plan's JSON."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


@pytest.mark.parametrize("bad", [None, -1, float("nan"), [[]], {"a": 1}], ids=str)
def test_every_field_of_a_loaded_plan_is_checked_and_named(tmp_path, bad):
    may_be_null = {"labels_per_row", "optimizer", "micro_batch_size"}
    for *parents, key in places(json.loads(FIXTURE.read_text())):
        if bad is None and key in may_be_null:
            continue
        fields = json.loads(FIXTURE.read_text())
        reduce(getitem, parents, fields)[key] = bad
        (tmp_path / "plan.json").write_text(json.dumps(fields))
        name = key if isinstance(key, str) and not isinstance(bad, dict) else ""
        with pytest.raises(ValueError, match=f"cannot be read as a plan: .*{name}"):
            Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("size", "count"), [("24GiB", 24 * GIB), ("1.5 gb", 1_500_000_000), (" 512MiB", 2**29), (1000, 1000), (2e9, 2e9)]
)
def test_sizes_are_read_with_their_units(size, count):
    assert parse_bytes(size) == count


@pytest.mark.parametrize("size", ["24G", "lots", "", 0, -5, 0.9, None, True, float("nan")])
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(ValueError, match="not a size of memory"):
        parse_bytes(size)
