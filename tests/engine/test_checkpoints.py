"""Checkpoints in each form that users have, through `from_pretrained` and `save_pretrained`."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from shardpipe import ShardedModel
from tests.partition.checkpoints import IDS, assert_same_model, trainable_names, with_adapter
from tests.tiny_models import tiny_model

STAGES = [("cpu", range(1)), ("cpu", range(1, 4))]


def write_bins(model, folder, count):
    model.config.save_pretrained(folder)
    state = model.state_dict()
    names = ["pytorch_model.bin"] if count == 1 else [f"pytorch_model-{i}.bin" for i in range(count)]
    weight_map = {key: names[i * count // len(state)] for i, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if weight_map[key] == name}, folder / name)
    if count > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


WRITERS = {
    "one file": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="200KB"),
    "bin": lambda model, folder: write_bins(model, folder, 1),
    "bin shards": lambda model, folder: write_bins(model, folder, 3),
    "no prefix": lambda model, folder: model.base_model.save_pretrained(folder),
}


def last_weights_file(folder):
    return max(file for file in folder.iterdir() if file.suffix != ".json")


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_logits(tmp_path, form):
    model = tiny_model("gpt2")
    WRITERS[form](model, tmp_path)
    sharded = ShardedModel.from_pretrained(tmp_path, stages=STAGES)
    assert_same_model(sharded, model)
    assert not sharded.training
    assert not trainable_names(sharded)


@pytest.mark.parametrize("form", ["shards", "bin shards"])
def test_a_missing_shard_is_named(tmp_path, form):
    WRITERS[form](tiny_model("gpt2"), tmp_path)
    file = last_weights_file(tmp_path)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=f"{file.name} is missing"):
        ShardedModel.from_pretrained(tmp_path, stages=STAGES)


@pytest.mark.parametrize("form", ["one file", "shards", "bin", "bin shards"])
def test_a_cut_off_file_is_named(tmp_path, form):
    WRITERS[form](tiny_model("gpt2"), tmp_path)
    file = last_weights_file(tmp_path)
    for length in (-1, 100, 0):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(OSError, match=f"{file.name} is cut off"):
            ShardedModel.from_pretrained(tmp_path, stages=STAGES)


def test_a_checkpoint_without_the_head_loads_only_if_it_is_tied(tmp_path):
    tied = tiny_model("llama", tie_word_embeddings=True)
    tied.model.save_pretrained(tmp_path)
    sharded = ShardedModel.from_pretrained(tmp_path, stages=STAGES)
    assert_same_model(sharded, tied)
    assert sharded.lm_head.weight is sharded.get_input_embeddings().weight
    tiny_model("llama").model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks weights .*: lm_head\.weight\."):
        ShardedModel.from_pretrained(tmp_path, stages=STAGES)


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_an_adapter_loads_trains_and_saves(tmp_path, kind):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    model = with_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), kind)
    model.save_pretrained(tmp_path / "before")
    sharded = ShardedModel.from_pretrained(tmp_path / "before", stages=STAGES, trainable=True)
    model(IDS, labels=IDS).loss.backward()
    sharded.forward_backward(IDS, labels=IDS)
    for each in (model, sharded):
        torch.optim.SGD(each.parameters(), lr=1.0).step()
    sharded.save_pretrained(tmp_path / "after")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, tmp_path / "after").state_dict(), model.state_dict()
    )


def test_a_real_model_loads_by_name():
    """Its keys have no prefix, its file holds masks that are no longer used, and its config gives no dtype."""
    sharded = ShardedModel.from_pretrained("openai-community/gpt2")
    assert_same_model(sharded, AutoModelForCausalLM.from_pretrained("openai-community/gpt2"))
