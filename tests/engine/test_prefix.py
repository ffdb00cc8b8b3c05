"""A kept prefix gives the results of rows that start with its tokens."""

import copy
import json
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import DynamicCache

from shardpipe import Prefix, ShardedModel
from tests import layouts
from tests.generating import DIRECT, SETTINGS, WITH_LOGITS, left_padded, scaled_rope
from tests.oracle import assert_close, assert_same_gradients, make_batch, rows_alone, sharded_pair, take_gradients
from tests.tiny_models import skip_if_absent, tiny_model

CONTEXT = torch.randint(3, 100, (30,), generator=torch.Generator().manual_seed(1))
pair = cache(sharded_pair)


def after_context(unsplit, batch):
    """The oracle's results for rows that start with the context, in the rows' own columns."""
    start = {"input_ids": CONTEXT, "attention_mask": torch.ones_like(CONTEXT), "labels": torch.full_like(CONTEXT, -100)}
    found = rows_alone(
        unsplit, **{name: torch.cat([start[name].expand(len(x), -1), x], 1) for name, x in batch.items()}
    )
    return found.logits[:, len(CONTEXT) :], found.token_losses[:, len(CONTEXT) :]


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_5_text", "gptj", "roberta", "gemma4_text"])
def test_every_call_goes_on_from_it_any_number_of_times(model_type):
    skip_if_absent(model_type)
    (sharded, unsplit), batch = pair(model_type), make_batch(side="left", labelled=1)
    with layouts.forced(layouts.chunks_of_three):
        prefix = sharded.prefill(CONTEXT)
    logits, losses = after_context(unsplit, batch)
    assert len(prefix) == 30
    for _ in range(2):
        with sharded.profile() as profile:
            assert_close(sharded.score(**batch, prefix=prefix).token_losses, losses)
        assert profile.tokens_computed < 2 * 37 < profile.tokens_given
        assert_close(sharded(**batch, prefix=prefix).logits, logits)
    for options in ({}, {"num_beams": 2}, {"use_cache": False}) if model_type != "roberta" else ():
        batch = left_padded()
        out = sharded.generate(**batch, prefix=prefix, **WITH_LOGITS | options)
        for row, mask in enumerate(batch["attention_mask"].bool()):
            expected = unsplit.generate(
                torch.cat([CONTEXT, batch["input_ids"][row, mask]])[None], **WITH_LOGITS | options
            )
            assert_close(torch.stack(out.logits).unflatten(1, (3, -1))[:, row], torch.stack(expected.logits))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 3.0, "num_beams": 2},
        {"encoder_repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"min_length": 36, "eos_token_id": list(range(3, 120))},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_options_of_generate_see_its_tokens(options, tmp_path):
    (sharded, unsplit), batch = pair("llama"), left_padded()
    sharded.prefill(CONTEXT).save_pretrained(tmp_path)
    found = sharded.generate(**batch, prefix=Prefix.from_pretrained(tmp_path), **SETTINGS | options)
    for new, ids, mask in zip(found, batch["input_ids"], batch["attention_mask"].bool(), strict=True):
        whole = torch.cat([CONTEXT, ids[mask]])
        expected = unsplit.generate(whole[None], **SETTINGS | options)[0, len(whole) :]
        assert torch.equal(new[len(ids) :][: len(expected)], expected)


def test_hidden_states_have_the_rows_own_columns():
    (sharded, unsplit), ids = pair("llama"), make_batch((4, 4))["input_ids"]
    states = sharded(ids, prefix=sharded.prefill(CONTEXT[None]), output_hidden_states=True).hidden_states
    expected = unsplit(torch.cat([CONTEXT.expand(2, -1), ids], 1), output_hidden_states=True).hidden_states
    assert_close(torch.stack(states), torch.stack(expected)[:, :, 30:])


@pytest.mark.parametrize("way", ["forward", "forward_backward"])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_its_gradient_is_that_to_the_unsplit_models_cache(model_type, way):
    (sharded, unsplit), batch = sharded_pair(model_type), make_batch((5, 5, 5), labelled=1)
    prefix = sharded.prefill(CONTEXT).requires_grad_()
    twin, cache = copy.deepcopy(prefix), DynamicCache()
    for layer in range(4):
        cache.update(*(getattr(twin, f"{name}_{layer}").expand(3, -1, -1, -1) for name in ("keys", "values")), layer)
    embeds = torch.cat([twin.last.expand(3, -1, -1), unsplit.get_input_embeddings()(batch["input_ids"])], 1)
    labels = torch.nn.functional.pad(batch["labels"], (1, 0), value=-100)
    unsplit(inputs_embeds=embeds, labels=labels, past_key_values=cache).loss.backward()
    out = getattr(sharded, way)(**batch, prefix=prefix)
    if way == "forward":
        out.loss.backward()
    assert_same_gradients(take_gradients(prefix), take_gradients(twin))
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_it_is_trained_beside_weights_saved_and_used_on_another_split(model_type, tmp_path):
    sharded, batch = sharded_pair(model_type)[0], make_batch(labelled=1)
    sharded.requires_grad_(False).model.layers[1].mlp.requires_grad_()
    prefix = sharded.prefill(CONTEXT).requires_grad_()
    optimizer, losses = torch.optim.Adam([*prefix.parameters(), *sharded.model.layers[1].mlp.parameters()], 0.01), []
    for _ in range(3):
        losses.append(sharded.forward_backward(**batch, prefix=prefix).loss)
        assert all(x.grad is not None for x in prefix.parameters())
        optimizer.step()
        optimizer.zero_grad()
    assert losses[2] < losses[1] < losses[0]
    prefix.save_pretrained(tmp_path)
    other, loaded = ShardedModel(copy.deepcopy(sharded.module), stages=["cpu"] * 3), Prefix.from_pretrained(tmp_path)
    assert_close(other.score(**batch, prefix=loaded).token_losses, sharded.score(**batch, prefix=prefix).token_losses)
    with pytest.raises(ValueError, match="`prefix` is stale"):
        ShardedModel(copy.deepcopy(sharded.module).apply(_halve), stages=["cpu"]).score(**batch, prefix=loaded)


@torch.no_grad()
def _halve(module):
    for weight in module.parameters(recurse=False):
        weight.mul_(0.5)


def test_it_is_trained_in_fp32_on_a_model_in_half_precision():
    sharded = ShardedModel(tiny_model("llama").bfloat16().requires_grad_(False), stages=["cpu", "cpu"])
    prefix, batch = sharded.prefill(CONTEXT), make_batch()
    expected = sharded.score(**batch, prefix=prefix).loss
    assert_close(sharded.forward_backward(**batch, prefix=prefix.float().requires_grad_()).loss, expected)
    assert {x.grad.dtype for x in prefix.parameters()} == {torch.float32}
    sharded.generate(**left_padded(), prefix=prefix, **SETTINGS)


def test_the_stored_format_opens():
    prefix = Prefix.from_pretrained(Path(__file__).parents[1] / "fixtures" / "prefix-v1")
    assert (len(prefix), len(list(prefix.parameters()))) == (3, 9)
    sharded, ids = pair("llama")[0], make_batch((4, 4))["input_ids"]
    assert_close(sharded(ids, prefix=prefix).logits, sharded(ids, prefix=sharded.prefill(CONTEXT[:3])).logits)


def test_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "prefix.safetensors"
    with pytest.raises(FileNotFoundError):
        Prefix.from_pretrained(tmp_path)
    path.write_bytes(b"nonsense")
    for metadata in (None, {}, {"format": "shardpipe prefix", "version": "1", "fields": json.dumps({"ids": [2]})}):
        if metadata is not None:
            save_file({"last": torch.zeros(1, 64)}, path, metadata)
        with pytest.raises(ValueError, match="cannot be read as a prefix"):
            Prefix.from_pretrained(tmp_path)


CHANGES = {
    "a step": lambda model: model.get_submodule(model.block_names[0]).mlp.up_proj.weight[-1, -1:].add_(1e-3),
    "through data": lambda model: model.get_submodule(model.block_names[3]).mlp.up_proj.weight.data.mul_(1.001),
    "a module": lambda model: setattr(model.get_submodule(model.block_names[0]).mlp, "act_fn", torch.nn.ReLU()),
    "a new bias": lambda model: setattr(
        model.get_submodule(model.block_names[0]).mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(32))
    ),
    "another adapter": lambda model: model.add_adapter("other", peft.LoraConfig()) or model.set_adapter("other"),
    "switched off": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
}


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_stale_prefix_raises(change, is_loaded, tmp_path):
    adapted = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(init_lora_weights=False)).eval()
    sharded, batch = ShardedModel(adapted, stages=["cpu", "cpu"]), left_padded()
    prefix = sharded.prefill(CONTEXT)
    if is_loaded:
        prefix.save_pretrained(tmp_path)
        prefix = Prefix.from_pretrained(tmp_path)
    with sharded.disable_adapter():  # This leaves no trace.
        sharded(**batch)
    sharded(**batch, prefix=prefix)
    CHANGES[change](sharded)
    for call in (sharded, sharded.generate):
        with pytest.raises(ValueError, match=r"`prefix` is stale.*call `model.prefill` again"):
            call(**batch, prefix=prefix)


def test_a_fused_step_on_a_few_values_makes_it_stale():
    sharded, ids = sharded_pair("llama")[0], torch.tensor([[5, 6, 7]])
    weight = sharded.requires_grad_(False).get_input_embeddings().weight.requires_grad_()
    prefix = sharded.prefill(ids)
    sharded.forward_backward(ids, labels=ids)
    torch.optim.Adam([weight], fused=True).step()
    with pytest.raises(ValueError, match=r"embed_tokens\.weight has changed"):
        sharded(ids, prefix=prefix)


def test_a_trained_one_outlives_the_training_of_the_weights_beside_it(tmp_path):
    sharded, batch = sharded_pair("llama")[0], make_batch(labelled=1)
    prefix = sharded.prefill(CONTEXT).requires_grad_()
    sharded.forward_backward(**batch, prefix=prefix)
    best, weights = copy.deepcopy((prefix, sharded.state_dict()))
    expected = sharded.score(**batch, prefix=prefix).loss
    torch.optim.SGD(sharded.parameters(), 0.1).step()
    assert sharded.requires_grad_(False).score(**batch, prefix=prefix.requires_grad_(False)).loss < expected
    best.save_pretrained(tmp_path)
    sharded.load_state_dict(weights)
    assert_close(sharded.score(**batch, prefix=Prefix.from_pretrained(tmp_path)).loss, expected)


def test_several_are_trained_in_turn_beside_weights():
    sharded, batch = sharded_pair("llama")[0], make_batch(labelled=1)
    one, other = (sharded.prefill(ids).requires_grad_() for ids in CONTEXT.chunk(2))
    optimizer, losses = torch.optim.SGD(sharded.parameters(), 0.05), []
    for prefix in (None, one, other, copy.deepcopy(one), one):
        losses.append(sharded.forward_backward(**batch, prefix=prefix).loss)
        optimizer.step()
        optimizer.zero_grad()
    assert losses[4] < losses[3] < losses[1]


def test_it_is_stale_under_another_rotary_scaling():
    rope = {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0}
    with pytest.raises(ValueError, match="inv_freq has changed"):
        sharded_pair("llama", config={"rope_parameters": rope})[0](CONTEXT[None], prefix=pair("llama")[0].prefill([3]))


def test_what_cannot_go_with_a_prefix_is_refused():
    sharded, batch = sharded_pair("gpt2")[0], left_padded((4, 4))
    prefix = sharded.prefill(CONTEXT.tolist())
    refusals = {
        "one context": lambda: sharded.prefill(batch["input_ids"]),
        "`use_cache`": lambda: sharded(**batch, prefix=prefix, use_cache=True),
        "`position_ids` other": lambda: sharded(**batch, prefix=prefix, position_ids=torch.arange(2, 6)[None]),
        "the prefix's 30 included": lambda: sharded(torch.full((1, 70), 5), prefix=prefix),
        "`guidance_scale`": lambda: sharded.generate(**batch, prefix=prefix, guidance_scale=2.0),
        "made for a gpt2 model": lambda: pair("llama")[0](**batch, prefix=prefix),
        "cannot go on from earlier": lambda: sharded_pair("mamba")[0].prefill(CONTEXT),
        "past 16 tokens": lambda: sharded_pair("llama", config=scaled_rope("dynamic")[1])[0].prefill(CONTEXT),
        "dropout is active": lambda: sharded_pair("gpt2", config={"resid_pdrop": 0.1})[0].train().prefill(CONTEXT),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
    with sharded.intervene("h.1", lambda x, _: -x), pytest.raises(RuntimeError, match="before the `with`"):
        sharded.prefill(CONTEXT)


def test_under_dropout_a_row_gets_the_masks_of_its_seed():
    sharded = sharded_pair("gpt2", config={"resid_pdrop": 0.2, "attn_pdrop": 0.2})[0]
    prefix, batch, seeds = sharded.prefill(CONTEXT), make_batch(), torch.arange(5)
    whole = sharded.train().score(**batch, prefix=prefix, row_seeds=seeds).row_losses
    alone = sharded.score(**{name: x[1:2] for name, x in batch.items()}, prefix=prefix, row_seeds=seeds[1:2])
    assert_close(alone.row_losses, whole[1:2])


@DIRECT
def test_generate_with_a_plain_hook_computes_whole_rows():
    sharded, batch = sharded_pair("llama")[0], left_padded()
    given = batch | SETTINGS | {"prefix": sharded.prefill(CONTEXT)}
    expected = sharded.generate(**given)
    with sharded.lm_head.register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match="whole rows again"):
        assert torch.equal(sharded.generate(**given), expected)


def prefix_tuned(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.PrefixTuningConfig(num_virtual_tokens=6, task_type="CAUSAL_LM")).eval()


@pytest.mark.parametrize("order", ["adapter first", "sharded first"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma3_text"])
def test_pefts_prefix_tuning_is_pipelined(model_type, order):
    unsplit, stages = prefix_tuned(tiny_model(model_type)), ["cpu", "cpu"]
    if order == "adapter first":
        sharded = ShardedModel(prefix_tuned(tiny_model(model_type)), stages=stages)
    else:
        sharded = prefix_tuned(ShardedModel(tiny_model(model_type), stages=stages))
    batch = make_batch(side="left")
    expected = rows_alone(unsplit, **batch)
    expected.loss.backward()
    gradients = take_gradients(unsplit)
    with sharded.profile() as profile:
        out = sharded(**batch)
        out.loss.backward()
        assert_close(out.logits, expected.logits)
        assert_same_gradients(take_gradients(sharded), gradients)
        assert_close(sharded.forward_backward(**batch).token_losses, expected.token_losses)
        assert_same_gradients(take_gradients(sharded), gradients)
    assert str(profile).startswith("2 pipelined calls")
    with sharded.disable_adapter(), unsplit.disable_adapter():
        assert_close(sharded(**batch).logits, rows_alone(unsplit, **batch).logits)
    ids = batch["input_ids"][2:3]
    assert torch.equal(
        sharded.generate(input_ids=ids, **SETTINGS),
        unsplit.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **SETTINGS),
    )
