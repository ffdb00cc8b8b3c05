"""A row's dropout masks depend on its seed alone, and recomputation repeats everything."""

import itertools

import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel
from tests.cases import each_value
from tests.keyed_rows import RATES, assert_batch_equals_rows, with_dropout
from tests.oracle import (
    assert_close,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import HIDDEN, tiny_model

CPUS = ["cpu"] * 4


@each_value(model_type=RATES, seeded=[False, True])
def test_eight_rows_on_four_stages_equal_eight_calls_on_one(model_type, seeded):
    whole, single = (with_dropout(model_type, 0.1, stages, dtype=torch.float64) for stages in (CPUS, CPUS[:1]))
    assert_batch_equals_rows(whole, single, seeded=seeded, side="right", micro_batch_size=3 if seeded else None)


@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_the_direct_path_draws_the_same_masks(model_type):
    whole, single = (
        with_dropout(model_type, 0.1, stages, torch.float64, recompute=True) for stages in (CPUS, CPUS[:1])
    )
    with pytest.warns(DirectPathWarning):
        assert_batch_equals_rows(whole, single, seeded=True, output_hidden_states=True)


def test_masks_have_the_rate_and_differ_between_modules_rows_and_calls():
    model, ids = with_dropout("gpt2", 0.1, CPUS), torch.full((2, 60), 5)
    masks = []
    for _ in range(2):
        with model.capture("mlp", "attn") as outputs:
            model(ids)
        masks += [row == 0 for output in outputs.values() for row in output]
    assert len(masks) == 32
    assert all(0.075 < mask.float().mean() < 0.125 for mask in masks)
    assert all((one & other).float().mean() < 0.02 for one, other in itertools.combinations(masks, 2))


def test_equal_seeds_give_equal_rows_and_seeds_are_drawn_only_for_active_dropout():
    model, ids = with_dropout("gpt2", 0.1, CPUS), torch.full((3, 6), 5)
    state = torch.get_rng_state()
    logits = model(ids, row_seeds=torch.tensor([4, 9, 4]), micro_batch_size=1).logits
    assert logits[0].equal(logits[2]) and not logits[0].equal(logits[1])
    model.eval()(ids)
    with_dropout("gpt2", 0.0, CPUS)(ids)
    assert torch.get_rng_state().equal(state)


def test_layer_drop_drops_layers():
    module = tiny_model("opt", layerdrop=0.5, dropout=0.1).train()
    model, ran = ShardedModel(module, stages=CPUS[:2]), []
    for layer in module.model.decoder.layers:
        layer.register_forward_hook(lambda *_: ran.append(1))
    torch.manual_seed(0)
    with pytest.warns(DirectPathWarning, match="random numbers"):
        for _ in range(10):
            model(torch.full((1, 3), 5))
    assert 10 < len(ran) < 30


def three_gradients(model, prompt, vector, call):
    weight = model.transformer.ln_f.weight
    results = []
    for leaf in (prompt, weight, vector):  # Each alone needs a gradient.
        model.requires_grad_(False)
        for each in (prompt, weight, vector):
            each.requires_grad_(each is leaf)
        call()
        results.append(take_gradients(model, prompt=prompt, vector=vector))
    return results


@pytest.mark.parametrize(("rate", "is_connected"), [(None, False), (0.0, True), (0.3, False), (0.3, True)])
def test_recompute_of_a_frozen_model_reaches_a_prompt_a_last_weight_and_an_added_vector(rate, is_connected):
    model, unsplit = sharded_pair("gpt2", CPUS[:3], dict.fromkeys(RATES["gpt2"], rate or 0.0), micro_batch_size=2)
    prompt, vector = make_prompt(unsplit), torch.linspace(-1, 1, HIDDEN)
    batch = {**make_batch((6, 3, 5)), "prompt_embeds": prompt}
    model.train(rate is not None)

    def sharded_step():
        with model.intervene("h.1.mlp", lambda x, _: x + vector):
            loss = (model if is_connected else model.forward_backward)(**batch, row_seeds=torch.arange(3)).loss
        return loss.backward() if is_connected else None

    def add_after_prompt(_module, _args, x):
        return x + vector * (torch.arange(x.shape[1]) >= len(prompt))[:, None]

    unsplit.transformer.h[1].mlp.register_forward_hook(add_after_prompt)
    if rate:
        expected = three_gradients(model, prompt, vector, sharded_step)
    else:
        expected = three_gradients(unsplit, prompt, vector, lambda: rows_alone(unsplit, **batch).loss.backward())
    model.recompute = True
    for actual, wanted in zip(three_gradients(model, prompt, vector, sharded_step), expected, strict=True):
        assert len(actual) == 1
        assert_same_gradients(actual, wanted)
        if rate:
            assert_close(*actual.values(), *wanted.values(), 0)
