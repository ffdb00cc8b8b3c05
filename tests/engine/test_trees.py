"""Rows that have starts in common get their own results, while those starts are computed once."""

import copy
import random
import warnings
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from shardpipe.partition.layout.arranging import Limits, arrange
from tests import layouts
from tests.forests import count_tokens, distinct_tokens, grown_rows, padded, total
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
    with_embeds,
)
from tests.tiny_models import VOCAB, tiny_model

TYPES = ["llama", "gptj", "gemma3_text", "mistral", "gpt_oss", "qwen3_moe"]  # Three have a window of 4 tokens.
GROUPS = [(3, 60), (8, range(4, 14))]
FOUR_LEVELS = [(2, 24), (3, range(12, 20)), (3, range(6, 14)), (3, range(2, 9))]


@cache
def models(model_type, has_lora):
    unsplit = tiny_model(model_type)
    if has_lora:
        torch.manual_seed(0)
        config = LoraConfig(
            r=2, target_modules=["c_attn" if model_type == "gpt2" else "q_proj"], init_lora_weights=False
        )
        unsplit = get_peft_model(unsplit, config).eval()
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu"] * 3)
    return sharded, unsplit, count_tokens(sharded)


def random_layout(rng):
    tokens, packs, step = rng.choice([6, 12, 30]), rng.random() < 0.6, rng.choice([3, 1000])

    def make(demand):
        size = step if demand.may_chunk else 1000
        limits = Limits(tokens, packs and demand.pack_limit > 0)
        return arrange(demand, limits, lambda start, stop, _: range(start, stop, size), tapered=step == 3)

    return make


def random_call(rng, unsplit):
    levels = [(range(1, 3), range(3, 7)), *[(range(1, 4), range(5))] * rng.randint(1, 2), (2, range(4))]
    rows = grown_rows(rng, levels)[:14]
    batch = padded(rng, rows, rng.randint(0, 2), rng.choice(["left", "right", None]))
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    ids = batch["input_ids"]
    labels = rng.choice([ids, torch.randint(VOCAB, ids.shape, generator=generator)])
    batch["labels"] = labels.masked_fill(torch.rand(ids.shape, generator=generator) < rng.choice([0, 0.6]), -100)
    length, places = rng.choice([0, 1, 4]), None
    if length:
        places = rng.choice([[0] * len(rows), [2] * len(rows), list(map(len, rows)), [rng.randint(0, 3) for _ in rows]])
        batch |= {"prompt_embeds": make_prompt(unsplit, length), "prompt_at": torch.tensor(places)}
    if rng.random() < 0.2:
        batch = with_embeds(unsplit, batch)
        batch["inputs_embeds"].requires_grad_(False)
    return batch, distinct_tokens(rows, length, places)


def group_loss(token_losses, logits, groups):
    """Each row's loss depends on the others of its group."""
    scores = token_losses.sum(1) / 10 + (0 if logits is None else logits.square().mean((1, 2)))
    return scores * ((groups[:, None] == groups) * scores.cos()).sum(1)


@pytest.mark.parametrize("seed", range(30))
def test_random_forests_paddings_and_options(seed, monkeypatch):
    rng = random.Random(seed)
    sharded, unsplit, shapes = models(rng.choice([*TYPES, "gpt2"]), rng.random() < 0.3)
    sharded.recompute = rng.random() < 0.3
    batch, distinct = random_call(rng, unsplit)
    prompt, count, is_chosen = batch.get("prompt_embeds"), len(batch["labels"]), seed % 3 == 0
    groups = torch.tensor([rng.randrange(rng.choice([2, count])) * 7 - 9 for _ in range(count)])
    reads_logits, block = rng.random() < 0.5, sharded.block_names[1]
    if not is_chosen:
        monkeypatch.setattr(sharded, "fast_paths", FastPaths(**{x: rng.random() < 0.9 for x in vars(FastPaths())}))

    def loss_fn(out, rows):
        return group_loss(out.token_losses, out.logits if reads_logits else None, groups[rows])

    with ExitStack() as stack:
        if not is_chosen:
            stack.enter_context(layouts.forced(random_layout(rng), lend=True))
        acts = stack.enter_context(sharded.capture(block, fn=lambda x, _: x.cumsum(1))) if seed % 2 else None
        shapes.clear()
        assert_exact(sharded, unsplit, batch)
        assert not is_chosen or total(shapes) <= 3 * 1.2 * distinct < 3 * batch["attention_mask"].sum() + 15 * count
        result = sharded.forward_backward(**batch, loss_fn=loss_fn, groups=groups)

    seen = []
    with unsplit.get_submodule(block).register_forward_hook(lambda *hook: seen.append(hook[2])):
        expected = rows_alone(unsplit, **batch)
    losses = group_loss(expected.token_losses, expected.logits if reads_logits else None, groups)
    assert_close(result.row_losses, losses)
    actual = take_gradients(sharded, prompt=prompt)
    losses.mean().backward()
    assert_same_gradients(actual, take_gradients(unsplit, prompt=prompt))
    for row, x in enumerate(seen if acts else ()):
        x, at = (x[0] if isinstance(x, tuple) else x)[0], 0 if prompt is None else batch["prompt_at"][row]
        own = torch.cat([x[:at], x[at + (0 if prompt is None else len(prompt)) :]])
        assert_close(acts[block][row, batch["attention_mask"][row].bool()], own.cumsum(0))


@pytest.mark.parametrize("levels", [GROUPS, FOUR_LEVELS], ids=["groups", "four levels"])
@pytest.mark.parametrize("model_type", [*TYPES, "gemma3", "whisper"])
def test_little_more_than_the_distinct_tokens_is_computed(model_type, levels):
    sharded, unsplit, shapes = models(model_type, False)
    rng, sharded.recompute = random.Random(0), False
    rows = grown_rows(rng, levels)
    batch = padded(rng, rows, side="left")
    shapes.clear()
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
    shapes = count_tokens(sharded)
    with layouts.forced(layouts.two_packs):
        assert_exact(sharded, unsplit, with_embeds(unsplit, tree[0]))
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
