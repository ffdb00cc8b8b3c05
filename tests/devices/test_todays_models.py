"""Recurrent state, what a cut carries, and images, across devices and under the race check."""

import copy

import pytest

from shardpipe import ShardedModel
from tests import layouts
from tests.generating import DIRECT
from tests.oracle import assert_exact, cut, make_batch, make_prompt, sharded_pair
from tests.planned_step import allocated, peaks_during
from tests.tiny_models import forks_state, skip_if_absent
from tests.vision import MIXED, Conversations, text, vision_model

pytestmark = pytest.mark.filterwarnings("error::shardpipe.SlowPathWarning")


@forks_state
@pytest.mark.parametrize("model_type", ["lfm2", "falcon_h1", "gemma3n_text"])
def test_state_and_carried_values_stay_in_order(devices, model_type):
    skip_if_absent(model_type)
    sharded, unsplit = sharded_pair(model_type, cut(devices, 1, 2, 3))
    with layouts.forced(layouts.chunks_of_three) as used:
        assert_exact(sharded, unsplit, make_batch() | {"prompt_embeds": make_prompt(unsplit)})
    assert used[0].micro_batches[0].is_shared_prefix


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "llava", "smolvlm"])
@DIRECT
def test_images_on_the_host_get_their_gradient_there_and_generate(devices, model_type):
    unsplit = vision_model(model_type)
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=cut(devices, 1, 2, 3))
    rows = Conversations(unsplit, MIXED, "left")
    assert_exact(sharded, unsplit, rows.batch, expected=rows.alone(unsplit), micro_batch_size=2)
    inputs = {name: x.detach() for name, x in rows.batch.items() if name != "labels"}
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert sharded.generate(**inputs, **settings).cpu().equal(unsplit.generate(**inputs, **settings))


def test_a_budget_counts_what_the_tower_saves(devices):
    unsplit = vision_model("gemma3").requires_grad_(False)
    batch = Conversations(unsplit, [[seed, text(seed, 2)] for seed in range(24)]).batch

    def peak(**budget):
        before = allocated(devices[:2])
        sharded = ShardedModel(copy.deepcopy(unsplit), stages=cut(devices[:2], 2), step={"seq_len": 8}, **budget)
        sharded.forward_backward(**batch)
        return peaks_during(lambda: sharded.forward_backward(**batch), devices[:2])[0] - before[0]

    budget = peak() * 2 // 3
    assert peak(max_memory=budget) <= budget
