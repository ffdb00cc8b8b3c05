"""Calls of the inner model, and `output_hidden_states`."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel, SlowPathWarning
from tests import forests, layouts
from tests.backbones import assert_states_exact, in_columns, states_alone, tensors_of, weighed
from tests.oracle import assert_close, assert_same_gradients, make_batch, make_prompt, sharded_pair, take_gradients
from tests.tiny_models import tiny_model

ROWS = forests.grown_rows(random.Random(0), [(1, 12), (2, 4), (2, range(1, 4))])
TREE = forests.padded(random.Random(0), ROWS)
IDS = make_batch((6, 6))["input_ids"]
PICKS = {
    "model": lambda model: model.model,
    "base_model": lambda model: model.base_model,
    "get_decoder": lambda model: model.get_decoder(),
    "whole": lambda model: model,
}


@pytest.fixture(scope="module")
def llamas():
    return sharded_pair("llama")


@pytest.mark.parametrize(
    ("model_type", "pick"), [("llama", "model"), ("gpt2", "base_model"), ("opt", "get_decoder"), ("bloom", "whole")]
)
def test_they_are_pipelined_and_share_starts(model_type, pick):
    sharded, unsplit = sharded_pair(model_type)
    with sharded.profile() as profile, layouts.forced(layouts.two_packs):
        output = assert_states_exact(sharded, unsplit, TREE, PICKS[pick], output_hidden_states=True)
    assert len(output.hidden_states) == 5
    assert all(profile.timeline)
    assert profile.tokens_computed < 0.7 * profile.tokens_given


@pytest.mark.parametrize("use_cache", [False, True])
def test_recompute_holds(llamas, monkeypatch, use_cache):
    (sharded, unsplit), saved = llamas, []
    monkeypatch.setattr(sharded, "recompute", True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-1:]) or x.detach(), lambda x: x):
        sharded.model(IDS, use_cache=use_cache)
    assert (sharded.config.hidden_size,) in saved
    assert (sharded.config.intermediate_size,) not in saved
    assert_states_exact(sharded, unsplit, make_batch((5, 5)), output_hidden_states=True)


def test_the_routers_logits():
    sharded, unsplit = sharded_pair("qwen3_moe")
    output = assert_states_exact(sharded, unsplit, TREE, output_router_logits=True)
    assert type(output) is type(unsplit.model(IDS))
    assert len(output.router_logits) == 4


def test_arguments_by_position_and_results_as_a_tuple(llamas):
    (sharded, unsplit), batch = llamas, make_batch()
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert_close(sharded(ids, mask).logits, unsplit(ids, mask).logits * mask[..., None])
    last, _cache, states = sharded.model(ids, mask, output_hidden_states=True, return_dict=False, labels=ids)
    assert_close(last, unsplit.model(ids, mask)[0] * mask[..., None])
    assert states[-1] is last


def test_the_direct_path_gives_the_same_rows():
    sharded, unsplit = sharded_pair("gpt2")
    sharded.transformer.h[0].register_forward_hook(lambda *_: None)
    with pytest.warns(DirectPathWarning, match="hook"):
        assert_states_exact(sharded, unsplit, make_batch(side="left"))
    with pytest.warns(DirectPathWarning, match="`input_ids` is in a form"):
        assert_close(sharded.transformer(IDS[None])[0], unsplit.transformer(IDS[None])[0])
    with pytest.raises(TypeError, match="call the whole model"):
        sharded.transformer(IDS, prompt_embeds=make_prompt(unsplit))


def test_the_wrapped_model_still_runs_on_its_own(llamas):
    (sharded, unsplit), batch = llamas, make_batch()
    with sharded.profile() as profile:
        assert_close(sharded.module(**batch, use_cache=False).logits, unsplit(**batch).logits)
    assert not profile.tokens_given


def test_hidden_states_keep_the_prompts_columns(llamas):
    (sharded, unsplit), prompt = llamas, make_prompt(llamas[1])
    embeds = unsplit.get_input_embeddings()(IDS)
    spliced = torch.cat([embeds[:, :2], prompt.expand(2, -1, -1), embeds[:, 2:]], 1)
    states = sharded(IDS, prompt_embeds=prompt, prompt_at=2, output_hidden_states=True).hidden_states
    assert_close(torch.stack(states), torch.stack(unsplit(inputs_embeds=spliced, output_hidden_states=True)[2]))


@pytest.mark.parametrize("keep", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_default_cache_is_made_when_it_is_used(keep):
    sharded, unsplit = sharded_pair("llama")
    with torch.no_grad(), sharded.profile() as profile:
        cache = sharded.model(IDS[:, :4]).past_key_values
    assert profile.tokens_given == 8
    with pytest.warns(SlowPathWarning, match="use_cache=True"):
        later = sharded.model(IDS[:, 4:], past_key_values=keep(cache))
    assert_close(later.last_hidden_state, unsplit.model(IDS).last_hidden_state[:, 4:])


def test_a_late_cache_is_refused_once_the_model_has_changed():
    sharded, _ = sharded_pair("llama")
    cache = sharded.model(IDS).past_key_values
    with torch.no_grad():
        sharded.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"have changed since: pass `use_cache=True`"):
        cache.get_seq_length()


@pytest.mark.parametrize("how", ["retain_grad", "hook", "autograd.grad", "inputs"])
def test_the_gradient_to_a_hidden_state_is_the_whole_one(how):
    sharded, unsplit = sharded_pair("llama")
    outputs, expected = states_alone(unsplit, TREE, output_hidden_states=True)
    for state in (output.hidden_states[i] for output in outputs for i in (0, 2)):
        state.retain_grad()
    weighed(expected[2:]).backward()
    output = sharded(TREE["input_ids"], TREE["attention_mask"], output_hidden_states=True)
    loss, states, grads = weighed(tensors_of(output)[2:]), [output.hidden_states[i] for i in (0, 2)], {}
    with pytest.warns(SlowPathWarning, match="gradient to a hidden state"):
        if how == "autograd.grad":
            grads = torch.autograd.grad(loss, states, retain_graph=True)
        for i, state in enumerate(states):
            if how == "hook":
                state.register_hook(lambda grad, i=i: grads.update({i: grad}))
            elif how == "retain_grad":
                state.retain_grad()
        loss.backward(inputs=[*states, *sharded.parameters()] if how == "inputs" else None)
    mask = TREE["attention_mask"].bool()
    for i, layer in enumerate((0, 2)):
        wanted = in_columns([output.hidden_states[layer].grad for output in outputs], mask)
        assert_close((grads[i] if grads else states[i].grad)[mask], wanted[mask])
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


@pytest.mark.filterwarnings("ignore:a call runs again")
@pytest.mark.parametrize("is_linear", [False, True])
def test_second_derivatives_through_a_hidden_state(is_linear):
    sharded, unsplit = sharded_pair("llama", config={"attn_implementation": "eager"})

    def penalized(model, **keywords):
        output = model(IDS, labels=IDS, output_hidden_states=True, **keywords)
        loss, state = weighed([output.logits]) if is_linear else output.loss, output.hidden_states[2]
        return loss + torch.autograd.grad(loss, state, create_graph=True)[0].square().sum(), state

    for model in (sharded, unsplit):
        penalized(model)[0].backward()
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    with pytest.raises(RuntimeError, match=r"second derivative.*use_cache=True"):
        torch.autograd.grad(*penalized(sharded))
    assert_close(*(torch.autograd.grad(*penalized(model, use_cache=True))[0] for model in (sharded, unsplit)))


def test_an_output_does_not_keep_the_model_alive():
    inner = tiny_model("llama")
    sharded = ShardedModel(inner, stages=["cpu", "cpu"])
    output, runner = sharded.model(IDS, output_hidden_states=True), weakref.ref(sharded._runner)
    gc.disable()
    try:
        del sharded
        assert runner() is None
    finally:
        gc.enable()
    assert_close(inner.model(IDS)[0], output[0])


def test_a_backbone_takes_the_settings_of_a_call():
    sharded, _ = sharded_pair("gpt2")
    seeds, rows = torch.tensor([7, 3]), []
    with sharded.train().capture("ln_f") as acts:
        sharded(IDS, row_seeds=seeds)
    with sharded.transformer.h[0].mlp.register_forward_hook(lambda _module, _args, x: rows.append(len(x))):
        assert_close(sharded.transformer(IDS, row_seeds=seeds, micro_batch_size=1)[0], acts["transformer.ln_f"])
    assert rows == [1, 1]
