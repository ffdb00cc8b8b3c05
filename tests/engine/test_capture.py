import gc
from collections import OrderedDict

import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel
from tests.looking import BACKWARDS, activations_alone, backward_by, hook_count
from tests.oracle import (
    assert_close,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)


@pytest.fixture(scope="module")
def frozen():
    sharded, unsplit = sharded_pair("llama", micro_batch_size=2)
    return sharded.requires_grad_(False), unsplit


def assert_captured(acts, unsplit, batch):
    values, grads = activations_alone(unsplit, list(acts), batch)
    assert list(acts) == list(acts.grads) == list(values)
    for name in values:
        assert not acts[name].requires_grad
        assert_close(acts[name], values[name], name=name)
        assert_close(acts.grads[name], grads[name], name=f"gradient of {name}")


@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_frozen_model_fed_ids_gives_activations_and_gradients(frozen, how, side):
    sharded, unsplit = frozen
    batch = make_batch(side=side, extra_pads=2)
    with sharded.capture("embed_tokens", "layers.*", "self_attn", "mlp", "norm", "lm_head", grad=True) as acts:
        backward_by(sharded, how, batch)
    assert len(acts) == 15
    assert_captured(acts, unsplit, batch)
    assert hook_count(sharded) == 0
    assert all(weight.grad is None for weight in sharded.parameters())


@pytest.mark.parametrize("how", BACKWARDS)
def test_the_prompt_is_left_out_from_embedding_to_tied_head(how):
    sharded, unsplit = sharded_pair("gpt2", micro_batch_size=2)
    batch = make_batch(side="left") | {"prompt_embeds": make_prompt(unsplit)}
    with sharded.capture("wte", "h.*", "lm_head", grad=True) as acts:
        backward_by(sharded, how, batch)
    assert_captured(acts, unsplit, batch)


def test_the_direct_path_captures_the_same(frozen):
    sharded, unsplit = frozen
    batch = make_batch(side="left") | {"prompt_embeds": make_prompt(unsplit)}
    with sharded.capture("embed_tokens", "layers.*", grad=True) as acts, pytest.warns(DirectPathWarning):
        sharded.forward_backward(**batch, output_hidden_states=True)
    assert_captured(acts, unsplit, batch)


def test_the_head_is_captured_whole_whatever_logits_are_kept(frozen):
    sharded, unsplit = frozen
    ids = make_batch((6, 6, 6))["input_ids"]
    for use_cache in (False, True):
        with sharded.capture("lm_head") as acts:
            assert sharded(ids, logits_to_keep=1, use_cache=use_cache).logits.shape[1] == 1
        assert_close(acts["lm_head"], unsplit(ids).logits)


def test_a_common_start_and_a_long_row_are_captured_whole(frozen):
    sharded, unsplit = frozen
    common = make_batch((40, 40, 40))
    common["input_ids"][:, :30] = common["input_ids"][0, :30]
    for batch in (common, make_batch((90,))):
        with sharded.capture("layers.2") as acts:
            sharded.score(**batch)
        name = "model.layers.2"
        assert_close(acts[name], activations_alone(unsplit, [name], batch)[0][name])


def test_fn_reduces_values_and_gradients_and_is_told_the_rows(frozen):
    sharded, unsplit = frozen
    batch, name, weights = make_batch(side="left"), "model.layers.1", torch.arange(1.0, 6)
    with sharded.capture(name, fn=lambda x, rows: x.sum(2) * weights[rows, None], grad=True) as acts:
        sharded.forward_backward(**batch)
    values, grads = activations_alone(unsplit, [name], batch)
    assert_close(acts[name], values[name].sum(2) * weights[:, None])
    assert_close(acts.grads[name], grads[name].sum(2) * weights[:, None])


def test_fn_cannot_change_the_run(frozen):
    sharded, unsplit = frozen
    batch = make_batch((5, 5))
    with sharded.capture("mlp", fn=lambda x, rows: x.zero_()):
        assert_close(sharded(**batch).logits, rows_alone(unsplit, **batch).logits)


def test_each_call_replaces_it_until_the_with_ends(frozen):
    sharded, _ = frozen
    with sharded.capture("layers.0", grad=True) as acts:
        assert not acts
        sharded.forward_backward(**make_batch((4, 6, 2)))
        sharded.score(**make_batch((3, 2)))
    sharded.score(**make_batch((7,)))
    assert acts["model.layers.0"].shape == (2, 3, 64)
    assert not acts.grads
    with pytest.raises(KeyError, match=r"model\.layers\.0"):
        acts["layers.0"]


@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "granite", "cohere", "opt", "bloom", "gptj"])
def test_the_last_blocks_lens_is_the_logits(model_type):
    sharded, unsplit = sharded_pair(model_type, micro_batch_size=2)
    ids, last = make_batch((6, 6, 6))["input_ids"], sharded.block_names[-1]
    expected = unsplit(ids, output_hidden_states=True)
    with sharded.capture(last) as acts, sharded.capture(last, fn=lambda x, rows: sharded.unembed(x)) as lens:
        sharded(ids)
    assert_close(lens[last], expected.logits)
    assert_close(sharded.unembed(acts[last]), expected.logits)
    assert_close(sharded.unembed(acts[last][1, 2]), expected.logits[1, 2])
    assert_close(sharded.unembed(expected.hidden_states[-1], norm=False), expected.logits)
    assert_close(sharded(inputs_embeds=sharded.embed(ids)).logits, expected.logits)


def test_bad_patterns_and_functions_are_explained(frozen):
    sharded, _ = frozen
    with pytest.raises(ValueError, match="Near names: self_attn"):
        sharded.capture("self_atn")
    with pytest.raises(ValueError, match="no module's name"):
        sharded.capture("attn")
    with pytest.raises(ValueError, match="at least one module"):
        sharded.capture()
    with pytest.raises(ValueError, match="one entry a row"), sharded.capture("mlp", fn=lambda x, rows: x.sum()):
        sharded(**make_batch())
    with pytest.raises(ValueError, match="outside the vocabulary"):
        sharded.embed(torch.tensor([128]))
    with pytest.raises(ValueError, match="name one block"):
        sharded.device_of("layers")


@pytest.mark.parametrize(("model_type", "pattern"), [("opt", "fc1"), ("mixtral", "gate"), ("gpt2", "wpe")])
def test_an_output_of_another_shape_points_to_plain_hooks(model_type, pattern):
    sharded, _ = sharded_pair(model_type)
    with pytest.raises(ValueError, match="register_forward_hook"), sharded.capture(pattern):
        sharded(**make_batch(), micro_batch_size=5)


@pytest.mark.parametrize("how", BACKWARDS)
def test_without_the_cycle_collector_30_steps_leave_no_tensor_behind(how):
    sharded, _ = sharded_pair("gpt2", config={"num_hidden_layers": 2}, recompute=how == "connected")
    sharded.requires_grad_(False)
    batch, counts = make_batch((3, 4)), []
    gc.collect()
    gc.disable()
    try:
        for step in range(30):
            with sharded.capture("h.*", grad=True) as acts:
                backward_by(sharded, how, batch)
            assert len(acts.grads) == 2
            if step in (4, 29):
                counts.append(sum(type(x) is torch.Tensor for x in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[1] <= counts[0]


def test_dropout_inside_fn_leaves_the_blocks_own_masks_alone():
    sharded, _ = sharded_pair("gpt2", recompute=True)
    batch = make_batch() | {"row_seeds": torch.arange(5)}
    sharded.train().forward_backward(**batch)
    expected = take_gradients(sharded)
    with sharded.capture("ln_1", fn=lambda x, rows: torch.nn.functional.dropout(x)):
        sharded.forward_backward(**batch)
    assert_same_gradients(take_gradients(sharded), expected)


def test_hand_built_stages_are_captured_and_changed():
    first, second, x = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2), torch.randn(5, 3)
    stages = [("cpu", torch.nn.Sequential(OrderedDict(inner=first))), ("cpu", second)]
    sharded = ShardedModel(stages=stages, micro_batch_size=2)
    with sharded.capture("inner", grad=True) as acts, sharded.intervene("inner", lambda x, rows: x * rows[:, None]):
        sharded(x).sum().backward()
    [name] = acts
    assert_close(acts[name], first(x))
    assert_close(acts.grads[name], torch.arange(5)[:, None] * second.weight.sum(0))
