"""Rows laid end to end give each row's own result, and a model for which they would not is never packed."""

import copy
import math

import pytest

from shardpipe import FastPaths, ShardedModel
from tests import layouts
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone, sharded_pair, with_embeds
from tests.tiny_models import CORE_TYPES, tiny_model

PACKS = [layouts.one_pack, layouts.two_packs]
WITH_WINDOWS = {"mistral", "gemma2", "gemma3_text", "gpt_oss"}  # Of 4 tokens, in the tiny models.
NEVER_PACKED = {"bloom", "qwen3_next"}


def is_packed(layout):
    return any(piece.packed for piece in layout.micro_batches)


@pytest.mark.parametrize("model_type", CORE_TYPES)
def test_each_type_is_packed_exactly_or_not_at_all(model_type):
    sharded, unsplit = sharded_pair(model_type, fast_paths=FastPaths(share_prompt=model_type != "qwen3_next"))
    with layouts.forced(layouts.two_packs) as used:
        assert_exact(sharded, unsplit, {**make_batch(side="left"), "prompt_embeds": make_prompt(unsplit)})
    assert is_packed(used[-1]) == (model_type not in WITH_WINDOWS | NEVER_PACKED)


@pytest.mark.parametrize("packs", PACKS)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("prompt_length", [0, 3])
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
    assert sum(piece.shape[1] for piece in used[-1].micro_batches) == (3 + 6) + 5 + 1 + 3


@pytest.mark.parametrize(
    ("model_type", "window"), [("mistral", "sliding_window"), ("gpt_neo", "window_size"), ("gemma2", "sliding_window")]
)
def test_a_window_is_found_though_short_trials_do_not_reach_it(model_type, window):
    """GPT-Neo counts its window in slots, so it would hide the prompt from the last rows of a pack."""
    sharded, unsplit = sharded_pair(model_type, config={window: 20})
    for lengths, packs in (((3, 4), True), ((9, 3, 12, 7, 6), False), ((30, 4), False)):
        with layouts.forced(layouts.one_pack) as used:
            assert_exact(sharded, unsplit, {**make_batch(lengths), "prompt_embeds": make_prompt(unsplit)})
        assert is_packed(used[-1]) == packs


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


@pytest.mark.parametrize("cause", ["an overflow in fp16", "NaN in the inputs"])
def test_a_row_that_is_not_finite_spoils_no_other(cause):
    unsplit, batch = tiny_model("gpt2"), make_batch(labelled=1)
    if cause == "NaN in the inputs":
        batch = with_embeds(unsplit, batch)
        batch["inputs_embeds"].data[1, 0] = math.nan
    else:
        batch["input_ids"][1, 0] = 0
        unsplit.transformer.wte = copy.deepcopy(unsplit.half().transformer.wte)
        unsplit.transformer.wte.weight.data[0] = math.inf
    losses = ShardedModel(unsplit, stages=["cpu", "cpu"]).score(**batch).row_losses
    assert losses.isfinite().tolist() == [True, False, True, True, True]
