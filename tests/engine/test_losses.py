"""The Loss scale, Shapes and Padding faults, and what the calls return."""

import pytest
import torch
from torch.nn import functional

from shardpipe import DirectPathWarning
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


@pytest.fixture(scope="module")
def gpt2():
    return sharded_pair("gpt2", ["cpu"] * 3)


def batch_with_label_counts(*counts):
    batch = make_batch([13] * len(counts), labelled=1)
    for row, count in enumerate(counts):
        batch["labels"][row, : 13 - count] = -100
    return batch


@pytest.mark.parametrize("micro_batch_size", [1, 2, 3, 4])
def test_the_loss_is_divided_by_the_whole_batchs_labels(gpt2, micro_batch_size):
    assert_exact(*gpt2, batch_with_label_counts(1, 2, 7, 12), micro_batch_size=micro_batch_size)


def test_a_micro_batch_with_no_label_adds_nothing(gpt2):
    assert_exact(*gpt2, batch_with_label_counts(0, 5, 0), micro_batch_size=1)


def test_two_calls_add_up(gpt2):
    sharded, _ = gpt2
    sharded.forward_backward(**make_batch())
    once = take_gradients(sharded)
    sharded.forward_backward(**make_batch())
    held = sharded.lm_head.weight.grad
    sharded.forward_backward(**make_batch())
    assert sharded.lm_head.weight.grad is held
    assert_same_gradients(take_gradients(sharded), {name: 2 * grad for name, grad in once.items()})


def test_num_items_in_batch_divides_and_lets_a_batch_have_no_label(gpt2):
    sharded, unsplit = gpt2
    batch = make_batch()
    expected = rows_alone(unsplit, **batch).token_losses.sum() / 100
    expected.backward()
    assert_close(sharded.forward_backward(**batch, num_items_in_batch=torch.tensor(100)).loss, expected)
    empty = {**batch_with_label_counts(0, 0), "num_items_in_batch": 100}
    assert sharded.forward_backward(**empty).loss == 0
    for return_logits in (True, False):
        loss = sharded(**empty, return_logits=return_logits).loss
        loss.backward()
        assert loss == 0
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


def test_the_loss_is_transformers_for_right_padding(gpt2):
    sharded, unsplit = gpt2
    batch = make_batch()
    batch["labels"][batch["attention_mask"] == 0] = -100
    assert_close(sharded(**batch).loss, unsplit(**batch).loss)


@pytest.mark.parametrize("rows", [1, 2, 7, 8])
def test_any_number_of_rows(gpt2, rows):
    assert_exact(*gpt2, make_batch(list(range(4, 4 + rows))), micro_batch_size=3)


def test_lengths_change_from_call_to_call(gpt2):
    for length in (8, 13, 1, 8):
        assert_exact(*gpt2, {**make_batch((length, length)), "prompt_embeds": make_prompt(gpt2[1], length)})


@pytest.mark.parametrize("side", ["right", "left"])
def test_position_ids_of_one_row_serve_all(gpt2, side):
    assert_exact(*gpt2, {**make_batch(side=side), "position_ids": torch.arange(5, 17)[None]}, micro_batch_size=2)


@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])  # Learned positions; a sliding window of 4.
def test_padding_changes_nothing(model_type):
    sharded, unsplit = sharded_pair(model_type)
    for side, extra_pads in (("right", 0), ("right", 20), ("left", 0), ("left", 20)):
        batch = make_batch((9, 2, 6), side, extra_pads)
        assert_exact(sharded, unsplit, batch)
        assert_exact(sharded, unsplit, {**batch, "prompt_embeds": make_prompt(unsplit)})


@pytest.mark.parametrize("direct", [False, True])
def test_what_lies_under_padding_is_never_read(direct):
    sharded, unsplit = sharded_pair("gpt2")
    if direct:
        sharded.transformer.ln_f.register_forward_hook(lambda *_: None)
    batch = make_batch((5, 9), extra_pads=95)  # Wider than the position table.
    embedded = with_embeds(unsplit, batch)
    is_pad = batch["attention_mask"] == 0
    batch["input_ids"][is_pad] = -1
    embedded["inputs_embeds"].data[is_pad] = torch.nan
    with pytest.warns(DirectPathWarning) if direct else torch.enable_grad():
        assert_exact(sharded, unsplit, batch)
    assert_exact(sharded, unsplit, embedded)


def test_a_row_of_padding_alone_gives_zeros(gpt2):
    sharded, unsplit = gpt2
    batch = make_batch((6, 4))
    expected = rows_alone(unsplit, **{name: x[:1] for name, x in batch.items()})
    batch["attention_mask"][1] = 0
    out = sharded(**batch)
    assert not out.logits[1].any()
    assert_close(out.loss, expected.loss)
    assert sharded.score(**batch).row_counts.tolist() == [expected.row_counts[0], 0]


@pytest.mark.parametrize("keep", [3, 50, torch.tensor([7, 0, -1])])
@pytest.mark.parametrize("side", ["right", "left"])
def test_logits_to_keep_counts_the_callers_columns(gpt2, keep, side):
    sharded, unsplit = gpt2
    batch = {**make_batch(side=side), "prompt_embeds": make_prompt(unsplit)}
    expected = rows_alone(unsplit, **batch)
    wanted = expected.logits[:, keep] if isinstance(keep, torch.Tensor) else expected.logits[:, -keep:]
    out = sharded(**batch, logits_to_keep=keep)
    direct = sharded(**batch, logits_to_keep=keep, use_cache=True)
    for each in (out, direct):
        assert_close(each.logits, wanted)
        assert_close(each.loss, expected.loss)


@pytest.mark.parametrize("direct", [{}, {"use_cache": True}], ids=["pipelined", "direct"])
def test_one_kept_column_is_each_rows_last_token(gpt2, direct):
    sharded, unsplit = gpt2
    batch = {**make_batch(extra_pads=1), "labels": None, "prompt_embeds": make_prompt(unsplit)}
    expected = rows_alone(unsplit, **batch).logits[torch.arange(5), batch["attention_mask"].sum(1) - 1]
    assert_close(sharded(**batch, **direct, logits_to_keep=1).logits[:, 0], expected)
    result = sharded.score(**batch, **direct, logits_to_keep=1, loss_fn=lambda out, rows: out.logits[:, -1, 7])
    assert_close(result.row_losses, expected[:, 7])


def test_a_loss_fn_is_refused_a_row_that_has_no_token_in_the_last_columns(gpt2):
    with pytest.raises(ValueError, match="row 1 has only padding in the last 4 columns"):
        gpt2[0].score(**make_batch(), logits_to_keep=4, loss_fn=lambda out, rows: out.logits[:, -1, 7])


@pytest.mark.parametrize("lengths", [(9,), (9, 3, 12)])
def test_a_prompt_after_every_label_has_a_gradient_of_zero(lengths):
    sharded, unsplit = sharded_pair("gpt2")
    sharded.requires_grad_(False)
    batch, prompt = make_batch(lengths), make_prompt(unsplit)
    given = batch | {"prompt_embeds": prompt, "prompt_at": torch.tensor(lengths)}
    assert_close(sharded.forward_backward(**given).loss, rows_alone(unsplit, **batch).loss)
    assert torch.equal(prompt.grad, torch.zeros_like(prompt))
    for return_logits in (True, False):
        (gradient,) = torch.autograd.grad(sharded(**given, return_logits=return_logits).loss, prompt)
        assert not gradient.any()


def test_without_logits_the_fused_loss_is_still_connected(gpt2):
    sharded, unsplit = gpt2
    prompt, weights = make_prompt(unsplit), torch.arange(5.0)
    batch = {**make_batch(), "prompt_embeds": prompt}
    (rows_alone(unsplit, **batch).row_losses @ weights).backward()
    expected = take_gradients(unsplit, prompt=prompt)
    out = sharded(**batch, return_logits=False)
    assert out.logits is None
    (out.row_losses @ weights).backward()
    assert_same_gradients(take_gradients(sharded, prompt=prompt), expected)


@pytest.mark.parametrize("return_logits", [True, False])
def test_double_backward(return_logits):
    sharded, unsplit = sharded_pair("llama", config={"attn_implementation": "eager"})
    prompt = make_prompt(unsplit)
    batch = {**make_batch(), "prompt_embeds": prompt}
    results = []
    for loss in (sharded(**batch, return_logits=return_logits).loss, rows_alone(unsplit, **batch).loss):
        (grad,) = torch.autograd.grad(loss, prompt, create_graph=True)
        results += torch.autograd.grad(grad.square().sum(), prompt)
    assert_close(*results)


def test_the_loss_has_a_gradient_to_the_logits_returned(gpt2):
    sharded, unsplit = gpt2
    batch = make_batch((6, 6))
    out, expected = sharded(**batch), unsplit(**batch)
    assert_close(*torch.autograd.grad(out.loss, out.logits), *torch.autograd.grad(expected.loss, expected.logits))


def test_non_leaf_inputs_get_their_gradient_once(gpt2):
    sharded, unsplit = gpt2
    batch = make_batch()
    one_hot = functional.one_hot(batch.pop("input_ids"), 128).float().requires_grad_()
    table, arrivals = unsplit.get_input_embeddings().weight.detach(), []
    rows_alone(unsplit, inputs_embeds=one_hot @ table, **batch).loss.backward()
    expected = take_gradients(unsplit, one_hot=one_hot)
    embeds = one_hot @ table
    embeds.register_hook(arrivals.append)
    sharded.forward_backward(inputs_embeds=embeds, **batch, micro_batch_size=1)
    assert len(arrivals) == 1
    assert_same_gradients(take_gradients(sharded, one_hot=one_hot), expected)


@pytest.mark.parametrize("side", ["right", "left"])
def test_loss_fn_sees_the_callers_rows_and_columns(gpt2, side):
    sharded, unsplit = gpt2
    prompt, weights = make_prompt(unsplit), torch.randn(5, 12, 128, generator=torch.Generator().manual_seed(0))
    batch = {**make_batch(side=side), "prompt_embeds": prompt}
    weights.requires_grad_()
    row_losses = (rows_alone(unsplit, **batch).logits * weights).square().sum((1, 2))
    row_losses.mean().backward()
    expected = take_gradients(unsplit, prompt=prompt, weights=weights)

    def loss_fn(out, rows):
        return (out.logits * weights[rows]).square().sum((1, 2))

    for call in (sharded.score, sharded.forward_backward):
        result = call(**batch, loss_fn=loss_fn, micro_batch_size=2)
        assert_close(result.row_losses, row_losses)
        assert_close(result.loss, row_losses.mean())
        assert result.token_losses is None and result.row_counts.tolist() == [1] * 5
    assert_same_gradients(take_gradients(sharded, prompt=prompt, weights=weights), expected)


def test_results_are_detached_fp32():
    sharded, _ = sharded_pair("llama")
    prompt = make_prompt(sharded)
    result = sharded.to(torch.bfloat16).forward_backward(**make_batch(), prompt_embeds=prompt)
    assert {x.dtype for x in (result.loss, result.row_losses, result.token_losses, prompt.grad)} == {torch.float32}
    assert result.row_counts.dtype == torch.int64 and not result.loss.requires_grad
