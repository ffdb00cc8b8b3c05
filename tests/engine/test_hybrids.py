"""Recurrent, convolutional and sparse-attention layers go on from a shared start, with gradients."""

import copy
import random
from functools import cache

import pytest
import torch

from shardpipe import ShardedModel, SlowPathWarning
from shardpipe.partition.layout.arranging import Limits, arrange
from shardpipe.partition.model.stage_cache import StageCache
from tests import layouts
from tests.cases import each_value
from tests.forests import comb, count_tokens, distinct_tokens, grown_rows, layout_of, padded, total
from tests.oracle import assert_exact, make_batch, make_prompt, sharded_pair, staying_in_fp64
from tests.tiny_models import forks_state, skip_if_absent, tiny_model

pytestmark = [pytest.mark.filterwarnings("error::shardpipe.SlowPathWarning"), forks_state]
TYPES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_text", "kimi_linear", "lfm2", "nemotron_h"]
TYPES += ["granitemoehybrid"]


@pytest.fixture(autouse=True)
def precise():
    with staying_in_fp64():
        yield


@cache
def models(model_type):
    skip_if_absent(model_type)
    unsplit = tiny_model(model_type, experts_implementation="eager").double()
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu"] * 2)
    return sharded, unsplit, count_tokens(sharded)


def labelled(rng, rows):
    batch = padded(rng, rows)
    return batch | {"labels": batch["input_ids"]}


LEVELS = [[(2, 40), (4, range(4, 14))], [(2, 30), (2, range(28, 36)), (4, range(4, 9))]]


@pytest.mark.parametrize(("model_type", "levels"), list(zip(TYPES, LEVELS * 4, strict=True)))
def test_common_starts_are_computed_once(model_type, levels):
    (sharded, unsplit, shapes), rng = models(model_type), random.Random(0)
    rows = grown_rows(rng, levels)
    batch = labelled(rng, rows) | {"prompt_embeds": make_prompt(unsplit)}
    assert_exact(sharded, unsplit, batch)
    shapes.clear()
    sharded.score(**batch)
    assert total(shapes) <= 1.35 * distinct_tokens(rows, 3)


@each_value(model_type=TYPES, prompt_length=[1, 2])
def test_rows_of_one_and_two_tokens_follow_a_prompt_shorter_than_a_convolution(model_type, prompt_length):
    sharded, unsplit, shapes = models(model_type)
    batch = make_batch((1, 2, 1, 3), labelled=1) | {"prompt_embeds": make_prompt(unsplit, prompt_length)}
    shapes.clear()
    with layouts.forced(layouts.single_rows) as used:
        assert_exact(sharded, unsplit, batch)
    assert used[0].micro_batches[0].shape == (1, prompt_length)


@each_value(model_type=["qwen3_5_text", "qwen4_text", "lfm2", "nemotron_h"], recompute=[False, True])
def test_chunks_carry_the_state_along_a_row(model_type, recompute):
    sharded, unsplit, _ = models(model_type)

    def chunks(demand):
        return arrange(demand, Limits(8, lines=2), lambda start, stop, _: sorted({start, *range(start + 3, stop, 1)}))

    sharded.recompute = recompute
    try:
        with layouts.forced(chunks) as used:
            assert_exact(sharded, unsplit, make_batch((9, 6)))
    finally:
        sharded.recompute = False
    assert len(used[0].micro_batches) >= 4


@pytest.mark.parametrize("model_type", ["bamba", "roberta"])
def test_a_model_whose_positions_ignore_a_past_is_given_them(model_type):
    sharded, unsplit, shapes = models(model_type)
    with layouts.forced(layouts.chunks_of_three):
        assert_exact(sharded, unsplit, make_batch(side="left") | {"prompt_embeds": make_prompt(unsplit)})
    assert (1, 3) in shapes


@pytest.mark.parametrize("fault", [torch.Tensor.detach, torch.zeros_like])
def test_a_state_that_loses_its_gradient_or_its_value_is_found_by_the_probes(monkeypatch, fault):
    skip_if_absent("qwen3_5_text")
    stock = StageCache.update_recurrent_state
    monkeypatch.setattr(StageCache, "update_recurrent_state", lambda self, x, *args: stock(self, fault(x), *args))
    sharded, unsplit = sharded_pair("qwen3_5_text")
    with pytest.warns(SlowPathWarning, match="other (gradients|logits) when given the state"):
        assert_exact(sharded, unsplit.double(), make_batch() | {"prompt_embeds": make_prompt(unsplit)})


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_attention_shares_while_it_picks_every_token(model_type):
    skip_if_absent(model_type)
    sharded, unsplit = sharded_pair(model_type, config={"index_topk": 16})
    shapes, prompt = count_tokens(sharded), {"prompt_embeds": make_prompt(unsplit)}
    assert_exact(sharded, unsplit, make_batch((13, 5, 8)) | prompt)
    assert (1, 3) in shapes
    with pytest.warns(SlowPathWarning, match="more than the 16 tokens that sparse attention picks"):
        assert_exact(sharded, unsplit, make_batch((14, 5, 8)) | prompt)


def test_a_scan_that_ignores_its_state_shares_nothing_however_little_that_shows():
    sharded, unsplit = sharded_pair("zamba")
    with pytest.warns(SlowPathWarning, match="start afresh"):
        assert_exact(sharded, unsplit, make_batch((11, 1, 7)) | {"prompt_embeds": make_prompt(unsplit)})


@pytest.mark.parametrize("size", [None, 8])
def test_a_comb_is_shared_in_few_micro_batches_however_deep_it_is(size):
    sharded, rng = models("lfm2")[0], random.Random(0)
    for depth in (32, 320):
        batch = labelled(rng, comb(rng, depth)) | {"micro_batch_size": size}
        layout = layout_of(sharded, **batch)
        # Each micro-batch costs the host as much as some fifty of this model's tokens do, and each read as one.
        assert len(layout.micro_batches) <= 0.35 * depth
        assert sum(len(each.reads) for each in layout.micro_batches) <= layout.slots <= 20 * depth


def test_a_comb_is_exact():
    (sharded, unsplit, _), rng = models("lfm2"), random.Random(0)
    assert_exact(sharded, unsplit, labelled(rng, comb(rng, 20, 2)))
