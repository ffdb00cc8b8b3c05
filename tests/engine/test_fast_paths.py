"""Each fast path removes the work that it claims to, and changes no result."""

import copy
import dataclasses

import pytest
import torch

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from tests import layouts
from tests.cases import each_value
from tests.forests import count_tokens
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
    with_embeds,
)
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("switch", [field.name for field in dataclasses.fields(FastPaths)])
def test_each_switch_keeps_the_result(switch):
    sharded, unsplit = sharded_pair("gemma2", fast_paths=FastPaths(**{switch: False}))
    assert_exact(sharded, unsplit, {**make_batch(side="left"), "prompt_embeds": make_prompt(unsplit)})


def test_the_prompt_is_computed_once_and_rows_end_at_their_last_label():
    sharded, unsplit = sharded_pair("llama")
    shapes = count_tokens(sharded)
    batch = make_batch((4, 9, 3, 8), "left", extra_pads=5, labelled=1)
    sharded.forward_backward(**batch, prompt_embeds=make_prompt(unsplit, 20), micro_batch_size=2)
    assert shapes == [(1, 20), (2, 8), (2, 3)]


def test_a_model_that_cannot_share_says_so():
    sharded, unsplit = sharded_pair("jamba")
    shapes = count_tokens(sharded)
    with pytest.warns(SlowPathWarning, match="computed for each row"):
        sharded.score(**make_batch((4, 4), labelled=1), prompt_embeds=make_prompt(unsplit, 5), micro_batch_size=2)
    assert shapes == [(2, 8)]


@pytest.mark.parametrize("as_embeds", [False, True])
@pytest.mark.parametrize("prompt_length", [0, 3])
def test_score_computes_a_common_start_once(as_embeds, prompt_length):
    sharded, unsplit = sharded_pair("mistral")
    shapes = count_tokens(sharded)
    batch = make_batch((12, 10, 12), labelled=1)
    batch["input_ids"][:, :7] = batch["input_ids"][0, :7]
    batch["labels"][:, :4] = batch["labels"][0, :4]
    batch = with_embeds(unsplit, batch) if as_embeds else batch
    batch["prompt_embeds"] = make_prompt(unsplit, prompt_length) if prompt_length else None
    expected = rows_alone(unsplit, **batch)
    first, second = (sharded.score(**batch, micro_batch_size=3) for _ in range(2))
    assert shapes[:2] == [(1, prompt_length + 7), (3, 4)]
    assert_close(first.token_losses, expected.token_losses)
    assert torch.equal(first.token_losses, second.token_losses)
    custom = sharded.score(**batch, loss_fn=lambda out, rows: out.logits.square().sum((1, 2)))
    assert_close(custom.row_losses, expected.logits.square().sum((1, 2)))
    with torch.no_grad():
        assert_close(sharded(**batch).logits, expected.logits)


def test_identical_rows_and_a_row_that_starts_another():
    sharded, unsplit = sharded_pair("gpt2")
    batch = make_batch((8, 8, 3))
    batch["input_ids"][:] = batch["input_ids"][0]
    assert_exact(sharded, unsplit, batch)


@pytest.fixture
def chunks_of_three():
    with layouts.forced(layouts.chunks_of_three):
        yield


@each_value(model_type=["gpt2", "gemma2", "bloom", "gpt_oss"], recompute=[False, True])
def test_token_chunks_are_exact(chunks_of_three, model_type, recompute):
    sharded, unsplit = sharded_pair(model_type, ["cpu"] * 3, recompute=recompute)
    assert_exact(sharded, unsplit, with_embeds(unsplit, make_batch((14,))))
    assert_exact(sharded, unsplit, {**make_batch((11, 4, 8), "left"), "prompt_embeds": make_prompt(unsplit, 4)})


@pytest.mark.parametrize("lengths", [(11,), (11, 4, 8)])
def test_loss_fn_sees_whole_rows_under_token_chunks(chunks_of_three, lengths):
    sharded, unsplit = sharded_pair("llama")
    prompt = make_prompt(unsplit, 4)
    batch = {**make_batch(lengths, "left"), "prompt_embeds": prompt}
    rows_alone(unsplit, **batch).logits.cumsum(1).square().sum((1, 2)).mean().backward()
    expected = take_gradients(unsplit, prompt=prompt)
    sharded.forward_backward(**batch, loss_fn=lambda out, rows: out.logits.cumsum(1).square().sum((1, 2)))
    assert_same_gradients(take_gradients(sharded, prompt=prompt), expected)


def test_backward_stops_at_the_first_stage_with_something_to_train():
    sharded, _ = sharded_pair("llama", ["cpu"] * 3)
    sharded.requires_grad_(False).lm_head.requires_grad_(True)
    needs_gradient = []
    sharded.stages[-1].register_forward_hook(lambda _, args, output: needs_gradient.append(output.requires_grad))
    sharded.forward_backward(**make_batch())
    assert needs_gradient and not any(needs_gradient)
    assert list(take_gradients(sharded)) == ["lm_head.weight"]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8},
    ],
)
def test_rope_that_depends_on_the_length_of_a_call(rope):
    rope = {**rope, "rope_theta": 100.0, "original_max_position_embeddings": 8}
    fresh = tiny_model("llama", rope_parameters=rope, max_position_embeddings=8)
    sharded = ShardedModel(copy.deepcopy(fresh), stages=["cpu", "cpu"])
    batch = make_batch((14, 5, 11, 11), "left")
    # Dynamic RoPE remembers its longest call, so each row gets a model that has seen none.
    alone = [rows_alone(copy.deepcopy(fresh), **{k: x[row, None] for k, x in batch.items()}) for row in range(4)]
    for _ in range(2):
        assert_close(sharded.score(**batch).token_losses, torch.cat([each.token_losses for each in alone]))
    sharded.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(SlowPathWarning):
        assert_close(sharded(**batch).logits, torch.cat([each.logits for each in alone]))


def test_changes_to_the_model_are_seen_by_the_next_call():
    sharded, unsplit = sharded_pair("gemma2")
    assert_exact(sharded, unsplit, make_batch())
    for model in (sharded, unsplit):
        model.config.final_logit_softcapping = 0.5
    assert_exact(sharded, unsplit, make_batch())
    head = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh())
    sharded.lm_head, unsplit.lm_head = head, copy.deepcopy(head)
    assert_exact(sharded, unsplit, {**make_batch(), "prompt_embeds": make_prompt(unsplit)})


@pytest.mark.parametrize(("replay", "tables"), [(True, 4), (False, 10)])
def test_rotary_tables_are_made_once_for_each_run_of_equal_shapes(monkeypatch, replay, tables):
    sharded, unsplit = sharded_pair("llama", fast_paths=FastPaths(replay=replay), recompute=True)
    batch = make_batch((8, 8, 8, 5, 5), labelled=1)
    rotary, calls = type(unsplit.model.rotary_emb), []
    forward = rotary.forward
    monkeypatch.setattr(rotary, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    assert_exact(sharded, unsplit, batch, micro_batch_size=1)
    calls.clear()
    sharded.forward_backward(**batch, micro_batch_size=1)
    assert len(calls) == tables


def test_a_forward_patched_after_sharding_is_not_skipped():
    sharded, unsplit = sharded_pair("llama")
    for head in (sharded.lm_head, unsplit.lm_head):
        head.forward = lambda x, forward=head.forward: 2 * forward(x)
    assert_exact(sharded, unsplit, make_batch())


def test_rows_past_the_keys_that_a_model_keeps_run_whole():
    sharded, unsplit = sharded_pair("doge", config={"keep_window_size": 12})
    assert_exact(sharded, unsplit, {**make_batch((40, 17, 1, 33)), "prompt_embeds": make_prompt(unsplit, 9)})


def test_a_half_precision_prompt_gradient_does_not_decay_with_the_micro_batches():
    sharded, unsplit = sharded_pair("llama", ["cpu"], config={"num_hidden_layers": 1})
    ids, prompt = torch.tensor([[5, 6]]), make_prompt(unsplit)
    batch = {"input_ids": ids, "labels": torch.tensor([[-100, 7]])}
    (expected,) = torch.autograd.grad(rows_alone(unsplit, **batch, prompt_embeds=prompt).loss, prompt)
    sharded.fast_paths = FastPaths(share_prefix=False)  # Or the equal rows would be computed once.
    many = {name: x.expand(400, -1) for name, x in batch.items()}
    sharded.to(torch.bfloat16).requires_grad_(False).forward_backward(**many, prompt_embeds=prompt, micro_batch_size=1)
    assert (prompt.grad - expected).norm() < 0.03 * expected.norm()  # A few of bf16's roundings, of 0.4% each.


def test_half_precision_hides_no_fault_from_the_probes():
    sharded = ShardedModel(tiny_model("blenderbot-small").bfloat16(), stages=["cpu", "cpu"])
    with pytest.warns(SlowPathWarning) as caught:
        sharded.lm_head.register_forward_hook(lambda *_: None)
        sharded(**make_batch(side="left"))
    assert any("run apart" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("model_type", ["xglm", "starcoder2"])
def test_dropout_in_the_models_own_forward(model_type):
    rates = {"dropout": 0.1} if model_type == "xglm" else {"embedding_dropout": 0.1}
    sharded, unsplit = sharded_pair(model_type, config=rates)
    batch = {**make_batch(side="left"), "row_seeds": torch.arange(5)}
    whole = ShardedModel(unsplit.train(), stages=["cpu"])
    assert_close(sharded.train()(**batch, micro_batch_size=3).row_losses, whole.score(**batch).row_losses)


def test_inputs_embeds_that_lose_their_sharing_to_a_gradient_say_so():
    sharded, unsplit = sharded_pair("llama")
    batch = make_batch((30,) * 6)
    batch["input_ids"][:, :25] = batch["input_ids"][0, :25]
    with pytest.warns(SlowPathWarning, match="computed for each of them, because `inputs_embeds` need a gradient"):
        sharded.forward_backward(**with_embeds(unsplit, batch))
