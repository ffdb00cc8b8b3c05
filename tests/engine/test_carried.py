"""Models whose blocks are given more than a hidden state, and models that need ids beside a soft prompt."""

import copy
import random

import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel
from tests import layouts
from tests.forests import grown_rows, padded
from tests.oracle import assert_close, assert_exact, cut, make_batch, make_prompt, rows_alone, with_embeds
from tests.tiny_models import forks_state, skip_if_absent, tiny_model

pytestmark = pytest.mark.filterwarnings("error::shardpipe.DirectPathWarning")
NEED_IDS = ["gemma4_text", "gemma3n_text", "deepseek_v4", "falcon_h1"]


def pair(model_type, stages=None, **options):
    """In fp64: Gemma's attention is not scaled, and magnifies rounding."""
    skip_if_absent(model_type)
    config = {"index_topk": 64} if model_type in ("glm_moe_dsa", "deepseek_v4") else {}
    unsplit = tiny_model(model_type, **config).to(torch.float64 if "gemma" in model_type else torch.float32)
    return ShardedModel(copy.deepcopy(unsplit), stages=stages or cut(["cpu"] * 4, 1, 2, 3), **options), unsplit


@forks_state
@pytest.mark.parametrize(
    ("model_type", "recompute"),
    [*((each, True) for each in (*NEED_IDS, "glm_moe_dsa", "zamba2")), ("gemma4_text", False), ("glm_moe_dsa", False)],
)
def test_every_cut_is_exact_with_a_prompt_and_shared_starts(model_type, recompute):
    (sharded, unsplit), rng = pair(model_type, recompute=recompute), random.Random(0)
    batch = padded(rng, grown_rows(rng, [(2, 8), (2, range(1, 5))]))
    batch |= {"labels": batch["input_ids"], "prompt_embeds": make_prompt(unsplit), "prompt_at": 2}
    with layouts.forced(layouts.two_packs) as used:
        assert_exact(sharded, unsplit, batch)
    assert len(used[0].micro_batches) > 1 and used[0].slots < batch["attention_mask"].sum()


def test_a_cut_carries_only_what_later_blocks_are_given():
    sharded, _ = pair("gemma4_text")
    counts = []
    for stage in sharded.stages:
        stage.register_forward_pre_hook(lambda _, args: counts.append(len(args) - 1))
    sharded.score(**make_batch((6,)), micro_batch_size=1)
    assert counts == [0, 3 + 2, 2 + 4, 1 + 4]  # A per-layer input for each later block, and the shared keys and values.


def test_an_indexer_s_choices_cross_the_cut():
    skip_if_absent("glm_moe_dsa")
    unsplit = tiny_model("glm_moe_dsa")  # It picks 4 tokens.
    assert_exact(ShardedModel(copy.deepcopy(unsplit), stages=cut(["cpu"] * 2, 1)), unsplit, make_batch((9, 9, 12)))


@pytest.mark.parametrize("model_type", NEED_IDS)
def test_a_prompt_also_works_on_the_direct_path_and_in_generate(model_type):
    sharded, unsplit = pair(model_type, ["cpu"] * 2)
    batch, prompt = make_batch((6, 6)), {"prompt_embeds": make_prompt(unsplit), "prompt_at": torch.tensor([0, 2])}
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    out = sharded.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **prompt, **settings)
    assert_close(torch.stack(out.logits, 1), rows_alone(unsplit, out.sequences[:, :-1], **prompt).logits[:, -3:])
    sharded.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(DirectPathWarning):
        assert_exact(sharded, unsplit, batch | prompt)


def test_embeddings_in_place_of_ids_go_to_the_model_s_own_forward_and_take_no_prompt():
    sharded, unsplit = pair("falcon_h1")
    batch = with_embeds(unsplit, make_batch())
    with pytest.warns(DirectPathWarning, match="needs each token's id"):
        assert_exact(sharded, unsplit, batch)
    with pytest.raises(ValueError, match="cannot go with `inputs_embeds`"):
        sharded.score(**batch, prompt_embeds=make_prompt(unsplit))


@pytest.mark.parametrize("model_type", ["gemma3n_text", "deepseek_v4"])
def test_unembed_takes_a_block_s_several_streams(model_type):
    (sharded, unsplit), outputs = pair(model_type), []
    unsplit.model.layers[-1].register_forward_hook(lambda _module, _args, output: outputs.append(output))
    logits = unsplit(make_batch((5, 5))["input_ids"]).logits
    assert_close(sharded.unembed(outputs[0]), logits)
    with pytest.raises(ValueError, match="joins several streams"):
        sharded.unembed(torch.zeros(2, 5, outputs[0].shape[-1]))
