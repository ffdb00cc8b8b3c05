"""To other tools, a sharded model is the model it wraps."""

import copy
import inspect

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from shardpipe import ShardedModel
from tests.oracle import assert_close, assert_exact, cut, make_batch, make_prompt, sharded_pair
from tests.tiny_models import tiny_model


@pytest.fixture
def models():
    return sharded_pair("gpt2", cut(["cpu", "cpu"], 1), micro_batch_size=2)


def test_names_and_attributes_are_the_wrapped_models(models):
    sharded, unsplit = models
    assert isinstance(sharded, PreTrainedModel)
    for listing in ("named_modules", "named_parameters", "named_buffers", "state_dict"):
        assert list(dict(getattr(sharded, listing)())) == list(dict(getattr(unsplit, listing)()))
    for name in ("config", "lm_head", "generation_config", "base_model", "dtype"):
        assert getattr(sharded, name) is getattr(sharded.module, name)
    for name in ("loss_type", "name_or_path", "base_model_prefix", "main_input_name", "config_class"):
        assert getattr(sharded, name) == getattr(unsplit, name)
    assert sharded._get_name() == sharded.__class__.__name__ == "GPT2LMHeadModel"
    assert {"capture", "lm_head"} <= set(dir(sharded))
    assert sharded.num_parameters() == unsplit.num_parameters()
    assert sharded.can_generate()
    assert "loss_fn" in inspect.signature(sharded.score).parameters
    assert not hasattr(sharded, "no_such_thing")
    sharded.name_or_path = "renamed"
    assert sharded.name_or_path == sharded.module.name_or_path == "renamed"


def test_its_parts(models):
    sharded, unsplit = models
    assert sharded.block_names == [f"transformer.h.{i}" for i in range(4)]
    assert all(torch.device(sharded.hf_device_map[name]) == torch.device("cpu") for name in sharded.block_names)
    assert [sharded.transformer.h[1] in set(stage.modules()) for stage in sharded.stages] == [False, True]
    ids = make_batch()["input_ids"]
    assert_close(sharded.module(ids).logits, unsplit(ids).logits)


def test_train_and_eval_reach_the_wrapped_model(models):
    sharded, _ = models
    assert sharded.train() is sharded
    assert all(module.training for module in (sharded.module, *sharded.modules()))
    sharded.module.eval()
    assert not any(module.training for module in sharded.modules())


def test_load_state_dict_and_save_pretrained(models, tmp_path):
    sharded, unsplit = models
    sharded.score(**make_batch())
    with torch.no_grad():
        for weight in unsplit.parameters():
            weight.mul_(1.5)
    result = sharded.load_state_dict(unsplit.state_dict())
    assert not result.missing_keys
    assert_exact(sharded, unsplit, make_batch())
    sharded.save_pretrained(tmp_path)
    assert_exact(sharded, AutoModelForCausalLM.from_pretrained(tmp_path), make_batch())


def test_resized_embeddings_and_a_new_head_are_used(models):
    sharded, unsplit = models
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(140, mean_resizing=False)
    assert sharded.config.vocab_size == 140
    assert sharded.lm_head.weight is sharded.get_input_embeddings().weight
    assert_exact(sharded, unsplit, make_batch(vocab=140))
    for model in models:
        torch.manual_seed(0)
        model.lm_head = torch.nn.Linear(64, 140)
    assert_exact(sharded, unsplit, make_batch(vocab=140))


def test_a_deep_copy_is_sharded_alike_and_independent(models):
    sharded, unsplit = models
    sharded.recompute = True
    copied = copy.deepcopy(sharded)
    with torch.no_grad():
        for weight in sharded.parameters():
            weight.zero_()
    assert type(copied) is ShardedModel
    assert (copied.plan.placement, copied.recompute, copied.micro_batch_size) == (sharded.plan.placement, True, 2)
    assert_exact(copied, unsplit, make_batch())


def test_to_changes_the_dtype_and_refuses_a_device(models):
    sharded, unsplit = models
    assert sharded.to(torch.float64) is sharded
    assert sharded(**make_batch()).logits.dtype == sharded.dtype == torch.float64
    assert_exact(sharded, unsplit.double(), make_batch())
    assert_exact(sharded.float(), unsplit.float(), make_batch())
    for move in (lambda: sharded.to(device="meta"), sharded.cuda):
        with pytest.raises(RuntimeError, match="placed already"):
            move()


def test_to_the_device_that_all_stages_are_on_changes_nothing(models):
    sharded, unsplit = models
    assert sharded.to(sharded.device) is sharded.cpu() is sharded.to("cpu:0") is sharded
    assert sharded.to("cpu", torch.float64).dtype == torch.float64
    assert_exact(sharded, unsplit.double(), make_batch())


def test_transformers_checkpointing_sets_recompute(models):
    sharded, unsplit = models
    sharded.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    assert sharded.recompute
    assert sharded.is_gradient_checkpointing
    sharded.gradient_checkpointing_disable()
    assert not sharded.recompute
    sharded.module.gradient_checkpointing_enable()
    assert_exact(sharded, unsplit, make_batch())
    assert sharded.recompute

    before = tiny_model("gpt2")
    before.gradient_checkpointing_enable()
    assert ShardedModel(before, stages=["cpu", "cpu"]).recompute


@pytest.mark.parametrize("count", [3, 5])
def test_another_number_of_blocks_is_refused_until_the_model_is_sharded_again(count):
    sharded, unsplit = sharded_pair("llama")
    for model in (sharded.module, unsplit):
        blocks, model.config.num_hidden_layers = model.model.layers, count
        if count == 3:
            del blocks[3]
        else:
            blocks.append(tiny_model("llama", num_hidden_layers=5).model.layers[4])
    for _ in range(2):
        with pytest.raises(ValueError, match=f"has {count} blocks now, but its stages were cut for 4"):
            sharded.score(**make_batch())
    assert_exact(ShardedModel(sharded.module, stages=["cpu", "cpu"]), unsplit, make_batch())


@pytest.mark.parametrize("change", ["replaced", "reordered", "repeated"])
def test_blocks_may_be_replaced_and_reordered(change):
    sharded, unsplit = sharded_pair("llama")
    sharded.score(**make_batch())
    for model in (sharded.module, unsplit):
        blocks, model.config.use_cache = model.model.layers, False
        if change == "replaced":
            blocks[3] = tiny_model("llama", intermediate_size=48).model.layers[3]
        elif change == "reordered":
            blocks[0], blocks[3] = blocks[3], blocks[0]
        else:
            blocks[3] = blocks[0]
    assert_exact(sharded, unsplit, make_batch() | {"prompt_embeds": make_prompt(unsplit)})
