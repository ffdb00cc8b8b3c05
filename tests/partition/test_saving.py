import os

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.weights import saving
from shardpipe.partition.weights.saving import finish_parts, save_model, save_part, staging_folder
from tests.partition.checkpoints import assert_same_model, load, trainable_names, with_adapter
from tests.tiny_models import CORE_TYPES, tiny_model

reopen = AutoModelForCausalLM.from_pretrained


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def save_from_ranks(source, folder, stages=range(4)):
    ranks = [load(source, ["cpu"] * 4, only_stage=stage) for stage in range(4)]
    anatomy, staging = find_anatomy(ranks[0]), staging_folder(ranks[0], folder)
    parts = [[block] for block in anatomy.blocks]
    parts[0] += anatomy.prelude
    parts[-1] += anatomy.epilogue
    finish_parts(ranks[0], [save_part(ranks[i], parts[i], staging, f"stage{i}") for i in stages], staging, folder)


@pytest.mark.parametrize("model_type", CORE_TYPES)
def test_the_checkpoint_is_the_one_that_transformers_writes_and_loads_as_the_same_model(tmp_path, model_type):
    model = tiny_model(model_type)
    save_model(model, tmp_path / "ours", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "theirs", max_shard_size="200KB")
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"), rtol=0, atol=0)
    assert contents(tmp_path / "ours")["config.json"] == contents(tmp_path / "theirs")["config.json"]
    assert all(sum(t.nbytes for t in load_file(file).values()) <= 100_000 for file in tmp_path.glob("ours/model-*"))

    loaded = load(tmp_path / "theirs")
    assert_same_model(loaded, model)
    assert type(loaded) is type(model)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert not trainable_names(loaded)
    assert not any(module.training or hasattr(module, "_hf_hook") for module in loaded.modules())
    assert not hasattr(loaded, "hf_device_map")


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mixtral"])
def test_ranks_write_one_ordinary_checkpoint(tmp_path, model_type):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    expected = tensors_in(tmp_path)
    save_from_ranks(tmp_path, tmp_path)
    shards = {f"model-0000{i}-of-00004.safetensors" for i in range(1, 5)}
    assert set(contents(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors.index.json", *shards}
    torch.testing.assert_close(tensors_in(tmp_path), expected, rtol=0, atol=0)
    assert_same_model(reopen(tmp_path), model)


def test_a_stage_that_saved_nothing_is_noticed(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"model\.layers\.2\..* has no data in this process"):
        save_from_ranks(tmp_path, tmp_path, stages=[0, 1, 3])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_adapters(tmp_path, kind):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    model = with_adapter(load(tmp_path / "base"), kind)
    (tmp_path / "one").mkdir()
    (tmp_path / "one" / "README.md").write_text("My notes.\n")
    save_model(model, tmp_path / "one", state_dict=model.state_dict(), selected_adapters=["default"])
    assert "My notes." in (tmp_path / "one" / "README.md").read_text()
    save_from_ranks(tmp_path / "one", tmp_path / "ranks")
    for folder in ("one", "ranks"):
        assert_same_model(peft.PeftModel.from_pretrained(reopen(tmp_path / "base"), tmp_path / folder), model)
    with pytest.raises(FileExistsError, match="holds a PEFT adapter"):
        save_model(tiny_model("llama"), tmp_path / "one")


@pytest.mark.parametrize("variant", [None, "ema"])
@pytest.mark.parametrize("sizes", [("1GB", "100KB"), ("100KB", "1GB"), ("100KB", "300KB")])
def test_saving_over_the_source_replaces_its_weights_and_nothing_else(tmp_path, sizes, variant):
    tiny_model("gpt2").save_pretrained(tmp_path / "used", max_shard_size=sizes[0], variant=variant)
    others = {"tokenizer.json": b"{}", "model.other.safetensors": b"kept", "model-notes.txt": b"kept"}
    for name, data in others.items():
        (tmp_path / "used" / name).write_bytes(data)
    mapped, expected = reopen(tmp_path / "used", variant=variant), tiny_model("gpt2")
    for model in (mapped, expected):
        model.transformer.ln_f.bias.data += 1
    for folder in ("used", "fresh"):
        save_model(mapped, tmp_path / folder, max_shard_size=sizes[1], variant=variant)
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh") | others
    assert_same_model(mapped, expected)
    assert_same_model(reopen(tmp_path / "used", variant=variant), expected)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(("owner", "name"), [(saving, "save_file"), (os, "replace")])
def test_a_save_that_fails_at_any_step_leaves_the_earlier_files(tmp_path, monkeypatch, owner, name, error):
    tiny_model("gpt2").save_pretrained(tmp_path, max_shard_size="300KB")
    before, model, real = contents(tmp_path), tiny_model("llama"), getattr(owner, name)
    countdown = [0]

    def failing(*args, **kwargs):
        countdown[0] -= 1
        if countdown[0] == 0:
            if isinstance(error, KeyboardInterrupt):  # It arrives once the call has done its work.
                real(*args, **kwargs)
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    for step in range(1, 100):
        countdown[0] = step
        try:
            save_model(model, tmp_path, max_shard_size="300KB")
            break
        except type(error):
            assert contents(tmp_path) == before
    assert step > 2
    assert_same_model(reopen(tmp_path), model)


def test_a_given_state_is_saved_in_place_of_the_models(tmp_path):
    model, other = tiny_model("gpt2"), tiny_model("gpt2")
    other.lm_head.weight.data *= 2
    save_model(model, tmp_path, state_dict=other.state_dict(), safe_serialization=True)
    assert_same_model(reopen(tmp_path), other)


def test_weights_that_the_user_shared_or_untied(tmp_path):
    model = tiny_model("gpt2")
    model.transformer.h[1].mlp = model.transformer.h[0].mlp
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())
    save_model(model, tmp_path)
    assert_same_model(reopen(tmp_path), model)


def test_bad_arguments_write_nothing(tmp_path):
    model = tiny_model("gpt2")
    (tmp_path / "file").write_text("kept")
    with pytest.raises(NotADirectoryError, match="is a file"):
        save_model(model, tmp_path / "file")
    with pytest.raises(TypeError, match="max_shard_sise: not an option"):
        save_model(model, tmp_path, max_shard_sise="1GB")
    with pytest.raises(ValueError, match="only writes safetensors"):
        save_model(model, tmp_path, safe_serialization=False)
    save_model(model, tmp_path, is_main_process=False)
    assert contents(tmp_path) == {"file": b"kept"}
