"""Rows that have starts in common get their own results, while those starts are computed once."""

import copy
import random
import warnings

import pytest
import torch

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from tests import layouts
from tests.cases import each_value
from tests.forests import count_tokens, distinct_tokens, grown_rows, padded, total
from tests.oracle import (
    assert_close,
    assert_exact,
    make_prompt,
    rows_alone,
    sharded_pair,
    with_embeds,
)
from tests.tiny_models import tiny_model

TYPES = ["llama", "gptj", "gemma3_text", "mistral", "gpt_oss", "qwen3_moe"]  # Three have a window of 4 tokens.
GROUPS = [(3, 60), (8, range(4, 14))]
FOUR_LEVELS = [(2, 24), (3, range(12, 20)), (3, range(6, 14)), (3, range(2, 9))]


@each_value(model_type=[*TYPES, "gemma3", "whisper"], levels=[GROUPS, FOUR_LEVELS])
def test_little_more_than_the_distinct_tokens_is_computed(model_type, levels):
    sharded, unsplit = sharded_pair(model_type, ["cpu"] * 3)
    rng, shapes = random.Random(0), count_tokens(sharded)
    rows = grown_rows(rng, levels)
    batch = padded(rng, rows, side="left")
    with sharded.profile() as profile:
        assert_exact(sharded, unsplit, batch | {"labels": batch["input_ids"]})
    assert profile.tokens_given == 3 * sum(map(len, rows)) > 3 * 3 * distinct_tokens(rows)
    assert profile.tokens_computed == total(shapes) <= 3 * 1.2 * distinct_tokens(rows)


@pytest.fixture
def tree():
    rng = random.Random(1)
    rows = grown_rows(rng, [(2, 30), (4, range(3, 9))])
    batch = padded(rng, rows, side="left")
    return batch | {"labels": batch["input_ids"]}, distinct_tokens(rows)


@pytest.mark.parametrize("model_type", ["bloom", "gpt_neo"])
def test_a_model_that_cannot_be_packed_still_shares_long_starts(model_type):
    sharded, unsplit = sharded_pair(model_type)
    rng, shapes = random.Random(0), count_tokens(sharded)
    rows = grown_rows(rng, GROUPS)
    batch = padded(rng, rows)
    assert_exact(sharded, unsplit, batch | {"labels": batch["input_ids"]})
    assert total(shapes) <= 3 * 1.35 * distinct_tokens(rows)


@pytest.mark.parametrize("switch", ["share_prefix", "pack", "share_prompt"])
def test_each_switch_takes_effect_on_a_tree(tree, switch):
    batch, _ = tree
    sharded, unsplit = sharded_pair("llama")
    shapes, batch = count_tokens(sharded), batch | {"prompt_embeds": make_prompt(unsplit)}
    sharded.score(**batch)
    default = total(shapes)
    sharded.fast_paths = FastPaths(**{switch: False})
    assert_exact(sharded, unsplit, batch)
    assert total(shapes[-0:]) > 3 * default


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_default_position_ids_change_nothing_and_other_starts_share_only_with_their_equals(tree, model_type):
    batch, _ = tree
    sharded, unsplit = sharded_pair(model_type)
    shapes, positions = count_tokens(sharded), (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    plain = sharded.score(**batch)
    default = total(shapes)
    assert sharded.score(**batch, position_ids=positions).token_losses.equal(plain.token_losses)
    assert total(shapes) == default
    assert_exact(sharded, unsplit, batch | {"position_ids": positions + 5 * (torch.arange(8)[:, None] % 2)})
    assert 3 * default < total(shapes) < 3 * batch["attention_mask"].sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_shared_and_as_near_as_the_unsplit_model(tree, dtype):
    batch, distinct = tree
    precise = tiny_model("mistral").to(dtype).double().requires_grad_(False)
    unsplit, prompt = copy.deepcopy(precise).to(dtype), make_prompt(precise)
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"])
    shapes, batch = count_tokens(sharded), batch | {"prompt_embeds": prompt}
    exact, rounded = (torch.autograd.grad(rows_alone(each, **batch).loss, prompt)[0] for each in (precise, unsplit))
    sharded.forward_backward(**batch)
    assert total(shapes) <= distinct + len(prompt)
    assert (prompt.grad - exact).norm() < 2 * (rounded - exact).norm()


def test_embeddings_that_differ_where_the_hash_does_not_look_are_not_shared(tree):
    sharded, unsplit = sharded_pair("llama")
    batch, shapes = with_embeds(unsplit, tree[0]), count_tokens(sharded)
    batch["inputs_embeds"].requires_grad_(False)
    sharded.score(**batch)
    shared = total(shapes)
    batch["inputs_embeds"][:3, 20, 1] += torch.arange(1.0, 4)
    assert_close(sharded.score(**batch).token_losses, rows_alone(unsplit, **batch).token_losses)
    assert shared <= tree[1] < total(shapes)


def test_inputs_that_need_a_gradient_get_each_row_its_own_and_are_still_packed(tree):
    sharded, unsplit = sharded_pair("llama")
    shapes, batch = count_tokens(sharded), with_embeds(unsplit, tree[0])
    with layouts.forced(layouts.two_packs):
        assert_exact(sharded, unsplit, batch)
        shapes.clear()  # `model(...)` does not pack them, since it cannot see a NaN in the caller's backward.
        sharded.forward_backward(**batch)
    assert {lines for lines, _ in shapes} == {1}


def test_a_common_start_that_cannot_be_shared_is_warned_of(tree):
    sharded, _ = sharded_pair("llama")
    with pytest.warns(SlowPathWarning, match="in common is computed for each .* `intervene`"):  # noqa: SIM117
        with sharded.intervene("layers.1", lambda x, rows: x):
            sharded.score(**tree[0])


def test_so_are_groups_that_cut_across_common_starts():
    (sharded, _), rng = sharded_pair("llama"), random.Random(0)
    batch = padded(rng, sorted(grown_rows(rng, [(2, 30), (4, 3)])))
    batch |= {"labels": batch["input_ids"], "loss_fn": lambda out, _: out.token_losses.sum(1)}
    with warnings.catch_warnings(action="error", category=SlowPathWarning):
        along = sharded.score(**batch, groups=torch.arange(8) // 2)
    with pytest.warns(SlowPathWarning, match="rows of different `groups`"):
        assert_close(sharded.score(**batch, groups=torch.arange(8) % 4).row_losses, along.row_losses)
