"""A call says what it decided, and warns of a decline that costs much."""

import logging
import random
import warnings

import peft
import pytest
import torch

from shardpipe import DirectPathWarning, FastPaths, ShardedModel, SlowPathWarning
from tests.forests import grown_rows, padded
from tests.oracle import make_batch, make_prompt, sharded_pair
from tests.tiny_models import tiny_model


def test_the_logger_and_the_profile_tell_the_path_the_layout_and_each_decline(caplog):
    sharded, unsplit = sharded_pair("llama", fast_paths=FastPaths(replay=False))
    batch = make_batch((9, 5), labelled=1) | {"prompt_embeds": make_prompt(unsplit, 10)}
    with caplog.at_level(logging.INFO, "shardpipe"), sharded.profile() as profile:
        for _ in range(2):
            sharded.forward_backward(**batch, micro_batch_size=1)
        with pytest.warns(DirectPathWarning):
            sharded.score(**batch, output_hidden_states=True)
        sharded.generate(batch["input_ids"][:1], max_new_tokens=3, min_new_tokens=3)
    pipelined, _, direct, _, steps = (record.getMessage() for record in caplog.records if record.name == "shardpipe")
    assert pipelined.splitlines() == [
        "pipelined; 3 micro-batches of up to 1 x 10, 1 shared start, limited by the host; "
        "22 tokens computed for 34 given",
        "  no pack, token_chunks, lend_head: `micro_batch_size` is set",
        "  no replay: it is switched off",
    ]
    assert direct == "direct path, because `output_hidden_states` is set"
    assert steps == "steps of `generate`; 2 tokens computed for 2 given"
    assert (profile.tokens_computed, profile.tokens_given) == (44 + 11, 68 + 11)
    for text in ("55 tokens computed for 79 given", f"The last of 2 such calls: {pipelined}", f"1 call: {direct}"):
        assert text in str(profile)


def test_lora_dropout_says_that_the_prompt_runs_for_each_row():
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(lora_dropout=0.05, target_modules=["q_proj"]))
    sharded = ShardedModel(model.train(), stages=["cpu", "cpu"])
    with pytest.warns(SlowPathWarning, match="prompt is computed for each row, because dropout is active"):
        sharded.forward_backward(**make_batch(), prompt_embeds=make_prompt(model, 4))


def costly_call(kind):
    rows = padded(random.Random(0), grown_rows(random.Random(0), [(1, 60), (6, range(2, 9))]))
    return {
        "dropout": ("gpt2", {}, rows, "in common is computed for each of them, because dropout"),
        "recurrent": ("jamba", {}, rows, "in common is computed for each of them, because this model"),
        "one long row": ("jamba", {}, make_batch((300,)), "stages wait for each other"),
        "long rope": (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 8},
            make_batch((9, 10, 11, 12, 13)),
            "only rows of equal length",
        ),
    }[kind]


@pytest.mark.parametrize("kind", ["dropout", "recurrent", "one long row", "long rope"])
def test_a_decline_that_costs_much_warns(kind):
    model_type, config, batch, message = costly_call(kind)
    sharded, _ = sharded_pair(model_type, config=config)
    with pytest.warns(SlowPathWarning, match=message):
        sharded.train(kind == "dropout").score(**batch | {"labels": batch["input_ids"]})


def test_one_that_costs_little_or_was_asked_for_does_not():
    sharded, _ = sharded_pair("gpt2")
    rows = costly_call("dropout")[2]
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        sharded.train().score(**make_batch())
        sharded.eval().fast_paths = FastPaths(share_prefix=False)
        with torch.no_grad():
            sharded(**rows)
