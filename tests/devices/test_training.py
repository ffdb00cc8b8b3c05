"""Subsets of weights, accumulation, low precision and recomputation, across devices."""

import copy

import pytest
import torch

from shardpipe import ShardedModel
from tests.meddling import at
from tests.oracle import (
    assert_exact,
    assert_same_gradients,
    cut,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import tiny_model


def train_only(part, *models):
    for model in models:
        for name, weight in model.named_parameters():
            weight.requires_grad_(part in name)


def test_any_subset_trains_and_backward_stops_where_it_can(devices):
    model, unsplit = sharded_pair("llama", cut(devices[::-1], 1, 2, 3), micro_batch_size=2)
    batch = make_batch((6, 3, 5))
    for part, first_stage in (("embed_tokens", 0), ("norm", 0), ("layers.2.mlp", 2), ("lm_head", 3)):
        train_only(part, model, unsplit)
        assert_exact(model, unsplit, batch)
        with at(model.stages[max(first_stage - 1, 0)], "B", -1, None) as begun:
            model.forward_backward(**batch)
        assert ("B" in begun) == (first_stage == 0)
        assert set(take_gradients(model)) == {name for name, _ in unsplit.named_parameters() if part in name}


def test_calls_accumulate_in_place_to_the_whole_batch_s_gradient(pair):
    model, unsplit = sharded_pair("gpt2", pair)
    batch, prompt = make_batch(), make_prompt(unsplit)
    expected = rows_alone(unsplit, **batch, prompt_embeds=prompt)
    expected.loss.backward()
    gradients = take_gradients(unsplit, prompt=prompt)
    shared = {"prompt_embeds": prompt, "num_items_in_batch": expected.row_counts.sum()}
    parts = [{name: x[rows] for name, x in batch.items()} | shared for rows in ([0, 1], [2], [3, 4])]
    model.forward_backward(**parts[0])
    first = model.lm_head.weight.grad
    model(**parts[1]).loss.backward()
    model.forward_backward(**parts[2])
    assert model.lm_head.weight.grad is first
    assert_same_gradients(take_gradients(model, prompt=prompt), gradients)


def test_double_backward(pair):
    model, unsplit = sharded_pair("gpt2", pair, config={"attn_implementation": "eager"}, micro_batch_size=1)
    batch, prompt = make_batch((5, 3)), make_prompt(unsplit)
    results = []
    for each, output in ((model, model(**batch, prompt_embeds=prompt)), (unsplit, None)):
        loss = (output or rows_alone(unsplit, **batch, prompt_embeds=prompt)).loss
        torch.autograd.grad(loss, prompt, create_graph=True)[0].square().sum().backward()
        results.append(take_gradients(each, prompt=prompt))
    assert_same_gradients(*results)


def flat_error(gradients, exact):
    return torch.cat([(gradients[name].double() - x).flatten() for name, x in exact.items()]).norm()


def reference_gradients(unsplit, batch, prompt, autocast=None):
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = rows_alone(unsplit, **batch, prompt_embeds=prompt).loss
    loss.backward()
    return take_gradients(unsplit, prompt=prompt)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("by_autocast", [False, True], ids=["weights", "autocast"])
def test_low_precision_rounds_no_worse_than_unsplit(devices, dtype, by_autocast):
    unsplit = tiny_model("gpt2").to(torch.float32 if by_autocast else dtype)
    batch, prompt = make_batch(), make_prompt(unsplit)
    exact = reference_gradients(copy.deepcopy(unsplit).float(), batch, prompt)
    own_error = flat_error(reference_gradients(unsplit, batch, prompt, dtype if by_autocast else None), exact)
    model = ShardedModel(unsplit, stages=[devices[1], devices[0]], micro_batch_size=2)
    for model.recompute in (False, True):
        for call in (model.forward_backward, model):
            with torch.autocast(model.device.type, dtype, enabled=by_autocast):
                result = call(**batch, prompt_embeds=prompt)
            if call is model:
                assert result.logits.dtype == dtype
                result.loss.backward()
            assert result.loss.dtype == prompt.grad.dtype == torch.float32
            assert own_error / 10 < flat_error(take_gradients(model, prompt=prompt), exact) < 2 * own_error


@pytest.mark.parametrize("is_connected", [False, True], ids=["forward_backward", "backward"])
def test_grad_scaler_skips_an_overflow_and_then_steps(devices, is_connected):
    model, unsplit = sharded_pair("gpt2", [devices[2], devices[1]], micro_batch_size=2)
    batch, kind = make_batch(), model.device.type
    exact = reference_gradients(unsplit, batch, None)
    own_error = flat_error(reference_gradients(unsplit, batch, None, torch.float16), exact)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler(kind, init_scale=2.0**30, backoff_factor=2.0**-20)
    for _ in range(2):
        assert all(a.cpu().equal(b) for a, b in zip(model.parameters(), unsplit.parameters(), strict=True))
        optimizer.zero_grad()
        with torch.autocast(kind, torch.float16):
            result = model(**batch) if is_connected else model.forward_backward(**batch, grad_scaler=scaler)
        if is_connected:
            scaler.scale(result.loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2.0**10 and result.loss < 10
    steps = {name: x.detach() - model.get_parameter(name).detach().cpu() for name, x in unsplit.named_parameters()}
    assert flat_error(steps, exact) < 2 * own_error
