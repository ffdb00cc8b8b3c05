"""A soft prompt anywhere in a row, on the direct path and in a cache."""

import copy
import warnings

import pytest
import torch

from shardpipe import SlowPathWarning, SoftPrompt
from shardpipe.prompts.layout import Layout
from tests.generating import scaled_rope
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone, sharded_pair, with_embeds

LENGTHS, AT = (9, 3, 12, 7, 7), torch.tensor([4, 3, 0, 1, 7])  # Rows 1 and 4 end with the prompt.


@pytest.fixture(autouse=True)
def slow_paths_are_meant(fallback_is_an_error):
    warnings.simplefilter("ignore", SlowPathWarning)


def direct_pair(model_type, config=None):
    sharded, unsplit = sharded_pair(model_type, config=config)
    sharded.lm_head.register_forward_hook(lambda *_: None)  # A plain hook needs the whole batch at once.
    return sharded, unsplit


@pytest.fixture(scope="module")
def models():
    return direct_pair("gpt2")


def prompted(model, side="left", lengths=LENGTHS, at=AT, **options):
    return make_batch(lengths, side, labelled=1, **options) | {"prompt_embeds": make_prompt(model), "prompt_at": at}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
def test_logits_losses_and_gradients(model_type, side):
    sharded, unsplit = direct_pair(model_type)
    assert_exact(sharded, unsplit, prompted(unsplit, side, extra_pads=1))


def test_one_number_for_all_rows_with_embeddings_and_a_hole(models):
    batch = with_embeds(models[1], prompted(models[1], at=3))
    batch["attention_mask"][2, 3:5] = 0
    assert_exact(*models, batch)


def test_rows_that_run_apart():
    sharded, unsplit = direct_pair(*scaled_rope("longrope"))
    assert_exact(sharded, unsplit, prompted(unsplit, lengths=(9, 3, 20, 7, 7)))


@pytest.mark.parametrize("keep", [1, 4, torch.tensor([0, 8, 11])], ids=str)
@pytest.mark.parametrize("at", [AT, 1], ids=["at the end", "early"])
def test_kept_logits_are_in_the_callers_columns(models, keep, at):
    sharded, unsplit = models
    batch = prompted(unsplit, at=at) | {"labels": None}
    columns = slice(-keep, None) if isinstance(keep, int) else keep
    assert_close(sharded(**batch, logits_to_keep=keep).logits, rows_alone(unsplit, **batch).logits[:, columns])


def test_given_positions_make_room_for_the_prompt(models):
    sharded, unsplit = models
    ids, prompt = make_batch((5,))["input_ids"], make_prompt(unsplit)
    embeds, positions = sharded.embed(ids), torch.arange(10, 18)[None]
    whole = unsplit(inputs_embeds=torch.cat([embeds[:, :2], prompt[None], embeds[:, 2:]], 1), position_ids=positions)
    out = sharded(ids, position_ids=positions[:, :5], prompt_embeds=prompt, prompt_at=2)
    assert_close(out.logits, whole.logits[:, [0, 1, 5, 6, 7]])


def test_a_capture_has_the_callers_columns(models):
    sharded, unsplit = models
    batch = prompted(unsplit)
    with sharded.capture("wte", "lm_head") as acts:
        sharded(**batch)
    assert_close(acts["lm_head"], rows_alone(unsplit, **batch).logits)
    assert_close(acts["transformer.wte"], sharded.embed(batch["input_ids"]) * batch["attention_mask"][..., None])


def first_call(sharded, batch, **options):
    ids, mask, placing = batch["input_ids"], batch["attention_mask"], batch.keys() & {"prompt_embeds", "prompt_at"}
    with torch.no_grad():
        prompt = {name: batch[name] for name in placing}
        return sharded(ids[:, :-2], attention_mask=mask[:, :-2], use_cache=True, **prompt, **options).to_tuple()[1]


@pytest.mark.parametrize("placing", [{}, {"prompt_at": torch.tensor([4, 1, 0])}], ids=["first", "inside"])
@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "qwen3_next"])
def test_a_cache_made_under_a_prompt_can_be_continued(model_type, placing):
    sharded, unsplit = sharded_pair(model_type)
    batch = make_batch((9, 3, 6), "left") | {"prompt_embeds": make_prompt(unsplit), **placing}
    ids, mask, expected = batch["input_ids"], batch["attention_mask"], rows_alone(unsplit, **batch).logits
    for positions in (None, (mask.cumsum(1) - 1).clamp(min=0)):
        cache = copy.deepcopy(first_call(sharded, batch))
        for stop in (8, 9):
            new, given = slice(stop - 1, stop), {"attention_mask": mask[:, :stop], "past_key_values": cache}
            with torch.no_grad():
                out = sharded(ids[:, new], position_ids=None if positions is None else positions[:, new], **given)
            assert_close(out.logits, expected[:, new])


def test_a_mask_or_positions_may_count_the_caches_prompt(models):
    sharded, unsplit = models
    batch = make_batch((7, 7)) | {"prompt_embeds": make_prompt(unsplit)}
    expected = rows_alone(unsplit, **batch).logits[:, 5:]
    own, counting = torch.tensor([[5, 6]]), torch.tensor([[8, 9]])
    for given in ({}, {"attention_mask": torch.ones(2, 10)}, {"position_ids": own}, {"position_ids": counting}):
        out = sharded(batch["input_ids"][:, 5:], past_key_values=first_call(sharded, batch), **given)
        assert_close(out.logits, expected)


def test_what_a_cache_cannot_do_is_refused(models):
    sharded, unsplit = models
    batch = prompted(unsplit, lengths=(9, 4), at=2)
    ids, mask, cache = batch["input_ids"], batch["attention_mask"], first_call(sharded, batch)
    with pytest.raises(ValueError, match="has 2 columns, but must have 9"):
        sharded(ids[:, -2:], attention_mask=mask[:, -2:], past_key_values=cache)
    with pytest.raises(ValueError, match="first call only"):
        sharded(ids[:, -2:], attention_mask=mask, past_key_values=cache, prompt_embeds=batch["prompt_embeds"])
    with pytest.raises(ValueError, match="needs 100 positions"):
        sharded(ids.repeat(1, 10), past_key_values=cache)
    with pytest.raises(ValueError, match="`token_type_ids` has no entries for the prompt"):
        sharded(**batch, token_type_ids=torch.zeros_like(ids))
    with pytest.raises(ValueError, match="row 1 has no token"):
        first_call(sharded, prompted(unsplit, lengths=(9, 2), at=0))
    mask[0, 1] = 0
    with pytest.raises(ValueError, match=r"row 0 has .* a hole"):
        first_call(sharded, batch)


def test_a_padded_cache_is_not_continued_past_a_switch_of_the_rotary_table():
    sharded, _ = sharded_pair(scaled_rope("dynamic")[0], config=scaled_rope("dynamic")[1])
    batch = make_batch((17, 6), "left")
    cache = first_call(sharded, batch)
    with pytest.raises(ValueError, match="change with padding"):
        sharded(batch["input_ids"][:, -2:], attention_mask=batch["attention_mask"], past_key_values=cache)


@pytest.mark.parametrize("call", ["forward", "score", "generate"])
def test_a_place_outside_its_row_is_refused(models, call):
    sharded, unsplit = models
    batch, run = prompted(unsplit), getattr(sharded, call)
    for at, message in ((4, "is 4 for row 1"), (-1, "is -1 for row 0"), (AT[:3], "row 3 has no entry")):
        with pytest.raises(ValueError, match=message):
            run(**batch | {"prompt_at": at})
    with pytest.raises(ValueError, match="no prompt to place"):
        run(**batch | {"prompt_embeds": None})


def test_a_prompt_that_was_tuned_elsewhere_needs_its_place():
    sharded, unsplit = sharded_pair("gpt2")
    prompt, batch = SoftPrompt(make_prompt(unsplit), layout=Layout("after-text")), make_batch((5, 5))
    for call in (sharded, sharded.forward_backward, sharded.score):
        with pytest.raises(ValueError, match=r"tuned at 'after-text'.*`prompt_at`"):
            call(**batch, prompt_embeds=prompt)
    with pytest.raises(ValueError, match=r"tuned at 'after-text'.*`prompt_at`"):
        sharded.generate(batch["input_ids"], prompt_embeds=prompt, max_new_tokens=1)
    for at in (0, 3):
        expected = rows_alone(unsplit, **batch, prompt_embeds=prompt.weight, prompt_at=at)
        assert_close(sharded(**batch, prompt_embeds=prompt, prompt_at=at).logits, expected.logits)
