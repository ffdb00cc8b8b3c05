"""A processor's output goes in as it is, is pipelined, and gives each row its own results."""

import copy
import warnings
from functools import cache

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from shardpipe import DirectPathWarning, ShardedModel, make_plan
from tests import layouts
from tests.cases import each_value
from tests.forests import count_tokens, distinct_tokens, total
from tests.generating import DIRECT
from tests.oracle import assert_close, assert_exact, cut, make_prompt
from tests.tiny_models import skip_if_absent
from tests.vision import IMAGE, MIXED, TYPES, Conversations, text, vision_config, vision_model

pytestmark = pytest.mark.filterwarnings("error::shardpipe.SlowPathWarning")
each_type = pytest.mark.parametrize("model_type", TYPES)
one_of_each_form = pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "idefics3"])


def with_frozen_decay_rates(model):
    """In fp32 their gradients are mostly rounding: see `staying_in_fp64`. test_hybrids.py checks them in fp64."""
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.requires_grad_(False)
    return model


@cache
def _models(model_type):
    unsplit = with_frozen_decay_rates(vision_model(model_type))
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=cut(["cpu"] * 3, 1, 2))  # Among Qwen3-VL's deep features.
    return sharded, unsplit, count_tokens(sharded)


def models(model_type):
    sharded, unsplit, shapes = _models(model_type)
    shapes.clear()
    sharded.zero_grad()
    return sharded, unsplit, shapes


@each_value(model_type=TYPES, side=["right", "left"])
def test_rows_with_any_number_of_images_are_exact_and_pipelined(model_type, side):
    sharded, unsplit, shapes = models(model_type)
    rows = Conversations(unsplit, MIXED, side)
    assert_exact(sharded, unsplit, rows.batch, expected=rows.alone(unsplit), micro_batch_size=2)
    assert len(shapes) > 2 * 3


@each_type
def test_a_prompt_goes_before_between_or_after_images(model_type):
    sharded, unsplit, _ = models(model_type)
    rows = Conversations(unsplit, MIXED)
    for at in (0, torch.tensor([len(rows.ids[0]) - 2, 3, 2, len(rows.ids[3]), 0])):
        prompt = {"prompt_embeds": make_prompt(unsplit), "prompt_at": at}
        assert_exact(sharded, unsplit, rows.batch | prompt, expected=rows.alone(unsplit, **prompt))


@one_of_each_form
@pytest.mark.parametrize(("images", "needs_gradient"), [((0, 0, 0), False), ((0, 2, 4), False), ((0, 0, 0), True)])
def test_rows_share_an_image_only_if_it_is_the_same_and_needs_no_gradient(model_type, images, needs_gradient):
    sharded, unsplit, shapes = models(model_type)
    parts = [[text(0, 10), image, text(1, 10), [3 + i] * 4] for i, image in enumerate(images)]
    rows = Conversations(unsplit, parts, needs_gradient=needs_gradient)
    with layouts.forced(layouts.single_rows):
        assert_exact(sharded, unsplit, rows.batch, expected=rows.alone(unsplit))
        shapes.clear()
        sharded.forward_backward(**rows.batch)
    before = rows.ids[0].index(IMAGE)
    apart = before + sum(len(ids) - 1 - before for ids in rows.ids)
    is_shared = len(set(images)) == 1 and not needs_gradient
    assert total(shapes) == (distinct_tokens([ids[:-1] for ids in rows.ids]) if is_shared else apart)


@one_of_each_form
def test_a_row_may_end_with_its_image_or_have_no_label_after_it(model_type):
    sharded, unsplit, _ = models(model_type)
    rows = Conversations(unsplit, [[text(0, 9), 0], [text(0, 9), 0], [text(0, 9), 0, text(1, 8)]], needs_gradient=False)
    rows.batch["attention_mask"][0, len(rows.ids[0]) - 1] = 0
    with layouts.forced(layouts.single_rows):
        assert_exact(sharded, unsplit, rows.batch, expected=rows.alone(unsplit))


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_a_processor_s_text_alone_packs_also_after_a_call_with_images(model_type):
    sharded, unsplit, shapes = models(model_type)
    with torch.no_grad():
        sharded.module(**Conversations(unsplit, MIXED).batch)
    rows = Conversations(unsplit, [[text(0, 6), text(i, i)] for i in range(1, 4)])
    with layouts.forced(layouts.one_pack):
        assert_exact(sharded, unsplit, rows.batch, expected=rows.alone(unsplit))
    assert {lines for lines, _ in shapes} == {1}


def test_a_model_that_numbers_its_images_through_the_batch_gives_each_row_its_own_positions():
    skip_if_absent("hunyuan_vl")
    sharded, unsplit, _ = models("hunyuan_vl")
    rows = Conversations(unsplit, MIXED)
    assert_exact(sharded, unsplit, rows.batch, expected=rows.alone(unsplit))


@each_type
@pytest.mark.parametrize("prompt_at", [None, 0, 3])
@DIRECT
def test_generate_gives_each_row_its_own_logits(model_type, prompt_at):
    sharded, unsplit, _ = models(model_type)
    rows, steps = Conversations(unsplit, MIXED[:3], "left", needs_gradient=False), 3
    prompt = {} if prompt_at is None else {"prompt_embeds": make_prompt(unsplit), "prompt_at": prompt_at}
    inputs = {name: x for name, x in rows.batch.items() if name != "labels"}
    settings = {"return_dict_in_generate": True, "output_logits": True, "suppress_tokens": list(range(120, 128))}
    out = sharded.generate(**inputs, **prompt, max_new_tokens=steps, min_new_tokens=steps, do_sample=False, **settings)
    longer = [[*parts, new] for parts, new in zip(MIXED, out.sequences[:, -steps:-1].tolist(), strict=False)]
    expected = Conversations(unsplit, longer, "left").alone(unsplit, **prompt)
    assert_close(torch.stack(out.logits, 1), expected.logits[:, -steps:])


@pytest.mark.parametrize("parts", [MIXED[:3], [[text(0, 5)], [text(1, 2)]]])
@torch.no_grad()
@DIRECT
def test_a_cache_keeps_the_positions_that_its_images_moved_through_other_calls(parts):
    sharded, unsplit, _ = models("qwen3_vl")

    def inputs(rows):
        return {name: x for name, x in Conversations(unsplit, rows, "left").batch.items() if name != "labels"}

    longer = Conversations(unsplit, [[*row, [7]] for row in parts], "left")
    ids, mask, expected = longer.batch["input_ids"], longer.batch["attention_mask"], longer.alone(unsplit).logits
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    for first in (sharded(**inputs(parts), use_cache=True), sharded.generate(**inputs(parts), **settings)):
        sharded(**inputs(MIXED[3:4]), use_cache=True)
        out = sharded(ids[:, -1:], attention_mask=mask, past_key_values=copy.deepcopy(first.past_key_values))
        assert_close(out.logits, expected[:, -1:])
        sharded(**inputs(MIXED[3:4]), use_cache=True)
        out = sharded.generate(ids, attention_mask=mask, past_key_values=first.past_key_values, **settings)
        assert_close(out.logits[0], expected[:, -1])


@one_of_each_form
@DIRECT
def test_image_tokens_that_do_not_match_the_images_name_the_row(model_type):
    sharded, unsplit, _ = models(model_type)
    rows = Conversations(unsplit, MIXED)
    batch = {name: x for name, x in rows.batch.items() if "type" not in name}
    short, more = batch["input_ids"].clone(), batch["input_ids"].clone()
    short[2, rows.ids[2].index(IMAGE)], more[4, 0] = 5, IMAGE
    with pytest.raises(ValueError, match=r"row 2 has \d+ image tokens, but (the next|its) images make"):
        sharded.score(**batch | {"input_ids": short})
    inputs = {name: x for name, x in rows.batch.items() if name != "labels"} | {"input_ids": short}
    with pytest.raises(ValueError, match="row 2 has"):
        sharded(**inputs, use_cache=True)
    left = Conversations(unsplit, MIXED, "left").batch
    del left["labels"]
    left["input_ids"][2, -5] = 5
    for prompt in ({}, {"prompt_embeds": make_prompt(unsplit)}):
        with pytest.raises(ValueError, match="row 2 has"):
            sharded.generate(**left, **prompt, max_new_tokens=1)
    with pytest.raises(ValueError, match=r"row 4 has 1 image tokens, but (no image is left|its images make 0)"):
        sharded.score(**batch | {"input_ids": more})
    with pytest.raises(ValueError, match=r"1 of the 4 images are left over|row 3 has 0 image tokens"):
        sharded.score(**batch | {"input_ids": batch["input_ids"].index_fill(0, torch.tensor([3]), 5)})
    with pytest.raises(ValueError, match="for row 3, which is among the tokens of an image"):
        sharded.score(**rows.batch, prompt_embeds=make_prompt(unsplit), prompt_at=2)


def test_an_image_is_not_given_to_another_row_than_its_own():
    sharded, unsplit, _ = models("smolvlm")
    batch = Conversations(unsplit, MIXED[:2]).batch
    with pytest.raises(ValueError, match="row 0 has 4 image tokens, but its images make 0"):
        sharded.score(**batch | {name: x.flip(0) for name, x in batch.items() if "pixel" in name})


@each_type
def test_a_checkpoint_loads_with_its_tower_on_the_first_stage_and_is_exact_on_both_paths(model_type, tmp_path):
    unsplit = with_frozen_decay_rates(vision_model(model_type))
    unsplit.save_pretrained(tmp_path)
    vision = {"vision": True} if model_type == "qwen3_5" else {}
    sharded = ShardedModel.from_pretrained(tmp_path, stages=cut(["cpu"] * 2, 2), trainable=True, **vision)
    plan = make_plan(tmp_path, stages=cut(["cpu"] * 2, 2), seq_len=32, **vision)
    outside = {x for name, x in sharded.named_parameters() if "vis" in name or "connector" in name or "proj" in name}
    outside -= {x for name, x in sharded.named_parameters() if ".layers." in name and "vis" not in name}
    assert outside and outside <= set(sharded.stages[0].parameters())
    assert plan.stages[0].weight_bytes >= sum(x.nbytes for x in sharded.stages[0].parameters())
    rows = Conversations(unsplit, MIXED, "left")
    assert_close(sharded.score(**rows.batch).token_losses, rows.alone(unsplit).token_losses)

    with_frozen_decay_rates(sharded).lm_head.register_forward_hook(lambda *_: None)
    for prompt in ({}, {"prompt_embeds": make_prompt(unsplit), "prompt_at": torch.tensor([2, 3, 2, 0, 0])}):
        with warnings.catch_warnings(action="ignore", category=DirectPathWarning):
            assert_exact(sharded, unsplit, rows.batch | prompt, expected=rows.alone(unsplit, **prompt))


def test_a_checkpoint_with_a_class_for_its_text_loads_that_and_says_how_to_get_the_tower(tmp_path):
    unsplit = vision_model("qwen3_5")
    unsplit.save_pretrained(tmp_path)
    sharded = ShardedModel.from_pretrained(tmp_path, stages=["cpu"] * 2)
    assert type(sharded.module).__name__ == "Qwen3_5ForCausalLM"
    with pytest.raises(TypeError, match="vision=True"):
        sharded.score(**Conversations(unsplit, MIXED).batch)
    with pytest.raises(ValueError, match="takes no images"):
        make_plan(vision_config("llava").text_config, vision=True)


@DIRECT
def test_smolvlm_gives_the_unsplit_loss_image_gradient_and_next_token():
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    small = {"max_image_size": {"longest_edge": 192}, "image_seq_len": 9}  # A seventh of the usual patches.
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, **small)
    image = Image.radial_gradient("L").convert("RGB")
    texts = ["User:<image>What is this?\nAssistant: A ring.", "User: Say hello.\nAssistant: Hello."]
    batch = dict(processor(text=texts, images=[[image], []], padding=True, return_tensors="pt"))
    is_text = batch["attention_mask"].bool() & (batch["input_ids"] != processor.image_token_id)
    batch["labels"], pixels = batch["input_ids"].masked_fill(~is_text, -100), batch["pixel_values"].requires_grad_()
    unsplit = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    expected = unsplit(**batch)
    (gradient,) = torch.autograd.grad(expected.loss, pixels)
    sharded = ShardedModel.from_pretrained(name, stages=["cpu", "cpu"], dtype="float32")
    assert_close(sharded.forward_backward(**batch, micro_batch_size=1).loss, expected.loss)
    assert_close(pixels.grad, gradient, 1e-3)
    longest = {name: x[:1].detach() for name, x in batch.items() if name != "labels"}
    assert sharded.generate(**longest, max_new_tokens=1, do_sample=False)[0, -1] == expected.logits[0, -1].argmax()


def test_patterns_pass_over_the_tower():
    sharded, unsplit, _ = models("llava")
    with sharded.capture("mlp") as acts:
        sharded.score(**Conversations(unsplit, MIXED[:2]).batch)
    assert list(acts) == [f"{name}.mlp" for name in sharded.block_names]
    with pytest.raises(ValueError, match="use a plain hook"):
        sharded.capture("mlp", "fc1")


@DIRECT
def test_a_processor_s_arrays_go_in_and_generate_asks_for_left_padding():
    sharded, unsplit, _ = models("qwen3_vl")
    rows = Conversations(unsplit, MIXED[:2], needs_gradient=False)
    assert_close(sharded.score(**{name: x.numpy() for name, x in rows.batch.items()}).loss, rows.alone(unsplit).loss)
    del rows.batch["labels"]
    with pytest.raises(ValueError, match='padding_side="left"'):
        sharded.generate(**rows.batch, max_new_tokens=1)


@DIRECT
def test_a_video_keeps_its_positions_under_a_prompt():
    sharded, unsplit, _ = models("qwen3_5")
    rows, prompt = Conversations(unsplit, MIXED[:2], "left", needs_gradient=False), make_prompt(unsplit)
    batch, expected = rows.batch, rows.alone(unsplit, prompt).logits  # One frame is as an image.
    video = {
        "input_ids": batch["input_ids"].masked_fill(batch["input_ids"] == IMAGE, unsplit.config.video_token_id),
        "attention_mask": batch["attention_mask"],
        "pixel_values_videos": batch["pixel_values"],
        "video_grid_thw": batch["image_grid_thw"],
        "mm_token_type_ids": 2 * batch["mm_token_type_ids"],
    }
    with pytest.warns(DirectPathWarning):
        assert_close(sharded(**video, prompt_embeds=prompt).logits, expected)
    out = sharded.generate(
        **video, prompt_embeds=prompt, max_new_tokens=1, return_dict_in_generate=True, output_logits=True
    )
    assert_close(out.logits[0], expected[:, -1])
