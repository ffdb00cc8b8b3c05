import copy
import random
from unittest import mock

import pytest
import torch

from shardpipe import ShardedModel
from shardpipe.partition.planning.sizing import Sizer
from tests import forests
from tests.generating import (
    DIRECT,
    PROMPT_IDS,
    SETTINGS,
    WITH_LOGITS,
    assert_rows_generate_alone,
    assert_same_generation,
    left_padded,
    with_real_prompt,
)
from tests.oracle import cut, sharded_pair
from tests.tiny_models import tiny_model


def four_stages(model_type, devices):
    return sharded_pair(model_type, cut([devices[i] for i in (3, 0, 1, 2)], 1, 2, 3))


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma2", "opt", "qwen3_next"])
def test_greedy_and_beams_on_left_padded_rows_with_and_without_a_prompt(devices, model_type):
    sharded, unsplit = four_stages(model_type, devices)
    batch, prompt = left_padded(), sharded.embed(PROMPT_IDS).to(devices[1])
    for settings in (WITH_LOGITS, WITH_LOGITS | {"num_beams": 3}):
        assert_same_generation(sharded.generate(**batch, **settings), unsplit.generate(**batch, **settings))
        expected = unsplit.generate(**with_real_prompt(batch), **settings)
        assert_same_generation(sharded.generate(**batch, **settings, prompt_embeds=prompt), expected)


@DIRECT
def test_a_prompt_inside_the_rows_in_chunks(devices):
    assert_rows_generate_alone(*four_stages("llama", devices), left_padded(), [5, 2, 0], {"prefill_chunk_size": 2})


def test_a_model_that_takes_steps_only_for_rows_of_one_length(devices):
    assert_rows_generate_alone(*four_stages("bart", devices), left_padded(), [5, 2, 0], num_beams=2)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@DIRECT
def test_each_stage_keeps_its_own_cache(devices, kind):
    sharded, unsplit = four_stages("llama", devices)
    batch = left_padded()
    out = sharded.generate(**batch, **WITH_LOGITS, cache_implementation=kind)
    assert_same_generation(out, unsplit.generate(**batch, **WITH_LOGITS))
    cache = out.get("cache") or out.past_key_values
    assert [layer.keys.device for layer in cache.layers] == [sharded.device_of(x) for x in sharded.block_names]


def test_inputs_come_from_any_device_and_the_result_goes_back(pair, devices):
    sharded, unsplit = sharded_pair("gpt2", pair)
    batch = left_padded()
    expected = unsplit.generate(**batch, **SETTINGS)
    for device in (*pair, devices[2]):
        ids = sharded.generate(batch["input_ids"].to(device), attention_mask=batch["attention_mask"], **SETTINGS)
        assert ids.device == torch.device(pair[0] if device == "cpu" else device)
        assert ids.tolist() == expected.tolist()


def test_sampling_draws_as_the_unsplit_model_on_the_first_device(devices):
    unsplit = tiny_model("gpt2")
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=[devices[2], devices[1]])
    batch, results = {name: x.to(devices[2]) for name, x in left_padded().items()}, []
    for model in (sharded, unsplit.to(devices[2])):
        torch.manual_seed(0)
        results.append(model.generate(**batch, **WITH_LOGITS, do_sample=True, top_p=0.9))
    assert_same_generation(*results)


def test_steering_while_generating(devices):
    sharded, unsplit = four_stages("gpt2", devices)
    batch, steer = left_padded(), torch.linspace(-1, 1, 64)
    with unsplit.transformer.h[2].register_forward_hook(lambda module, args, x: x + steer):
        expected = unsplit.generate(**batch, **WITH_LOGITS)
    with sharded.intervene("h.2", lambda x, rows: x + steer.to(x.device)):
        assert_same_generation(sharded.generate(**batch, **WITH_LOGITS), expected)


def test_processors_and_a_capture_on_padded_rows(devices):
    sharded, unsplit = four_stages("llama", devices)
    with sharded.capture("layers.2", steps=True) as acts:
        assert_rows_generate_alone(sharded, unsplit, left_padded(), no_repeat_ngram_size=1, eos_token_id=2)
    assert len(acts.steps) == SETTINGS["max_new_tokens"]


@pytest.mark.parametrize("groups", [1, 3])
def test_a_tree_of_rows_with_groups_in_flight(devices, groups):
    rng = random.Random(0)
    batch = forests.padded(rng, forests.grown_rows(rng, [(1, 20), (2, 18), (3, range(2, 6))]))
    with mock.patch.object(Sizer, "groups_in_flight", return_value=groups):
        sharded, unsplit = four_stages("gemma3_text", devices)
        with sharded.profile() as profile:
            assert_rows_generate_alone(sharded, unsplit, batch)
    assert str(profile.timeline[0][-1].action) == f"F{groups - 1}"
