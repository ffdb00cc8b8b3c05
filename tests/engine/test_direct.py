"""What only the model's own forward can take goes to it, with a warning that says why."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch.nn import functional

from shardpipe import DirectPathWarning, ShardedModel, SlowPathWarning
from shardpipe.engine.inputs.caches import cache_in
from tests.generating import DIRECT
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import skip_if_absent, tiny_model


def test_a_mask_with_holes_warns_once():
    sharded, unsplit = sharded_pair("gpt2")
    batch = make_batch(labelled=1)
    batch["attention_mask"][2, 3:5] = 0
    with pytest.warns(DirectPathWarning, match="holes") as caught:
        assert_exact(sharded, unsplit, batch)
        assert_exact(sharded, unsplit, {**batch, "prompt_embeds": make_prompt(unsplit)})
    assert len(caught) == 1


def test_four_dimensional_masks_and_positions_that_skip_go_as_they_are():
    sharded, unsplit = sharded_pair("llama")
    ids = make_batch((8, 8))["input_ids"]
    cases = {
        "not .rows, tokens.": {"attention_mask": torch.ones(2, 1, 8, 8, dtype=torch.bool)},
        "skip": {"position_ids": torch.tensor([[0, 1, 2, 5, 6, 7, 8, 9]])},
    }
    for reason, given in cases.items():
        expected = unsplit(ids, labels=ids, use_cache=False, **given)
        with pytest.warns(DirectPathWarning, match=reason):
            out = sharded(ids, labels=ids, **given)
        assert_close(out.logits, expected.logits)
        assert_close(out.loss, expected.loss)


def test_a_cache_is_returned_only_when_asked_for_and_can_be_continued():
    sharded, unsplit = sharded_pair("gpt2")
    batch = make_batch((9, 5), "left")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert list(sharded(ids)) == ["logits"]
    _, cache = sharded(ids[:, :7], attention_mask=mask[:, :7], use_cache=True).to_tuple()
    out = sharded(ids[:, 7:], attention_mask=mask, past_key_values=cache)
    assert_close(out.logits, rows_alone(unsplit, **batch).logits[:, 7:])


def test_hidden_states_are_the_unsplit_models():
    sharded, unsplit = sharded_pair("llama")
    ids = make_batch((6, 6))["input_ids"]
    out = sharded(ids, output_hidden_states=True, use_cache=True)
    assert_close(torch.stack(out.hidden_states), torch.stack(unsplit(ids, output_hidden_states=True).hidden_states))
    assert_close(sharded(ids).logits, out.logits)  # The hooks that transformers left do not count as the user's.


def test_the_auxiliary_loss_of_experts_is_added():
    sharded, unsplit = sharded_pair("mixtral", config={"output_router_logits": True, "router_aux_loss_coef": 0.5})
    batch = make_batch()
    batch["labels"][batch["attention_mask"] == 0] = -100
    expected = unsplit(**batch).loss
    expected.backward()
    with pytest.warns(DirectPathWarning, match="output_router_logits"):
        assert_close(sharded(**batch).loss, expected)
    assert_close(sharded.forward_backward(**batch).loss, expected)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


def test_a_model_whose_blocks_are_no_chain_takes_the_direct_path():
    unsplit = tiny_model("roformer")
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"])
    with pytest.warns(DirectPathWarning, match="cannot run as stages"):
        assert_exact(sharded, unsplit, make_batch(side="left"))


def test_a_model_that_left_padding_misleads_runs_its_rows_apart():
    sharded, unsplit = sharded_pair("roberta")
    sharded.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(SlowPathWarning) as caught:
        assert_exact(sharded, unsplit, make_batch((7, 4, 7), "left"))
    assert any("run apart" in str(warning.message) for warning in caught)


def test_the_wrapped_model_stays_callable():
    sharded, unsplit = sharded_pair("gpt2")
    ids = make_batch()["input_ids"]
    assert_close(sharded.module(ids).logits, unsplit(ids).logits)


def test_building_fires_no_hook_moves_no_generator_and_keeps_the_mode():
    model, fired = tiny_model("gpt2").train(), []
    model.transformer.h[1].eval().requires_grad_(False)
    for module in model.modules():
        module.register_forward_hook(lambda *_: fired.append(1))
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        ShardedModel(model, stages=["cpu", "cpu"])
    assert not fired and torch.equal(state, torch.get_rng_state())
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]


@pytest.mark.parametrize("added", ["before", "after"])
def test_an_adapter_for_each_row_stays_with_its_row(added):
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.add_adapter("b", LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        return model.eval()

    shard, unsplit = partial(ShardedModel, stages=["cpu", "cpu"]), adapted(tiny_model("llama"))
    sharded = shard(adapted(tiny_model("llama"))) if added == "before" else adapted(shard(tiny_model("llama")))
    batch = {**make_batch((3, 9, 6)), "labels": None, "adapter_names": ["default", "b", "__base__"]}
    with pytest.warns(DirectPathWarning, match="adapter"):
        assert_close(sharded(**batch).logits, unsplit(**batch).logits * batch["attention_mask"][..., None])


@DIRECT
def test_generation_with_guidance():
    sharded, unsplit = sharded_pair("llama")
    ids, options = make_batch((5,))["input_ids"], {"guidance_scale": 3.0, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(sharded.generate(ids, **options), unsplit.generate(ids, **options))


def test_rows_still_run_together_after_the_weights_have_changed():
    sharded, _ = sharded_pair("gpt2")
    sharded.transformer.ln_f.weight.data.mul_(1.5)
    assert len(sharded(**make_batch(), output_hidden_states=True, use_cache=True).hidden_states[0]) == 5


def continued(model_type, side="right", **config):
    """The models, all of their batch, and a cache of all but its last column."""
    skip_if_absent(model_type)
    sharded, unsplit = sharded_pair(model_type, config=config)
    batch = make_batch((9, 4), side)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    cache = cache_in(sharded(ids, mask, use_cache=True))
    whole = {"input_ids": functional.pad(ids, (0, 1), value=7), "attention_mask": functional.pad(mask, (0, 1), value=1)}
    return sharded, unsplit, whole, cache


@pytest.mark.parametrize(
    ("model_type", "side", "config"),
    [("llama", "right", {}), ("mistral", "right", {"sliding_window": 10}), ("qwen3_next", "left", {})],
)
def test_a_cache_of_padded_rows_goes_on(model_type, side, config):
    sharded, unsplit, whole, cache = continued(model_type, side, **config)
    out = sharded(whole["input_ids"][:, -1:], whole["attention_mask"], past_key_values=cache)
    assert_close(out.logits, rows_alone(unsplit, **whole).logits[:, -1:])


@pytest.mark.parametrize(
    ("model_type", "config"), [("qwen3_next", {}), ("lfm2", {}), ("mamba", {}), ("mistral", {"sliding_window": 8})]
)
def test_a_cache_does_not_go_on_past_padding_that_the_model_counts(model_type, config):
    sharded, _, whole, cache = continued(model_type, **config)
    for mask in (whole["attention_mask"], None):
        with pytest.raises(ValueError, match="pad on the left"):
            sharded(whole["input_ids"][:, -1:], mask, past_key_values=cache)
    with pytest.raises(ValueError, match="pad on the left"):
        sharded.generate(**whole, past_key_values=cache, max_new_tokens=1)
