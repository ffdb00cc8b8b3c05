"""Which calls an open `capture` or `intervene` reaches: by any way into the model, in any thread, at any depth."""

import threading
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import pytest
import torch

from shardpipe import SlowPathWarning
from tests.adapted import adapted_pair
from tests.generating import DIRECT
from tests.looking import hook_count
from tests.meddling import PATIENCE
from tests.oracle import assert_close, make_batch, sharded_pair

MLP = "layers.1.mlp"
IDS = make_batch((5, 5))["input_ids"]


def ablate(x, _rows):
    return x * 0


def ablated(unsplit):
    return unsplit.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 0)


@pytest.mark.parametrize("way", ["module", "module.forward", "under an adapter", "Llama 4's decoder"])
def test_a_call_of_the_wrapped_model_is_observed(way):
    if way == "under an adapter":
        sharded, unsplit = adapted_pair("lora", "adapter first")
        inner = sharded.model
    else:
        sharded, unsplit = sharded_pair("llama" if "module" in way else "llama4_text")
        inner = attrgetter(way)(sharded) if "module" in way else sharded.get_decoder()
    pattern = "layers.1.self_attn.o_proj"
    (name,) = (name for name, _ in unsplit.named_modules() if name.endswith(pattern))
    with unsplit.get_submodule(name).register_forward_hook(lambda _, __, output: output * 0):
        expected = unsplit(IDS, labels=IDS)
    with sharded.intervene(pattern, ablate), sharded.capture("layers.2") as acts:
        found = inner(IDS, labels=IDS)
    assert_close(found.logits, expected.logits)
    assert_close(found.loss, expected.loss)
    assert [x.shape for x in acts.values()] == [(2, 5, 64)]


def test_so_is_its_generate():
    sharded, unsplit = sharded_pair("llama")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with ablated(unsplit), sharded.intervene(MLP, ablate):
        found, expected = (torch.stack(each.generate(IDS, **options).logits) for each in (sharded.module, unsplit))
    assert_close(found, expected)


BYPASSES = {
    "the backbone's forward": lambda model: model.model.forward(IDS),
    "continuous batching": lambda model: model.generate_batch(IDS.tolist(), max_new_tokens=2),
    "stages one by one": lambda model: model.stages[0](model.embed(IDS)),
}


@pytest.mark.parametrize("name", BYPASSES)
@pytest.mark.parametrize("kind", ["capture", "intervene"])
def test_a_way_that_cannot_be_observed_is_refused(name, kind):
    sharded, _ = sharded_pair("llama")
    opened = sharded.capture(MLP) if kind == "capture" else sharded.intervene(MLP, ablate)
    with opened, pytest.raises(RuntimeError, match=f"`{kind}` .* cannot follow"):
        BYPASSES[name](sharded)
    assert hook_count(sharded) == 0


def test_parts_that_nothing_observes_can_still_be_called():
    sharded, unsplit = sharded_pair("llama")
    with sharded.capture("layers.3", "embed_tokens", "lm_head") as acts:
        sharded(IDS)
        assert_close(sharded.model.norm(acts["model.layers.3"]), unsplit.model(IDS).last_hidden_state)
        assert_close(sharded.unembed(acts["model.layers.3"]), acts["lm_head"])
        assert_close(sharded.embed(IDS), acts["model.embed_tokens"])


def test_a_context_opened_inside_a_call_reaches_only_the_calls_made_in_it():
    sharded, unsplit = sharded_pair("llama", micro_batch_size=1)
    with ablated(unsplit):
        reference = unsplit(IDS).logits
    with unsplit.model.layers[2].register_forward_hook(lambda _, __, output: -output):
        expected = (unsplit(IDS).logits - reference).square().mean((1, 2))

    def loss_fn(out, rows):
        with sharded.intervene(MLP, ablate):
            return (out.logits - sharded(IDS[rows]).logits).square().mean((1, 2))

    with sharded.intervene("layers.2", lambda x, _: -x), pytest.warns(SlowPathWarning, match="taking turns"):
        assert_close(sharded.score(IDS, loss_fn=loss_fn).row_losses, expected)


@pytest.mark.parametrize("how", ["forward", "generate"])
@DIRECT
def test_hidden_states_show_an_intervention_every_time(how):
    sharded, unsplit = sharded_pair("llama")

    def states(model):
        if how == "forward":
            return model(IDS, use_cache=True, output_hidden_states=True).hidden_states
        options = {"max_new_tokens": 1, "output_hidden_states": True, "return_dict_in_generate": True}
        return model.generate(IDS, **options).hidden_states[0]

    with unsplit.model.layers[1].register_forward_hook(lambda _, __, output: -output):
        expected = torch.stack(states(unsplit))
    with sharded.intervene("layers.1", lambda x, _: -x):
        for _ in range(2):
            assert_close(torch.stack(states(sharded)), expected)


def test_each_thread_uses_only_its_own_contexts():
    sharded, unsplit = sharded_pair("llama")
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def experiment(row):
        with sharded.intervene("layers.1", lambda x, _: x * (row + 2)), sharded.capture("layers.1") as acts:
            barrier.wait()
            sharded(IDS[row, None])
            barrier.wait()
        return acts["model.layers.1"][0]

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(experiment, range(2)))
    plain = unsplit(IDS, output_hidden_states=True).hidden_states[2]
    assert_close(torch.stack(found), plain * torch.tensor([2, 3])[:, None, None])


def test_a_thread_whose_own_context_has_ended_takes_no_other():
    sharded, unsplit = sharded_pair("llama")

    def baseline():
        with sharded.capture(MLP):
            sharded(IDS)
        return sharded(IDS).logits

    with sharded.intervene(MLP, ablate), ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(baseline).result(PATIENCE), unsplit(IDS).logits)


def test_a_thread_with_no_context_uses_the_one_that_is_open():
    sharded, unsplit = sharded_pair("llama")
    with sharded.intervene(MLP, ablate), ablated(unsplit), ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(sharded, IDS).result(PATIENCE).logits, unsplit(IDS).logits)
        generated = pool.submit(sharded.generate, IDS, max_new_tokens=3).result(PATIENCE)
        assert generated.equal(unsplit.generate(IDS, max_new_tokens=3))


def test_and_is_refused_if_several_threads_have_one_open():
    sharded, _ = sharded_pair("llama")

    def with_a_second_context():
        with sharded.capture(MLP), ThreadPoolExecutor(1) as third:
            return third.submit(sharded, IDS).exception(PATIENCE)

    with sharded.intervene(MLP, ablate), ThreadPoolExecutor(1) as second:
        assert "several threads" in str(second.submit(with_a_second_context).result(PATIENCE))


def test_batched_gradients_through_a_capture_are_refused():
    sharded, _ = sharded_pair("llama")
    with sharded.capture(MLP, grad=True):
        losses = sharded(IDS, labels=IDS).row_losses
    with pytest.raises(RuntimeError, match=r"`capture\(grad=True\)`.*one backward for each"):
        torch.autograd.grad(losses, sharded.model.embed_tokens.weight, torch.eye(2), is_grads_batched=True)
