"""The one rule, on the pipelined path: a DirectPathWarning is an error in every test."""

import copy

import pytest

from shardpipe import DirectPathWarning, ShardedModel
from tests.oracle import assert_exact, cut, make_batch, make_prompt, sharded_pair, with_embeds
from tests.tiny_models import CORE_TYPES, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:the prompt is computed for each row")


@pytest.mark.parametrize("model_type", CORE_TYPES)
def test_core_types_match_on_one_to_four_stages(model_type):
    unsplit = tiny_model(model_type)
    module, prompt = copy.deepcopy(unsplit), make_prompt(unsplit)
    right, left = make_batch(), make_batch(side="left", extra_pads=2)
    cases = [
        ((), left, None),
        ((3,), {**right, "prompt_embeds": prompt}, 2),
        ((2,), {**make_batch((7, 7, 7, 7, 5, 5)), "prompt_embeds": prompt}, 1),  # Shapes repeat, and are replayed.
        ((1, 3), with_embeds(unsplit, right), 3),
        ((1, 2, 3), {**with_embeds(unsplit, left), "prompt_embeds": prompt}, 2),
    ]
    for starts, batch, micro_batch_size in cases:
        sharded = ShardedModel(module, stages=cut(["cpu"] * (len(starts) + 1), *starts))
        assert_exact(sharded, unsplit, batch, micro_batch_size=micro_batch_size)


@pytest.mark.parametrize("model_type", CORE_TYPES)
def test_core_types_match_on_the_direct_path(model_type):
    sharded, unsplit = sharded_pair(model_type)
    sharded.get_submodule(sharded.block_names[1]).register_forward_hook(lambda *_: None)
    with pytest.warns(DirectPathWarning, match="plain hook"):
        assert_exact(sharded, unsplit, {**make_batch((9, 3, 6), side="left"), "prompt_embeds": make_prompt(unsplit)})
    assert_exact(sharded, unsplit, with_embeds(unsplit, make_batch((9, 3, 6))))
