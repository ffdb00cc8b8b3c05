"""The files under tests/fixtures were saved by released versions. They must always open: never write them again."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from shardpipe import SoftPrompt, read_examples, tune_prompt
from shardpipe.prompts import checkpoint, out_folder
from shardpipe.prompts.atomic import write_atomically
from shardpipe.prompts.checkpoint import Checkpoint
from shardpipe.prompts.evaluation import Evaluation
from shardpipe.prompts.loss_picture import loss_svg
from tests.prompts.chats import chat_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINT = FIXTURES / "checkpoint-v1.safetensors"
WEIGHT = torch.arange(8.0).view(2, 4)


def test_a_prompt_saved_by_the_first_release_opens():
    prompt = SoftPrompt.from_pretrained(FIXTURES / "prompt-v1")
    assert torch.equal(prompt.weight, WEIGHT)
    assert prompt.base_model == "openai-community/gpt2"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_version_opens(version):
    saved = Checkpoint.load(FIXTURES / f"checkpoint-v{version}.safetensors")
    assert torch.equal(torch.stack([saved.prompt, saved.exp_avg * 2, saved.exp_avg_sq * 4]), WEIGHT.expand(3, 2, 4))
    assert (saved.losses, saved.before, saved.settings["steps"]) == ([2.5, 0.1], Evaluation(3.0, 0.25), 100)


@pytest.fixture
def half_done(model, tmp_path, monkeypatch):
    """Tunes on a data file of the second release, which stopped its own run on it after 3 steps of 6."""
    monkeypatch.setattr(type(model), "name_or_path", "tiny-gpt2", raising=False)
    monkeypatch.setitem(vars(model), "name_or_path", "tiny-gpt2")

    def tune(name, examples=None, **options):
        data = FIXTURES / "half-done-v2" / name
        shutil.copyfile(data.with_suffix(".safetensors"), tmp_path / out_folder.CHECKPOINT)
        data = examples or data
        return tune_prompt(model, chat_tokenizer(), data, eval=data, prompt_length=3, steps=6, batch_size=2, **options)

    return tune


@pytest.mark.parametrize("name", ["table.csv", "chat.jsonl"])
def test_a_run_that_a_release_left_half_done_ends_as_an_unbroken_one(half_done, tmp_path, name):
    steps = []
    unbroken, resumed = half_done(name), half_done(name, out=tmp_path, resume=True, on_step=steps.append)
    assert [step.number for step in steps] == [4, 5, 6]
    assert resumed.losses == pytest.approx(unbroken.losses, rel=1e-5)
    torch.testing.assert_close(resumed.prompt.weight, unbroken.prompt.weight)
    assert Checkpoint.load(tmp_path / out_folder.CHECKPOINT).weights


def test_no_flipped_bit_changes_a_checkpoint_unnoticed(tmp_path):
    whole, path = (FIXTURES / "checkpoint-v2.safetensors").read_bytes(), tmp_path / "checkpoint.safetensors"
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(ValueError, match="is damaged"):
            Checkpoint.load(path)


def test_a_cut_foreign_or_newer_checkpoint_is_named(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.safetensors"
    for content in (CHECKPOINT.read_bytes()[:-9], (FIXTURES / "prompt-v1/adapter_model.safetensors").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged or not a checkpoint"):
            Checkpoint.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 99)
        Checkpoint.load(CHECKPOINT).save(path)
    with pytest.raises(ValueError, match="format version 99: upgrade"):
        Checkpoint.load(path)


def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    write_atomically(tmp_path / "a", "old")

    def disk_full(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        write_atomically(tmp_path / "a", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_default_folders_count_up(tmp_path):
    (tmp_path / "tune-9").mkdir()
    (tmp_path / "tune-old").mkdir()
    assert out_folder.numbered_folder(tmp_path, "tune").name == "tune-10"
    assert out_folder.numbered_folder(tmp_path, "tune", latest=True).name == "tune-10"
    assert out_folder.numbered_folder(tmp_path, "search", latest=True).name == "search-1"
    (tmp_path / "tune-9" / out_folder.CHECKPOINT).touch()
    assert out_folder.numbered_folder(tmp_path, "tune", latest=True).name == "tune-9"


def test_metrics_carry_a_version(tmp_path):
    out_folder.replace_results(tmp_path, out_folder.metrics_files([2.0], eval_loss=1.0))
    assert json.loads((tmp_path / "metrics.json").read_text()) == {"version": 1, "eval_loss": 1.0, "losses": [2.0]}


@pytest.mark.parametrize("losses", [[0.0], [9.5, 3.0, 1e-9], [1e30, 1.0], [1 / n for n in range(1, 20_001)]])
def test_the_picture_holds_the_curve_within_its_frame(losses):
    svg = ElementTree.fromstring(loss_svg(losses))
    points = [[float(value) for value in point.split(",")] for point in svg.find("{*}polyline").get("points").split()]
    assert len(points) == min(len(losses), 1000)
    assert all(0 < x < int(svg.get("width")) and 0 < y < int(svg.get("height")) for x, y in points)
    assert [y for _, y in points] == sorted(y for _, y in points)  # the loss falls, and y counts downwards


def test_what_is_saved_has_the_version_of_the_newest_fixture():
    newest = FIXTURES / "checkpoint-v3.safetensors"
    saved = Checkpoint.load(newest)
    assert (saved.weights, saved.other_state, saved.to_bytes()) == ("0" * 12, "1" * 12, newest.read_bytes())


READ_OTHERWISE = {
    "system-column.jsonl": {},
    "system-pairs.csv": {},
    "input-column.jsonl": {"text_column": "instruction", "target_column": "output"},
    "turn-marks.jsonl": {},
    "indented.csv": {},
}


@pytest.mark.parametrize("name", READ_OTHERWISE)
@pytest.mark.filterwarnings("ignore:.*(whole number|nothing is learned)")
def test_a_run_on_data_that_a_release_read_otherwise_goes_on_with_all_of_it(half_done, model, tmp_path, name):
    data, path = FIXTURES / "half-done-v2" / name, tmp_path / out_folder.CHECKPOINT
    examples = pickle.loads(pickle.dumps(read_examples(data, **READ_OTHERWISE[name])))  # as other ranks get them
    with pytest.warns(UserWarning, match="goes on after step 3"):
        resumed = half_done(name, examples, out=tmp_path, resume=True)
    # The oracle is a run of this release on that data, which is given the stored state.
    anew = half_done(name, examples, out=tmp_path / "anew")
    stored, fresh = Checkpoint.load(data.with_suffix(".safetensors")), Checkpoint.load(tmp_path / "anew" / path.name)
    state = {field: getattr(stored, field) for field in ("prompt", "exp_avg", "exp_avg_sq", "losses")}
    replace(fresh, **state).save(path)
    sizes = {"prompt_length": 3, "steps": 6, "batch_size": 2}
    expected = tune_prompt(model, chat_tokenizer(), examples, eval=examples, out=tmp_path, resume=True, **sizes)
    assert (resumed.losses[:3], resumed.losses, resumed.before) == (stored.losses, expected.losses, anew.before)
    assert torch.equal(resumed.prompt.weight, expected.prompt.weight)
    assert resumed.prompt.layout == anew.prompt.layout


def test_such_a_run_is_refused_if_its_data_or_a_flag_changed(half_done, tmp_path):
    tune, data = {"name": "system-pairs.csv", "out": tmp_path, "resume": True}, tmp_path / "changed.csv"
    data.write_text("text,target,system\nRice,food,Sort\nHe sang,music,Sort\n")
    edited = [each._replace(target="a") for each in read_examples(FIXTURES / "half-done-v2" / tune["name"])]
    for examples in (data, edited):
        with pytest.raises(ValueError, match=r"cannot resume: .*data was"):
            half_done(examples=examples, **tune)
    with pytest.raises(ValueError, match=r"cannot resume: seed was 0 and is now 1\. "):
        half_done(seed=1, **tune)


def test_a_column_added_to_a_run_of_this_release_is_a_change(model, tmp_path):
    row, options = {"instruction": "Sort", "output": "food"}, {"steps": 1, "out": tmp_path, "resume": True}
    tune_prompt(model, chat_tokenizer(), [row], **options)
    with pytest.raises(ValueError, match="cannot resume: data was"):
        tune_prompt(model, chat_tokenizer(), [row | {"input": "Rice"}], **options)


def test_such_a_run_with_no_step_left_keeps_its_prompt_and_its_layout(model, tmp_path):
    row, options = {"text": "Rice", "target": "food"}, {"steps": 1, "out": tmp_path, "resume": True}
    done, path = tune_prompt(model, chat_tokenizer(), [row], **options).prompt, tmp_path / out_folder.CHECKPOINT
    replace(Checkpoint.load(path), reading=1).save(path)
    for _ in range(2):
        again = tune_prompt(model, chat_tokenizer(), [row | {"system": "Sort"}], **options).prompt
        assert torch.equal(again.weight, done.weight)
        assert again.layout == done.layout


def test_such_a_run_takes_the_chat_flag_that_its_data_now_needs(half_done, tmp_path):
    with pytest.raises(ValueError, match="pass --chat"):
        half_done("some-systems.csv", out=tmp_path, resume=True)
    with pytest.warns(UserWarning, match="goes on after step 3"):
        assert half_done("some-systems.csv", out=tmp_path, resume=True, chat=True).prompt.layout.system_varies
