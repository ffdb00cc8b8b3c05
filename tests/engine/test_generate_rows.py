"""Each row generates what it would alone: with a prompt anywhere, in every mode, and where padding would matter."""

from functools import cache

import peft
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import BPE
from transformers import DynamicCache, NoRepeatNGramLogitsProcessor, PreTrainedTokenizerFast

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from shardpipe.engine.inputs.caches import cache_in
from tests.adapted import CONFIGS, ORDERS, tied_llama, with_noise
from tests.generating import (
    DIRECT,
    PROMPT_IDS,
    SETTINGS,
    WITH_LOGITS,
    alone_with_prompt,
    assert_rows_generate_alone,
    assert_same_generation,
    left_padded,
    scaled_rope,
)
from tests.oracle import assert_close, make_batch, sharded_pair
from tests.tiny_models import tiny_model

AT = [3, 2, 0]  # The second row ends with the prompt.


@cache
def llama_pair():
    return sharded_pair("llama")


@pytest.fixture(scope="module", params=["gpt2", "mistral"])
def models(request):
    return sharded_pair(request.param)


@pytest.fixture(scope="module", params=["longrope", "dynamic"])
def scaled(request):
    model_type, config = scaled_rope(request.param)
    return sharded_pair(model_type, config=config)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"use_cache": False}], ids=str)
def test_a_prompt_anywhere(models, options):
    assert_rows_generate_alone(*models, left_padded(), AT, **options)


def test_sampling_and_embeddings_with_a_prompt_inside(models):
    sharded, unsplit = models
    batch, options = left_padded((4, 4)), WITH_LOGITS | {"do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(0)
    expected = unsplit.generate(torch.cat([alone_with_prompt(batch, row, 2) for row in (0, 1)]), **options)
    for given in (batch, {"inputs_embeds": sharded.embed(batch["input_ids"])}):
        torch.manual_seed(0)
        actual = sharded.generate(**given, prompt_embeds=sharded.embed(PROMPT_IDS), prompt_at=2, **options)
        assert_same_generation(actual, expected)


@pytest.mark.parametrize("size", [1, 2, 5])
@DIRECT
def test_chunks_of_the_input(models, size):
    sharded, unsplit = models
    batch = {"input_ids": torch.tensor([[5, 6, 7], [0, 0, 8]]), "attention_mask": torch.tensor([[1, 1, 1], [0, 0, 1]])}
    actual = sharded.generate(**batch, **WITH_LOGITS, prompt_embeds=sharded.embed(PROMPT_IDS), prefill_chunk_size=size)
    expected = unsplit.generate(alone_with_prompt(batch, 1, 0), **WITH_LOGITS)
    assert_close(torch.stack(actual.logits)[:, 1:], torch.stack(expected.logits))
    assert_rows_generate_alone(*models, left_padded((12, 2, 5)), [9, 2, 0], {"prefill_chunk_size": size}, num_beams=2)


@DIRECT
def test_an_intervention_gets_the_whole_input_in_place_of_chunks(models):
    sharded, _ = models
    given = left_padded() | WITH_LOGITS | {"prompt_embeds": sharded.embed(PROMPT_IDS), "prompt_at": torch.tensor(AT)}
    with sharded.intervene([sharded.block_names[1], *sharded.hf_device_map][:2], lambda x, rows: x.cumsum(1)):
        with pytest.warns(SlowPathWarning, match="`prefill_chunk_size` is left out"):
            actual = sharded.generate(**given, prefill_chunk_size=2)
        assert_same_generation(actual, sharded.generate(**given))


@pytest.mark.parametrize("at", [0, 4, 10])
@DIRECT
def test_drafted_tokens(models, at):
    ids = torch.tensor([[4, 5, 6, 7, 4, 5, 6, 7, 4, 5]])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for drafts in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": tiny_model("llama")}):
        assert_rows_generate_alone(*models, batch, [at], drafts)


def test_padding_that_is_found_by_its_token(models):
    sharded, _ = models
    batch, options = left_padded(), WITH_LOGITS | {"prompt_embeds": sharded.embed(PROMPT_IDS), "prompt_at": 2}
    ids = batch["input_ids"].where(batch["attention_mask"].bool(), SETTINGS["pad_token_id"])
    assert_same_generation(sharded.generate(ids, **options), sharded.generate(**batch, **options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guidance_scale": 2.0}, "`guidance_scale` runs the model on other rows"),
        ({"token_healing": True}, "`token_healing` runs"),
        ({"assistant_early_exit": 2}, "`assistant_early_exit` runs"),
        ({"cache_implementation": "offloaded_static"}, "static cache has no room"),
        ({"cache_implementation": "paged"}, "on one device"),
        ({"past_key_values": DynamicCache()}, "no cache of your own"),
        ({"position_ids": torch.arange(2, 6)[None]}, "`position_ids` has no entries"),
        ({"token_type_ids": torch.zeros(1, 4, dtype=torch.long)}, "`token_type_ids` has no entries"),
        ({"prompt_lookup_num_tokens": 2, "output_hidden_states": True}, "wrong columns"),
    ],
)
def test_what_cannot_go_with_a_prompt_is_refused(models, options, cause):
    with pytest.raises(ValueError, match=cause):
        models[0].generate(**left_padded((4,)), prompt_embeds=torch.zeros(3, 64), **SETTINGS, **options)


def test_a_returned_cache_goes_on_in_a_call_and_not_in_generate(models):
    sharded, _ = models
    batch, options = left_padded(), WITH_LOGITS | {"prompt_embeds": sharded.embed(PROMPT_IDS)}
    out = sharded.generate(**batch, **options | {"max_new_tokens": 5})
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 5), value=1)
    given = {"attention_mask": mask, "past_key_values": out.get("cache") or out.past_key_values}
    with pytest.raises(ValueError, match="this cache holds a soft prompt"):
        sharded.generate(out.sequences, **given, **SETTINGS)
    assert_close(sharded(out.sequences[:, -1:], **given).logits[:, 0], sharded.generate(**batch, **options).logits[5])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=str)
def test_rows_on_both_sides_of_a_switch_of_the_rotary_table(scaled, options):
    assert_rows_generate_alone(*scaled, left_padded((6, 30, 14, 6)), **options)


def test_a_prompt_moves_the_switch_of_the_rotary_table(scaled):
    assert_rows_generate_alone(*scaled, left_padded((3, 9, 3)), [3, 4, 0])
    assert_rows_generate_alone(*scaled, left_padded((9,)), [0])


def test_embeddings_and_observers_of_rows_that_generate_apart(scaled):
    sharded, _ = scaled
    batch = left_padded((6, 30))
    embeds, mask = sharded.embed(batch["input_ids"]), batch["attention_mask"]
    actual = sharded.generate(inputs_embeds=embeds, attention_mask=mask, **WITH_LOGITS)
    assert_same_generation(actual, sharded.generate(**batch, **WITH_LOGITS))
    with sharded.capture("embed_tokens") as acts:
        sharded.generate(**batch, **SETTINGS | {"max_new_tokens": 1})
    assert_close(acts["model.embed_tokens"], embeds * mask[..., None])


def test_what_rows_cannot_do_apart_is_refused(scaled):
    sharded, batch = scaled[0], left_padded((6, 30))
    for options in ({"prefill_chunk_size": 4}, {"cache_implementation": "static"}, {"output_hidden_states": True}):
        with pytest.raises(ValueError, match=f"must run apart, and then `{next(iter(options))}`"):
            sharded.generate(**batch, **SETTINGS, **options)
    with pytest.raises(ValueError, match="must run apart"):
        sharded.generate(**batch, **SETTINGS, past_key_values=DynamicCache())


@pytest.mark.parametrize(("model_type", "side"), [("bart", "left"), ("git", "left"), ("gpt2", "right")])
def test_padding_that_would_change_a_row(model_type, side):
    models, batch = sharded_pair(model_type), make_batch((7, 2, 5), side)
    del batch["labels"]
    assert_rows_generate_alone(*models, batch)
    assert_rows_generate_alone(*models, batch, AT, num_beams=2)


@DIRECT
def test_models_that_keep_no_cache_or_keep_it_in_their_modules():
    assert_rows_generate_alone(*sharded_pair("openai-gpt"), left_padded(), AT)
    with pytest.warns(SlowPathWarning, match="computes whole rows again"):
        assert_rows_generate_alone(*sharded_pair("recurrent_gemma"), left_padded(), AT)


def test_a_model_that_adds_tokens_of_its_own_refuses_padding():
    with pytest.raises(ValueError, match="must run its own loop"):
        sharded_pair("xlm")[0].generate(**left_padded(), **SETTINGS)


@pytest.mark.parametrize("order", ORDERS)
@DIRECT
def test_an_adapter_for_each_row(order):
    def adapted(model):
        model = peft.get_peft_model(model, CONFIGS["lora"]())
        model.add_adapter("other", CONFIGS["lora"]())
        model.base_model.set_adapter(["default", "other"])  # So that both get noise.
        with_noise(model).set_adapter("default")
        return model

    stages, unsplit = ["cpu", "cpu"], adapted(tied_llama())
    if order == "adapter first":
        sharded = ShardedModel(adapted(tied_llama()), stages=stages)
    else:
        sharded = adapted(ShardedModel(tied_llama(), stages=stages))
    for beams in (1, 2):
        given = left_padded() | WITH_LOGITS | {"adapter_names": ["other", "__base__", "default"], "num_beams": beams}
        assert_same_generation(sharded.generate(**given), unsplit.generate(**given))


PAD = 2
PROCESSED = {
    "repetition": {"repetition_penalty": 1.7},
    "n-grams": {"no_repeat_ngram_size": 1},
    "bad words": {"bad_words_ids": [[PAD, 9], [8, 10], [PAD, 8, 11]]},
    "bias": {"sequence_bias": [[[8, 10], 3.0]]},
    "the input's repetition": {"encoder_repetition_penalty": 1.7},
    "the input's n-grams": {"encoder_no_repeat_ngram_size": 1},
    "least length": {"min_length": 4},
    "least new tokens": {"min_new_tokens": 2},
    "first token": {"forced_bos_token_id": 20, "begin_suppress_tokens": [21]},
    "your own": {"logits_processor": [NoRepeatNGramLogitsProcessor(1)]},
    "beams": {"no_repeat_ngram_size": 1, "encoder_repetition_penalty": 1.7, "num_beams": 2},
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", PROCESSED)
def test_processors_do_not_see_the_padding(name, side):
    sharded, unsplit = llama_pair()
    rows = [torch.tensor(row) for row in ([5, 6, 7, 30, 31], [8], [40, 41, 8])]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side=side)
    options = {"max_new_tokens": 3, "pad_token_id": PAD, "eos_token_id": PAD, **PROCESSED[name]}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    actual = torch.stack(sharded.generate(ids, attention_mask=(ids != PAD).long(), **options).scores)
    for row, own in zip(rows, actual.unflatten(1, (3, -1)).unbind(1), strict=True):
        expected = torch.stack(unsplit.generate(row[None], attention_mask=torch.ones(1, len(row)), **options).scores)
        assert torch.equal(own.isinf(), expected.isinf())
        assert_close(own.nan_to_num(neginf=0), expected.nan_to_num(neginf=0))


def test_a_stop_string_that_starts_in_the_input_ends_a_row_that_is_padded_on_the_right():
    sharded, _ = llama_pair()
    words = Tokenizer(BPE({chr(ord("a") + i): i for i in range(128)}, []))
    words.decoder = Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    ids = torch.tensor([[5, 6, 7], [8, PAD, PAD]])
    given = {"attention_mask": (ids != PAD).long(), "max_new_tokens": 3, "pad_token_id": PAD, "eos_token_id": PAD}
    first = int(sharded.generate(ids, **given)[1, 3])
    stopped = sharded.generate(ids, **given, tokenizer=tokenizer, stop_strings=tokenizer.decode([8, first]))
    assert stopped[1, 3:].tolist() == [first, PAD, PAD]


@DIRECT
@pytest.mark.parametrize("tree_cache", [True, False])
def test_the_cache_of_rows_that_are_padded_on_the_right_goes_on(tree_cache):
    sharded, batch = sharded_pair("llama", fast_paths=FastPaths(tree_cache=tree_cache))[0], make_batch((7, 2))
    del batch["labels"]
    out = sharded.generate(**batch, **WITH_LOGITS | {"max_new_tokens": 5})
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 5), value=1)
    logits = sharded(out.sequences[:, -1:], mask, past_key_values=cache_in(out)).logits[:, 0]
    assert_close(logits, sharded.generate(**batch, **WITH_LOGITS).logits[5])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_prefix_that_is_added_after_sharding(options):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")).eval()

    sharded, unsplit = map(adapted, sharded_pair("llama"))
    assert_rows_generate_alone(sharded, unsplit, left_padded(), **options)
    with sharded.disable_adapter(), unsplit.disable_adapter():
        assert_rows_generate_alone(sharded, unsplit, left_padded(), **options)
    with pytest.raises(ValueError, match="prefix cannot go with `prefill_chunk_size`"):
        sharded.generate(**left_padded(), **SETTINGS, prefill_chunk_size=2)
    assert_rows_generate_alone(*map(adapted, sharded_pair("mistral")), left_padded(), **options)
