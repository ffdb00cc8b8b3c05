import pytest
import torch
from transformers import AutoModelForCausalLM

from shardpipe import ShardedModel
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.weights.saving import save_model
from tests import virtual
from tests.cases import each_value
from tests.devices.pairs import PAIRS
from tests.partition.checkpoints import IDS, assert_same_model, assert_same_weights, load, with_adapter
from tests.tiny_models import tiny_model


def assert_placed(model, pair):
    anatomy = find_anatomy(model)
    embedding = anatomy.module(anatomy.embedding).weight
    for part in anatomy.parts:
        device = torch.device(pair[0] if part in (*anatomy.prelude, *anatomy.blocks[:2]) else pair[1])
        for tensor in (*anatomy.module(part).parameters(), *anatomy.module(part).buffers()):
            assert tensor.device == (torch.device(pair[0]) if tensor is embedding else device), part


@each_value(pair=PAIRS, model_type=["gpt2", "gptj", "mixtral"])
def test_weights_go_to_their_stages_and_come_back(tmp_path, pair, model_type):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path / "before")
    loaded = load(tmp_path / "before", pair)
    assert_placed(loaded, pair)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == model.config.tie_word_embeddings
    save_model(loaded, tmp_path / "after", max_shard_size="200KB")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "after"), model)


def test_a_head_that_differs_from_its_declared_tie_goes_to_the_last_stage(tmp_path, pair):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, pair, tie_word_embeddings=True)
    assert_placed(loaded, pair)
    assert_same_weights(loaded, model)


@each_value(pair=PAIRS, kind=["lora", "prompt"])
def test_adapters_follow_their_layers(tmp_path, pair, kind):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    model = with_adapter(load(tmp_path / "base"), kind)
    model.save_pretrained(tmp_path / "before")
    loaded = load(tmp_path / "before", pair)
    assert_placed(loaded, pair)
    save_model(loaded, tmp_path / "after")
    assert_same_model(load(tmp_path / "after"), model)


@pytest.mark.virtual
@pytest.mark.parametrize("only_stage", [None, 1])
def test_each_weight_is_copied_once_in_its_final_dtype_to_a_named_device(tmp_path, only_stage):
    tiny_model("gpt2").save_pretrained(tmp_path)
    with virtual.record() as log:
        model = load(tmp_path, ["vgpu:3", "vgpu:2"], dtype="bfloat16", only_stage=only_stage)
    assert log.devices == ({"cpu", "vgpu:2", "vgpu:3"} if only_stage is None else {"cpu", "vgpu:2"})
    for device in ("vgpu:2", "vgpu:3"):
        held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if str(tensor.device) == device)
        assert sum(record.nbytes for record in log.of("copy", device=device, source="cpu")) == held
        assert sum(record.nbytes for record in log.of("allocation", device=device)) == held


def test_a_tied_model_trains_across_devices_and_saves_over_its_source(tmp_path, pair):
    model = tiny_model("gpt2")
    model.save_pretrained(tmp_path)
    stages = [(pair[0], range(2)), (pair[1], range(2, 4))]
    sharded = ShardedModel.from_pretrained(tmp_path, stages=stages, trainable=True)
    assert_placed(sharded.module, pair)
    model(IDS, labels=IDS).loss.backward()
    sharded.forward_backward(IDS, labels=IDS)
    for each in (model, sharded):
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    sharded.save_pretrained(tmp_path)
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert reopened.lm_head.weight is reopened.transformer.wte.weight
    torch.testing.assert_close(reopened.state_dict(), model.state_dict())
