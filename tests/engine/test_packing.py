"""Rows laid end to end give each row's own result, and a model for which they would not is never packed."""

import math
from contextlib import ExitStack

import pytest
import torch

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from tests import layouts
from tests.keyed_rows import RATES, assert_batch_equals_rows, with_dropout
from tests.looking import BACKWARDS, activations_alone, backward_by, changed_alone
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
from tests.tiny_models import NEVER_PACKED, tiny_model

PACKS = [layouts.one_pack, layouts.two_packs]


def is_packed(layout):
    return any(micro_batch.is_pack for micro_batch in layout.micro_batches)


@pytest.mark.parametrize("packs", PACKS)
@pytest.mark.parametrize(("recompute", "prompt_length"), [(False, 0), (True, 3)])
def test_gradients_reach_the_prompt_the_inputs_and_the_weights(packs, recompute, prompt_length):
    sharded, unsplit = sharded_pair("gptj", ["cpu"] * 3, recompute=recompute)
    batch = with_embeds(unsplit, make_batch((9, 1, 12, 2, 6), extra_pads=2))
    with layouts.forced(packs) as used:
        assert_exact(sharded, unsplit, batch | ({"prompt_embeds": make_prompt(unsplit)} if prompt_length else {}))
    assert is_packed(used[-1])


@pytest.mark.parametrize("packs", PACKS)
def test_score_packs_rows_after_their_common_start(packs):
    sharded, unsplit = sharded_pair("llama")
    batch = {**make_batch((12, 8, 10), labelled=1), "prompt_embeds": make_prompt(unsplit)}
    batch["input_ids"][:, :6] = batch["input_ids"][0, :6]
    batch["labels"][:, :3] = batch["labels"][0, :3]
    with layouts.forced(packs) as used:
        assert_close(sharded.score(**batch).token_losses, rows_alone(unsplit, **batch).token_losses)
    assert sum(micro_batch.shape[1] for micro_batch in used[-1].micro_batches) == (3 + 6) + 5 + 1 + 3


@pytest.mark.parametrize(
    ("model_type", "window"),
    [("mistral", "sliding_window"), ("gemma2", "sliding_window"), ("llama4_text", "attention_chunk_size")],
)
def test_a_window_that_short_trials_do_not_reach_holds_in_a_pack(model_type, window):
    sharded, unsplit = sharded_pair(model_type, config={window: 20})
    with layouts.forced(layouts.two_packs) as used:
        assert_exact(sharded, unsplit, {**make_batch((30, 4, 45, 26)), "prompt_embeds": make_prompt(unsplit)})
    assert is_packed(used[-1])


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("gpt_neo", {"window_size": 20}), ("llama4_text", {"floor_scale": 20, "no_rope_layers": [0, 1, 0, 1]})],
)
def test_a_model_that_counts_in_slots_is_packed_only_below_the_count_that_matters(model_type, config):
    """GPT-Neo's window would hide the prompt from a pack's last rows, and Llama 4 would scale their queries."""
    sharded, unsplit = sharded_pair(model_type, config=config)
    for lengths in ((3, 4), (9, 3, 12, 7, 6), (30, 4)):
        with layouts.forced(layouts.one_pack) as used:
            assert_exact(sharded, unsplit, {**make_batch(lengths), "prompt_embeds": make_prompt(unsplit)})
        assert all(micro_batch.keys <= 16 for micro_batch in used[-1].micro_batches if micro_batch.is_pack)
        assert is_packed(used[-1]) or lengths != (3, 4)


@pytest.mark.filterwarnings("ignore:the prompt is computed for each row")
@pytest.mark.parametrize("model_type", sorted(RATES.keys() - NEVER_PACKED))
def test_under_dropout_a_packed_row_gets_the_masks_that_it_gets_alone(model_type):
    whole, single = (with_dropout(model_type, 0.1, ["cpu"] * n, torch.float64, recompute=n > 1) for n in (2, 1))
    with layouts.forced(layouts.two_packs) as used:
        assert_batch_equals_rows(whole, single, seeded=True)
    assert sum(map(is_packed, used)) >= 2


@pytest.mark.parametrize(
    ("how", "layout"), [("forward_backward", layouts.two_packs), *((how, layouts.chunks_of_three) for how in BACKWARDS)]
)
def test_activations_and_their_gradients_are_captured_from_packs_and_chunks(how, layout):
    sharded, unsplit = sharded_pair("gpt2", recompute=True)
    batch = make_batch(side="left", labelled=0.2) | {"prompt_embeds": make_prompt(unsplit)}
    names = ["transformer.wte", "transformer.h.1.mlp", "transformer.h.3", "lm_head"]
    with layouts.forced(layout) as used, sharded.capture(*names, fn=lambda x, _: x.cumsum(1), grad=True) as acts:
        backward_by(sharded, how, batch)
    assert is_packed(used[-1]) or len(used[-1].micro_batches) > 5
    for found, expected in zip((acts, acts.grads), activations_alone(unsplit, names, batch), strict=True):
        for name in names:
            assert_close(found[name], expected[name].cumsum(1), name=name)


def test_an_intervention_gets_whole_rows_from_a_pack():
    (sharded, unsplit), name = sharded_pair("llama"), "model.layers.1"
    batch = make_batch(side="left") | {"prompt_embeds": make_prompt(unsplit)}

    def change(x, rows):
        return x + x.sum(1, keepdim=True) * rows[:, None, None] / 9

    with changed_alone(unsplit, name, change, batch):
        rows_alone(unsplit, **batch).loss.backward()
    with layouts.forced(layouts.two_packs) as used, sharded.intervene(name, change):
        sharded.forward_backward(**batch)
    assert is_packed(used[-1])
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


def test_packs_are_chosen_unasked_and_hold_no_padding():
    sharded, unsplit = sharded_pair("llama")
    shapes, batch = [], {**make_batch(labelled=1), "prompt_embeds": make_prompt(unsplit)}
    sharded.stages[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    sharded.forward_backward(**batch)
    assert shapes == [(1, 3 + 8 + 2 + 11 + 6 + 5)]
    sharded.fast_paths = FastPaths(pack=False)
    sharded.forward_backward(**batch)
    assert max(rows for rows, _ in shapes) > 1


def test_a_model_is_still_packed_after_its_weights_have_changed():
    sharded, unsplit = sharded_pair("llama")
    for model in (sharded, unsplit):
        model.lm_head.weight.data.mul_(1.5)
    with layouts.forced(layouts.one_pack) as used:
        assert_exact(sharded, unsplit, make_batch())
    assert is_packed(used[-1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("cause", ["a weight", "the inputs"])
def test_a_row_that_is_not_finite_spoils_no_other(cause, dtype):
    unsplit, batch = tiny_model("llama").to(dtype), make_batch(labelled=1)
    batch["input_ids"][:, :2], batch["input_ids"][2, 5] = 7, 0
    sharded = ShardedModel(unsplit, stages=["cpu", "cpu"])
    with layouts.forced(layouts.one_pack) as used:
        before = sharded.score(**batch).row_losses
        assert is_packed(used[-1])
        if cause == "a weight":
            unsplit.model.embed_tokens.weight.data[0] = math.inf
        else:
            batch = with_embeds(unsplit, batch)
            batch["inputs_embeds"].data[2, 5] = math.nan
        with pytest.warns(SlowPathWarning, match="not finite"):
            results = [call(**batch).row_losses for call in (sharded.score, sharded, sharded.forward_backward)]
    others = [0, 1, 3, 4]
    for losses in results:
        assert losses[2].isnan()
        assert_close(losses[others], before[others], 100 * torch.finfo(dtype).eps if dtype == torch.float32 else 0.02)
    assert cause == "a weight" or batch["inputs_embeds"].grad[others].isfinite().all()


@pytest.mark.parametrize(
    ("layout", "size"), [(layouts.single_rows, None), (layouts.one_pack, None), (None, None), (None, 8)]
)
def test_nor_a_shorter_row_that_it_starts_with(layout, size):
    sharded, unsplit = sharded_pair("llama")
    for model in (sharded, unsplit):
        model.model.embed_tokens.weight.data[0] = math.inf
    batch = make_batch((7, 4, 7, 2, 4), labelled=1) | {"prompt_embeds": make_prompt(unsplit)}
    batch["input_ids"][:] = torch.tensor([3, 4, 5, 6, 7, 0, 9])
    batch["labels"][3, 1] = -100  # So that this row needs only the prompt.
    expected = rows_alone(unsplit, **batch).row_losses
    with layouts.forced(layout) if layout else ExitStack(), pytest.warns(SlowPathWarning, match="not finite"):
        results = [call(**batch, micro_batch_size=size) for call in (sharded.score, sharded, sharded.forward_backward)]
    for result in results:
        assert result.row_losses[[0, 2]].isnan().all()
        assert_close(result.row_losses[[1, 3, 4]], expected[[1, 3, 4]])


def test_nor_does_a_row_whose_gradient_alone_is_not_finite():
    sharded, unsplit = sharded_pair("llama")
    batch, others = with_embeds(unsplit, make_batch(labelled=1)), [0, 1, 3, 4]
    (expected,) = torch.autograd.grad(rows_alone(unsplit, **batch).row_losses.sqrt().mean(), batch["inputs_embeds"])
    with layouts.forced(layouts.one_pack), pytest.warns(SlowPathWarning, match="not finite"):
        sharded.forward_backward(**batch, loss_fn=lambda out, rows: (out.token_losses.sum(1) * (rows != 2)).sqrt())
    assert_close(batch["inputs_embeds"].grad[others], expected[others])


@pytest.mark.filterwarnings("ignore::shardpipe.SlowPathWarning")
@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize("by_row", ["inputs_embeds", "capture", "intervene"])
def test_a_nan_that_arises_in_backward_stays_in_its_row(by_row, how):
    sharded, unsplit = sharded_pair("llama")
    batch, others = make_batch(labelled=1), [0, 1, 3, 4]
    batch = with_embeds(unsplit, batch) if by_row == "inputs_embeds" else batch

    def gradient(weight):
        weights, steer = torch.tensor([1, 1, weight, 1, 1]), torch.zeros(5, 1, 64, requires_grad=True)
        with layouts.forced(layouts.one_pack), ExitStack() as stack:
            if by_row == "capture":
                seen = stack.enter_context(sharded.capture("layers.1", grad=True))
            elif by_row == "intervene":
                stack.enter_context(sharded.intervene("layers.1", lambda x, rows: x + steer[rows]))
            if how == "connected":
                (sharded(**batch).row_losses @ weights).backward()
            else:
                sharded.forward_backward(**batch, loss_fn=lambda out, rows: out.token_losses.sum(1) * weights[rows])
        if by_row == "capture":
            return seen.grads["model.layers.1"]
        return take_gradients(sharded, x=batch.get("inputs_embeds", steer))["x"]

    expected, found = gradient(1.0), gradient(math.nan)
    assert found[2].isnan().any()
    assert_close(found[others], expected[others])
