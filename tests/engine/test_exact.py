"""Each core type gives the unsplit model's results on every path. Elsewhere a DirectPathWarning is an error."""

import copy
from itertools import cycle

import pytest

from shardpipe import DirectPathWarning, ShardedModel
from tests import layouts
from tests.oracle import assert_exact, cut, make_batch, make_prompt, with_embeds
from tests.tiny_models import CORE_TYPES, NEVER_PACKED, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:the prompt is computed for each row")


@pytest.mark.parametrize(("model_type", "starts"), list(zip(CORE_TYPES, cycle([(2,), (), (3,), (1, 3)]))), ids=str)
def test_a_core_type_matches_in_micro_batches_in_packs_and_on_the_direct_path(model_type, starts):
    """Each type is cut after every block, and in one other way."""
    unsplit = tiny_model(model_type)
    prompt, left = {"prompt_embeds": make_prompt(unsplit)}, make_batch((9, 3, 12, 6), "left", extra_pads=2)

    sharded = ShardedModel(copy.deepcopy(unsplit), stages=cut(["cpu"] * (len(starts) + 1), *starts))
    assert_exact(sharded, unsplit, left)
    assert_exact(sharded, unsplit, make_batch((7, 7, 7, 5)) | prompt, micro_batch_size=1)  # Equal shapes are replayed.

    sharded = ShardedModel(sharded.module, stages=cut(["cpu"] * 4, 1, 2, 3))
    assert_exact(sharded, unsplit, with_embeds(unsplit, left) | prompt, micro_batch_size=3)
    with layouts.forced(layouts.two_packs) as used:
        assert_exact(sharded, unsplit, left | prompt)
    assert any(each.is_pack for each in used[-1].micro_batches) == (model_type not in NEVER_PACKED)

    sharded.get_submodule(sharded.block_names[1]).register_forward_hook(lambda *_: None)
    with pytest.warns(DirectPathWarning, match="plain hook"):
        assert_exact(sharded, unsplit, make_batch((9, 3, 6), side="left") | prompt)
    assert_exact(sharded, unsplit, with_embeds(unsplit, make_batch((9, 3, 6))))
