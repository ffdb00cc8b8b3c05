"""Your own loss: token losses without logits, groups, and logits a few rows at a time."""

import copy
import dataclasses
import random

import pytest
import torch
from torch.utils._pytree import tree_map
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardpipe import DirectPathWarning, ShardedModel
from shardpipe.engine.readouts.head import ModelHead
from tests import layouts
from tests.adapted import adapted_pair
from tests.forests import grown_rows, padded
from tests.oracle import assert_close, assert_same_gradients, make_batch, rows_alone, sharded_pair, take_gradients


@pytest.fixture
def logit_rows(monkeypatch):
    """For each time that the head makes logits, at how many positions."""
    counts, whole_logits = [], ModelHead.whole_logits
    monkeypatch.setattr(ModelHead, "whole_logits", lambda head, x: counts.append(len(x)) or whole_logits(head, x))
    return counts


def pairs():
    """Six prompts with a chosen and a rejected answer each: rows `i` and `i + 6`."""
    rng = random.Random(0)
    rows = sorted(grown_rows(rng, [(6, range(20, 40)), (2, range(3, 30))]))
    batch = padded(rng, rows[::2] + rows[1::2])
    return batch | {"labels": batch["input_ids"]}, torch.arange(12) % 6


def preference(token_losses):
    chosen, rejected = token_losses.sum(1).view(-1, 2).T
    return torch.nn.functional.softplus((chosen - rejected) / 50).repeat_interleave(2)


@pytest.mark.parametrize("path", ["chosen", "one row a micro-batch", "chunks", "direct"])
def test_a_group_reaches_one_call_in_order_and_no_logits_are_made(logit_rows, path):
    (sharded, unsplit), (batch, groups), calls = sharded_pair("llama"), pairs(), []
    order = groups.argsort(stable=True)
    expected = preference(rows_alone(unsplit, **batch).token_losses[order])
    expected.mean().backward()

    def loss_fn(out, rows):
        calls.append(rows.tolist())
        return preference(out.token_losses)

    contexts = {"chunks": layouts.forced(layouts.chunks_of_three), "direct": pytest.warns(DirectPathWarning)}
    options = {"one row a micro-batch": {"micro_batch_size": 1}, "direct": {"output_hidden_states": True}}
    with contexts.get(path, torch.enable_grad()):
        result = sharded.forward_backward(**batch, loss_fn=loss_fn, groups=groups, **options.get(path, {}))
    assert_close(result.row_losses[order], expected)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    assert all(rows[1::2] == [row + 6 for row in rows[::2]] for rows in calls)
    assert (len(calls) == 1) == (path == "direct") and not logit_rows


@pytest.mark.parametrize("return_logits", [False, True])
def test_the_models_output_has_differentiable_token_losses(logit_rows, return_logits):
    (sharded, unsplit), (batch, _) = sharded_pair("gemma2"), pairs()
    weights, expected = torch.randn(batch["labels"].shape), rows_alone(unsplit, **batch).token_losses
    out = sharded(**batch, return_logits=return_logits)
    assert_close(out.token_losses, expected)
    for losses in (out.token_losses, expected):
        (losses * weights).sum().backward()
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    assert bool(logit_rows) == return_logits and "token_losses" not in out


def test_padding_does_not_multiply_the_logits_that_loss_fn_gets_at_once():
    (sharded, unsplit), shapes = sharded_pair("llama"), []
    batch = make_batch((8,) * 32, extra_pads=504)

    def loss_fn(out, _rows):
        shapes.append(tuple(out.logits.shape[:2]))
        return out.logits.square().sum((1, 2))

    assert_close(
        sharded.score(**batch, loss_fn=loss_fn).row_losses, rows_alone(unsplit, **batch).logits.square().sum((1, 2))
    )
    assert shapes == [(1, 512)] * 32


def test_what_is_first_read_under_no_grad_or_autocast_is_still_the_calls():
    (sharded, unsplit), batch = sharded_pair("llama"), make_batch()

    def losses(out, _rows=None):
        with torch.no_grad(), torch.autocast("cpu"):
            weights = out.logits.std((1, 2)) + out.token_losses.sum(1)
        return weights * (out.logits.square().mean((1, 2)) + out.token_losses.sum(1))

    losses(rows_alone(unsplit, **batch)).mean().backward()
    sharded.forward_backward(**batch, loss_fn=losses)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


def test_logits_are_those_of_the_adapter_that_was_on_for_the_call():
    (sharded, unsplit), batch = adapted_pair("lora on both ends", "adapter first", ["cpu"]), make_batch()

    def loss_fn(out, _rows):
        with sharded.disable_adapter():
            return out.logits.square().sum((1, 2))

    assert_close(
        sharded.score(**batch, loss_fn=loss_fn).row_losses, rows_alone(unsplit, **batch).logits.square().sum((1, 2))
    )


def test_the_output_still_reads_like_a_transformers_output():
    sharded, _ = sharded_pair("llama")

    def loss_fn(out, _rows):
        assert out[0] is out["logits"] is out.to_tuple()[0] is out.logits and list(out.keys()) == ["logits"]
        assert out.loss is None and out.hidden_states is None and out.token_losses is None
        assert not hasattr(out, "logit")
        return out.logits.sum((1, 2))

    sharded.score(make_batch()["input_ids"], loss_fn=loss_fn)


def with_item(out):
    out["logits"] = 1 * out["logits"]
    return out


@pytest.mark.parametrize(
    "read",
    [
        lambda out: (out if isinstance(out, CausalLMOutputWithPast) else None).get("logits"),
        lambda out: next(iter(out.values())),
        lambda out: {**out}["logits"],
        lambda out: dataclasses.replace(out, loss=None)[0],
        lambda out: type(out)({name: x.float() for name, x in out.items()}).logits,  # As accelerate does.
        lambda out: tree_map(torch.clone, out).logits,
        lambda out: copy.copy(out).logits,
        lambda out: with_item(out).logits,
    ],
)
def test_tools_for_transformers_outputs_take_it(read):
    (sharded, unsplit), batch = sharded_pair("llama"), make_batch()
    result = sharded.score(**batch, loss_fn=lambda out, _: read(out).square().sum((1, 2)))
    assert_close(result.row_losses, rows_alone(unsplit, **batch).logits.square().sum((1, 2)))


def test_hand_built_stages_keep_groups_together():
    layer, x, groups = torch.nn.Linear(3, 1), torch.randn(6, 3, requires_grad=True), torch.tensor([5, 2, 5, 9, 2, 9])
    (expected,) = torch.autograd.grad((layer(x)[:, 0] * layer(x)[[2, 4, 0, 5, 1, 3], 0]).mean(), x)
    sharded = ShardedModel(stages=[("cpu", layer), ("cpu", torch.nn.Identity())], micro_batch_size=3)
    sharded.forward_backward(x, loss_fn=lambda out, _: out.prod().expand(2), groups=groups)
    assert_close(x.grad, expected)


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        (torch.zeros(4, dtype=torch.long), ValueError, "row 4 has no entry"),
        (torch.zeros(6, dtype=torch.long), ValueError, "there is no row 5"),
        (torch.zeros(5, 1, dtype=torch.long), ValueError, "row 0 does not get one integer"),
        (torch.zeros(5), TypeError, "`groups` must be a tensor of integers"),
        (torch.arange(5).numpy(), TypeError, "must be a tensor of integers, not ndarray"),
    ],
)
def test_bad_groups_are_refused(groups, error, message):
    sharded, _ = sharded_pair("llama")
    with pytest.raises(error, match=message):
        sharded.score(**make_batch(), loss_fn=lambda out, _: out.token_losses.sum(1), groups=groups)
    with pytest.raises(ValueError, match="pass a `loss_fn`"):
        sharded.score(**make_batch(), groups=groups)


@pytest.mark.parametrize("name", ["groups", "loss_fn", "grad_scaler"])
def test_a_keyword_of_another_call_names_that_call(name):
    with pytest.raises(TypeError, match=f"`{name}` is an argument of `forward_backward`"):
        sharded_pair("llama")[0](**make_batch(), **{name: 0})


def test_a_row_with_no_token_in_the_kept_columns_gives_zeros():
    (sharded, unsplit), batch = sharded_pair("llama"), make_batch((9, 3))
    kept = {"logits_to_keep": torch.tensor([5]), "micro_batch_size": 1}
    out = sharded.forward_backward(**batch, **kept, loss_fn=lambda out, rows: out.logits.square().sum((1, 2)))
    assert_close(out.row_losses, rows_alone(unsplit, **batch).logits[:, 5].square().sum(1))
