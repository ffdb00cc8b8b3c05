"""However many micro-batches there are, a weight gets its gradient as from one backward: once, and as precise."""

import copy
from contextlib import nullcontext

import pytest
import torch

from shardpipe import ShardedModel
from tests.looking import BACKWARDS
from tests.meddling import fail, unchanged_gradients
from tests.oracle import (
    assert_close,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import tiny_model


def test_a_hook_on_a_tensor_sees_the_whole_gradient_once():
    sharded, unsplit = sharded_pair("gpt2", micro_batch_size=2)  # Its head is tied, so two stages add to it.
    batch, seen = make_batch(), []

    def step(model, backward):
        steer = torch.zeros(64, requires_grad=True)
        for x in (steer, *model.parameters()):
            x.register_hook(lambda grad: seen.append(model) or grad.clamp(-1e-3, 1e-3))
        for _ in range(2):
            backward(steer)
        return take_gradients(model, steer=steer)

    def whole(steer):
        with unsplit.transformer.h[1].mlp.register_forward_hook(lambda _, __, output: output + steer):
            rows_alone(unsplit, **batch).loss.backward()

    def staged(steer):
        with sharded.intervene("h.1.mlp", lambda x, _: x + steer):
            sharded.forward_backward(**batch)

    expected, found = step(unsplit, whole), step(sharded, staged)
    assert sum(model is sharded for model in seen) == sum(model is unsplit for model in seen)
    assert_same_gradients(found, expected, 1e-3)  # Of 2e-3, which is 1e-5 of the gradients before the clamp.


def test_an_optimizer_that_steps_in_backward_steps_once_on_the_accumulated_gradient():
    sharded, unsplit = sharded_pair("gpt2", micro_batch_size=2)
    batch = make_batch()

    def step(weight):
        weight.sub_(weight.grad)
        weight.grad = None

    for model in (sharded, unsplit):
        for weight in model.parameters():
            weight.grad = torch.full_like(weight, 0.01)
            weight.register_post_accumulate_grad_hook(step)
    rows_alone(unsplit, **batch).loss.backward()
    sharded.forward_backward(**batch)
    assert not take_gradients(sharded)
    for name, weight in unsplit.named_parameters():
        assert_close(sharded.get_parameter(name), weight, name=name)


def test_a_hook_that_raises_changes_no_gradient_and_stays_on_its_weight():
    sharded, _ = sharded_pair("llama", micro_batch_size=2)
    sharded.forward_backward(**make_batch())
    sharded.lm_head.weight.register_hook(lambda _: fail())
    for _ in range(2):
        with unchanged_gradients(*sharded.parameters()), pytest.raises(ZeroDivisionError):
            sharded.forward_backward(**make_batch())


@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize("precision", ["bf16 weights", "autocast"])
def test_half_precision_over_256_micro_batches_is_within_twice_the_unsplit_error(how, precision):
    config = {"num_hidden_layers": 2, "tie_word_embeddings": True}
    unsplit = tiny_model("llama", **config).to(torch.bfloat16)
    exact = copy.deepcopy(unsplit).float()
    unsplit = unsplit.float() if precision == "autocast" else unsplit
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"], micro_batch_size=1)
    ids, prompt = make_batch((4,) * 256)["input_ids"], make_prompt(exact).detach().bfloat16().float().requires_grad_()
    cast = torch.autocast("cpu", torch.bfloat16) if precision == "autocast" else nullcontext()

    def gradients_of(model, context):
        embeds = model.get_input_embeddings()(ids)
        embeds = torch.cat([prompt.expand(len(ids), -1, -1).to(embeds.dtype), embeds], 1)
        with context:
            loss = model(inputs_embeds=embeds, labels=torch.nn.functional.pad(ids, (len(prompt), 0), value=-100)).loss
        loss.backward()
        return take_gradients(model, prompt=prompt)

    expected, whole = gradients_of(exact, nullcontext()), gradients_of(unsplit, cast)
    batch = {"input_ids": ids, "labels": ids, "prompt_embeds": prompt}
    with sharded.profile() as profile, cast:
        loss = sharded(**batch).loss if how == "connected" else sharded.forward_backward(**batch)
    if how == "connected":
        loss.backward()
    assert "257 micro-batches" in str(profile)
    found = take_gradients(sharded, prompt=prompt)
    for name, wanted in expected.items():
        assert found[name].dtype == whole[name].dtype
        assert (found[name] - wanted).norm() <= 2 * (whole[name] - wanted).norm(), name
