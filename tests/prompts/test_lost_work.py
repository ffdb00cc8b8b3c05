"""What a folder holds survives a wrong --out, a full disk and a second run, and damage is never resumed."""

import errno
import json
import os
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.torch
import torch

from shardpipe import SoftPrompt, search_prompt, tune_prompt
from shardpipe.prompts.checkpoint import Checkpoint
from tests.prompts.tiny_lm import PAIRS

SMALL = {"prompt_length": 8, "steps": 2, "batch_size": 3}
BOTH = pytest.mark.parametrize("run", [tune_prompt, search_prompt])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def finished(model, tokenizer, tmp_path_factory):
    tune_prompt(model, tokenizer, PAIRS, out=(folder := tmp_path_factory.mktemp("run")), **SMALL)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@BOTH
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_config.json", '{"peft_type": "LORA"}', "holds a LORA adapter"),
        ("config.json", '{"model_type": "gpt2"}', "holds a model"),
        ("prompt.txt", "text,target\na,b\n", "is an input of this run"),
    ],
)
def test_an_input_or_another_model_is_never_written_over(model, tokenizer, tmp_path, run, name, content, message):
    (tmp_path / name).write_text(content)
    examples = tmp_path / name if name == "prompt.txt" else PAIRS
    with pytest.raises(FileExistsError, match=message):
        run(model, tokenizer, examples, out=tmp_path, overwrite=True, **SMALL)
    assert contents(tmp_path) == {name: content.encode()}


def test_a_prompt_is_not_saved_over_a_lora(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(FileExistsError, match="holds a LORA adapter"):
        SoftPrompt(torch.ones(2, 2)).save_pretrained(tmp_path)


@pytest.mark.parametrize(("run", "writes"), [(tune_prompt, 0), (tune_prompt, 4), (search_prompt, 2)])
def test_a_full_disk_leaves_the_old_run_whole_and_names_the_file(model, tokenizer, folder, monkeypatch, run, writes):
    old, room = contents(folder), iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=f"No space left on device: '{folder}/"):
        run(model, tokenizer, PAIRS, out=folder, overwrite=True, seed=1, **SMALL)
    assert old.items() <= contents(folder).items()


def test_a_run_that_died_before_it_replaced_another_resumes(model, tokenizer, folder):
    old, options = contents(folder), {"seed": 1, "checkpoint_every": 1, **SMALL}
    with pytest.raises(ZeroDivisionError):
        tune_prompt(model, tokenizer, PAIRS, out=folder, overwrite=True, on_step=lambda _: 1 / 0, **options)
    assert old.items() < contents(folder).items()
    steps = []
    tune_prompt(model, tokenizer, PAIRS, out=folder, resume=True, on_step=steps.append, **options)
    assert [step.number for step in steps] == [2]
    assert contents(folder).keys() == old.keys()
    unbroken = tune_prompt(model, tokenizer, PAIRS, **options).prompt
    assert torch.equal(SoftPrompt.from_pretrained(folder).weight, unbroken.weight)


@BOTH
def test_a_second_run_on_a_folder_is_refused_and_the_first_goes_on(model, tokenizer, tmp_path, run):
    def second(step):
        with pytest.raises(FileExistsError, match="another run is writing"):
            tune_prompt(model, tokenizer, PAIRS, out=tmp_path, overwrite=True, **SMALL)

    result = run(model, tokenizer, PAIRS, out=tmp_path, on_step=second, **SMALL)
    assert json.loads((tmp_path / "metrics.json").read_text())["losses"] == result.losses


def as_version_1(path):
    saved = Checkpoint.load(path)
    tensors = {name: getattr(saved, name) for name in ("prompt", "exp_avg", "exp_avg_sq")}
    tensors["losses"] = torch.tensor(saved.losses, dtype=torch.float64)
    header = {"version": 1, "settings": saved.settings, "before": saved.before and asdict(saved.before)}
    safetensors.torch.save_file(tensors, path, {"shardpipe_checkpoint": json.dumps(header)})


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("from_end", "fill"), [(300, 0), (900, 0), (1400, 0), (300, 255)])
def test_a_checkpoint_with_a_blanked_part_does_not_resume(model, tokenizer, folder, version, from_end, fill):
    path = folder / "checkpoint.safetensors"
    if version == 1:
        as_version_1(path)
    whole = path.read_bytes()
    assert len(Checkpoint.load(path).losses) == 2
    path.write_bytes(whole[:-from_end] + bytes([fill]) * 300 + whole[-from_end:][300:])
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        tune_prompt(model, tokenizer, PAIRS, out=folder, resume=True, **SMALL)


def test_a_checkpoint_of_version_1_resumes(model, tokenizer, folder, finished):
    as_version_1(folder / "checkpoint.safetensors")
    resumed = tune_prompt(model, tokenizer, PAIRS, out=folder, resume=True, on_step=pytest.fail, **SMALL)
    assert torch.equal(resumed.prompt.weight, SoftPrompt.from_pretrained(finished).weight)


@BOTH
@pytest.mark.parametrize(
    "option",
    [{"prompt_length": 10**7}, {"steps": 10**30}, {"steps": 2.5}, {"batch_size": "3"}, {"seed": 2**64}, {"seed": None}],
    ids=str,
)
def test_a_number_out_of_range_is_named(model, tokenizer, run, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be a"):
        run(model, tokenizer, PAIRS, **option)


@pytest.mark.parametrize("lr", [1e39, 1e38, 1e-50, "0.1"])
def test_a_learning_rate_that_float32_cannot_apply_is_named(model, tokenizer, lr):
    with pytest.raises(ValueError, match="lr must be a positive number from"):
        tune_prompt(model, tokenizer, PAIRS, lr=lr)


def test_numpy_numbers_and_counts_beyond_the_data_work(model, tokenizer, tmp_path):
    expected = tune_prompt(model, tokenizer, PAIRS, steps=1, lr=0.5, batch_size=7).losses
    numbers = {"steps": np.int64(1), "lr": np.float32(0.5), "seed": np.int64(0), "batch_size": 10**30}
    assert tune_prompt(model, tokenizer, PAIRS, eval=PAIRS, out=tmp_path, **numbers).losses == expected
    small = {"steps": 1, "prompt_length": 1, "top_k": 3}
    all_swaps = search_prompt(model, tokenizer, PAIRS, candidates=3, **small)
    assert search_prompt(model, tokenizer, PAIRS, candidates=10**30, **small) == all_swaps
