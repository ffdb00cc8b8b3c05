import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation.streamers import BaseStreamer

from shardpipe import SoftPrompt
from tests.generating import (
    DIRECT,
    PROMPT_IDS,
    SETTINGS,
    WITH_LOGITS,
    assert_same_generation,
    left_padded,
    with_real_prompt,
)
from tests.looking import hook_count
from tests.oracle import assert_close, make_batch, rows_alone, sharded_pair
from tests.tiny_models import skip_if_absent

WAYS = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 0.7, "num_return_sequences": 2},
    "no cache": {"use_cache": False},
}


@pytest.fixture(scope="module")
def models():
    return sharded_pair("gpt2")


def generated(model, batch, **options):
    torch.manual_seed(0)
    return model.generate(**batch, **WITH_LOGITS | options)


def assert_generates_alike(sharded, unsplit, batch, **options):
    """Without a prompt, and with a soft prompt made of real tokens' embeddings."""
    assert_same_generation(generated(sharded, batch, **options), generated(unsplit, batch, **options))
    actual = generated(sharded, batch, prompt_embeds=SoftPrompt(sharded.embed(PROMPT_IDS)), **options)
    assert_same_generation(actual, generated(unsplit, with_real_prompt(batch), **options))
    copies = len(actual.sequences) // len(batch["input_ids"])
    assert torch.equal(actual.sequences[::copies, : -len(actual.logits)], batch["input_ids"])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lengths", [(7, 2, 5), (4, 4), (1,)])
def test_each_way_of_decoding(models, way, lengths):
    assert_generates_alike(*models, left_padded(lengths), **WAYS[way])


# Mistral has a window of 4, shorter than the prompt. tests/devices/test_generate.py does the same for five more types.
@pytest.mark.parametrize("model_type", ["mistral", "bloom", "gptj", "mixtral"])
def test_architectures(model_type):
    models = sharded_pair(model_type)
    for way in ("greedy", "beams"):
        assert_generates_alike(*models, left_padded(), **WAYS[way])


@DIRECT
def test_ids_alone_and_embeddings_as_input(models):
    sharded, unsplit = models
    ids = left_padded((5, 5))["input_ids"]
    assert torch.equal(sharded.generate(ids, **SETTINGS), unsplit.generate(ids, **SETTINGS))
    assert torch.equal(sharded.generate(**SETTINGS), unsplit.generate(**SETTINGS))
    whole = generated(unsplit, {"inputs": torch.cat([PROMPT_IDS.expand(2, -1), ids], 1)})
    prompt = sharded.embed(PROMPT_IDS)
    assert_same_generation(generated(sharded, {"inputs": ids}, prompt_embeds=prompt), whole)
    assert_same_generation(generated(sharded, {"inputs_embeds": sharded.embed(ids)}, prompt_embeds=prompt), whole)


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}])
@DIRECT
def test_several_tokens_a_step(models, options):
    ids = torch.tensor([[4, 5, 6, 7, 4, 5, 6, 7, 4, 5]])
    assert_generates_alike(*models, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, **options)


@DIRECT
def test_a_static_cache(models):
    sharded, unsplit = models
    batch, static = left_padded(), {"cache_implementation": "static"}
    assert_same_generation(generated(sharded, batch, **static), generated(unsplit, batch))
    for batch in (left_padded(), left_padded((3,))):
        with pytest.raises(ValueError, match="dynamic cache"):
            generated(sharded, batch, prompt_embeds=sharded.embed(PROMPT_IDS), **static)


def test_rows_stop_at_their_end_token(models):
    sharded, unsplit = models
    batch = left_padded()
    settings = SETTINGS | {"eos_token_id": int(unsplit.generate(**batch, **SETTINGS)[0, 8])}
    actual = sharded.generate(**batch, **settings)
    assert torch.equal(actual, unsplit.generate(**batch, **settings))
    assert actual[0, -1] == SETTINGS["pad_token_id"]


class Recorder(BaseStreamer):
    def __init__(self):
        self.pieces = []

    def put(self, value):
        self.pieces.append(value.flatten().tolist())

    def end(self):
        self.pieces.append("end")


def test_a_streamer_gets_the_input_then_each_token_and_never_the_prompt(models):
    sharded, _ = models
    batch, streamer = left_padded((3,)), Recorder()
    [ids] = sharded.generate(**batch, **SETTINGS, prompt_embeds=sharded.embed(PROMPT_IDS), streamer=streamer).tolist()
    assert streamer.pieces == [ids[:3], *([token] for token in ids[3:]), "end"]


@pytest.mark.parametrize("way", WAYS)
def test_an_intervention_holds_at_every_step_and_is_told_the_callers_rows(models, way):
    sharded, unsplit = models
    batch, steer = left_padded(), torch.randn(3, 1, 64, generator=torch.Generator().manual_seed(0))
    with unsplit.transformer.h[2].register_forward_hook(lambda _, a, x: x + steer.repeat_interleave(len(x) // 3, 0)):
        expected = generated(unsplit, batch, **WAYS[way])
    with sharded.intervene("h.2", lambda x, rows: x + steer[rows]), sharded.capture("lm_head") as acts:
        assert_same_generation(generated(sharded, batch, **WAYS[way]), expected)
    assert_close(acts["lm_head"][:, -1], expected.logits[-1])
    assert hook_count(sharded) == 0


def test_an_intervention_does_not_see_the_prompt(models):
    sharded, unsplit = models
    batch = left_padded((4,))

    def change(_module, _args, x):
        return x * torch.where(torch.arange(x.shape[1]) < 5 * (x.shape[1] > 1), 1, -2)[:, None]

    with unsplit.transformer.h[1].register_forward_hook(change):
        expected = generated(unsplit, with_real_prompt(batch))
    with sharded.intervene("h.1", lambda x, rows: -2 * x):
        assert_same_generation(generated(sharded, batch, prompt_embeds=sharded.embed(PROMPT_IDS)), expected)


@DIRECT
def test_plain_hooks_fire_at_every_step(models):
    seen = []
    for model in models:
        module = getattr(model, "module", model)
        with module.lm_head.register_forward_hook(lambda _, a, x: seen.append(x.shape)):
            generated(model, left_padded())
    assert len(seen) == 12
    assert seen[:6] == seen[6:]


def test_bad_input_is_refused(models):
    sharded, _ = models
    batch = left_padded()
    with pytest.raises(ValueError, match="atention_mask"):
        sharded.generate(batch["input_ids"], atention_mask=batch["attention_mask"], **SETTINGS)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        sharded.generate(batch["input_ids"] + 128, **SETTINGS)
    with pytest.raises(ValueError, match="made for this model"):
        sharded.generate(**batch, prompt_embeds=torch.zeros(3, 32), **SETTINGS)
    with pytest.raises(ValueError, match="pass `input_ids`"):
        sharded.generate(prompt_embeds=torch.zeros(3, 64), **SETTINGS)
    for batch in (left_padded(), left_padded((7,))):
        with pytest.raises(ValueError, match="position table has 96"):
            sharded.generate(**batch, prompt_embeds=torch.zeros(86, 64), **SETTINGS)


def test_arguments_by_position(models):
    sharded, unsplit = models
    ids, config = left_padded((5, 5))["input_ids"], GenerationConfig(**SETTINGS, num_beams=2)
    arguments = (ids, config, LogitsProcessorList([lambda _, scores: scores.roll(1, 1)]))
    assert torch.equal(sharded.generate(*arguments), unsplit.generate(*arguments))
    with pytest.raises(TypeError, match="generation_config"):
        sharded.generate(ids, config, generation_config=config)
    with pytest.raises(TypeError, match="inputs"):
        sharded.generate(ids, inputs=ids)


def last_logits(model, input_ids, **_):
    return model(input_ids).logits[:, -1]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@DIRECT
def test_a_loop_of_your_own_keeps_its_mask(model_type):
    sharded, unsplit = sharded_pair(model_type)
    batch = left_padded()

    def loop(model, input_ids, **_):
        mask = batch["attention_mask"]
        return (model(input_ids, mask) if model_type == "llama" else model(input_ids, None, mask)).logits[:, -1]

    assert_close(
        sharded.generate(**batch, **SETTINGS, custom_generate=loop), rows_alone(unsplit, **batch).logits[:, -1]
    )


@DIRECT
def test_a_loop_of_your_own_is_refused_where_its_rows_would_be_rearranged(models):
    sharded, batch = models[0], make_batch((5, 3))
    del batch["labels"]
    with pytest.raises(ValueError, match="`custom_generate` runs the model on other rows"):
        sharded.generate(**left_padded(), **SETTINGS, custom_generate=last_logits, prompt_embeds=torch.zeros(3, 64))
    with pytest.raises(ValueError, match="`custom_generate` cannot go with rows that are padded on the right"):
        sharded.generate(**batch, **SETTINGS, custom_generate=last_logits)


@pytest.mark.parametrize("prompt", [None, torch.zeros(2, 64)], ids=["plain", "prompt"])
def test_observers_in_a_block_that_reuses_earlier_keys(prompt):
    skip_if_absent("gemma4_text")
    sharded, unsplit = sharded_pair("gemma4_text")
    batch = left_padded()
    with sharded.intervene("layers.3", lambda x, rows: x + 1), sharded.capture("layers.2", steps=True) as acts:
        actual = generated(sharded, batch, prompt_embeds=prompt)
    with unsplit.model.layers[3].register_forward_hook(lambda _, a, x: x + 1):
        assert_close(actual.logits[0], rows_alone(unsplit, **batch, prompt_embeds=prompt).logits[:, -1])
        if prompt is None:
            assert_same_generation(actual, generated(unsplit, batch))
    with sharded.capture("layers.2") as whole:
        sharded(**batch, prompt_embeds=prompt)
    assert_close(acts.steps[0]["model.layers.2"], whole["model.layers.2"])


@pytest.mark.filterwarnings("ignore:`prefill_chunk_size` is left out")
@pytest.mark.parametrize(
    "options", [{"guidance_scale": 2.0}, {"prefill_chunk_size": 4}, {"cache_implementation": "static"}], ids=str
)
@DIRECT
def test_a_capture_has_the_input_and_then_one_step_for_each_new_token(models, options):
    sharded, unsplit = models
    batch = left_padded()
    with sharded.intervene("h.1", lambda x, rows: -x), sharded.capture("wte", steps=True) as acts:
        actual = generated(sharded, batch, **options)
    with unsplit.transformer.h[1].register_forward_hook(lambda _, a, x: -x):
        assert torch.equal(actual.sequences, generated(unsplit, batch, **options).sequences)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 5), value=1)
    steps = [step["transformer.wte"] for step in acts.steps]
    assert [step.shape[1] for step in steps] == [7, 1, 1, 1, 1, 1]
    assert_close(torch.cat(steps, 1), unsplit.transformer.wte(actual.sequences[:, :-1]) * mask[..., None])
    assert torch.equal(acts["transformer.wte"], steps[-1])


@DIRECT
def test_steps_are_refused_where_one_forward_makes_several_tokens(models):
    with models[0].capture("h.1", steps=True), pytest.raises(ValueError, match="assisted decoding"):
        generated(models[0], left_padded((5,)), prompt_lookup_num_tokens=2)


@pytest.mark.parametrize("way", ["left", "right", "prompt", "no cache"])
def test_a_capture_is_zero_once_a_row_has_ended(way):
    sharded, _ = sharded_pair("llama")
    batch = make_batch((7, 2, 5), "right" if way == "right" else "left")
    del batch["labels"]
    options = {"prompt": {"prompt_embeds": torch.ones(2, 64)}, "no cache": {"use_cache": False}}.get(way, {})
    with sharded.capture("layers.1", steps=True) as endless:
        new = generated(sharded, batch, **options).sequences[:, 7:]
    with sharded.capture("layers.1", steps=True) as acts:
        generated(sharded, batch, **options, eos_token_id=int(new[1, 1]))
    assert len(acts.steps) == 6
    for i, (step, whole) in enumerate(zip(acts.steps, endless.steps, strict=True)):
        goes_on = (new[:, :i] != new[1, 1]).all(1)
        assert_close(step["model.layers.1"], whole["model.layers.1"] * goes_on[:, None, None])


@DIRECT
def test_guidance_does_not_count_the_padding_of_its_negative_prompts(models):
    sharded, unsplit = models
    ids, negative = left_padded((4, 4))["input_ids"], left_padded((5, 2))
    options = WITH_LOGITS | {"guidance_scale": 2.0, "output_scores": True}
    given = {"negative_prompt_ids": negative["input_ids"], "negative_prompt_attention_mask": negative["attention_mask"]}
    actual = sharded.generate(ids, **given, **options)
    expected = unsplit.generate(ids[1:], negative_prompt_ids=negative["input_ids"][1:, -2:], **options)
    assert_close(torch.stack(actual.scores)[:, 1:], torch.stack(expected.scores))
