import copy
import warnings
import weakref

import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel, SlowPathWarning
from tests.looking import BACKWARDS, activations_alone, backward_by, changed_alone, hook_count
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    cut,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module", params=["gpt2", "gemma2"])
def models(request, devices):
    """Five rows make micro-batches of two, two and one."""
    return sharded_pair(request.param, cut([devices[i] for i in (3, 0, 1, 2)], 1, 2, 3), micro_batch_size=2)


@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize(("recompute", "side"), [(False, "left"), (True, "right")])
def test_every_blocks_activations_and_gradients(models, how, recompute, side):
    sharded, unsplit = models
    sharded.requires_grad_(False).recompute = recompute
    batch = make_batch(side=side, extra_pads=1) | {"prompt_embeds": make_prompt(unsplit)}
    attention = "attn" if unsplit.config.model_type == "gpt2" else "self_attn"
    with sharded.capture(*sharded.block_names, attention, "mlp", grad=True) as acts:
        backward_by(sharded, how, batch)
    values, grads = activations_alone(unsplit, list(acts), batch)
    assert list(acts) == list(values)
    assert len(acts) == 12
    for name in values:
        assert acts[name].device == acts.grads[name].device == sharded.device
        assert_close(acts[name], values[name], name=name)
        assert_close(acts.grads[name], grads[name], name=f"gradient of {name}")
    assert hook_count(sharded) == 0


def test_the_lens_runs_on_every_stage_and_the_last_is_the_logits(models):
    sharded, unsplit = models
    batch, seen = make_batch(side="left"), set()

    def lens(x, rows):
        seen.add(x.device)
        return sharded.unembed(x)

    with sharded.capture(*sharded.block_names, fn=lens, device="cpu") as acts:
        logits = sharded(**batch).logits.cpu()
    assert seen == {sharded.device_of(name) for name in sharded.block_names}
    real = batch["attention_mask"].bool()
    assert_close(acts[sharded.block_names[-1]][real], logits[real])
    for name, hidden in activations_alone(unsplit, sharded.block_names, batch)[0].items():
        assert acts[name].device.type == "cpu"
        assert_close(acts[name][real], unsplit_lens(unsplit, hidden)[real], name=name)


def unsplit_lens(model, hidden):
    if model.config.model_type == "gpt2":
        return model.lm_head(model.transformer.ln_f(hidden))
    cap = model.config.final_logit_softcapping
    return cap * torch.tanh(model.lm_head(model.model.norm(hidden)) / cap)


def test_embed_and_unembed_take_any_device_and_give_gradients(models, devices):
    sharded, unsplit = models
    sharded.requires_grad_(True)
    ids = make_batch()["input_ids"]
    expected = unsplit_lens(unsplit, unsplit.get_input_embeddings()(ids))
    unsplit.zero_grad()
    expected.square().sum().backward()
    gradients = take_gradients(unsplit)
    for device in ("cpu", *devices):
        logits = sharded.unembed(sharded.embed(ids.to(device)).to(device))
        assert logits.device == (sharded.device if device == "cpu" else torch.device(device))
        assert_close(logits, expected)
        logits.square().sum().backward()
        assert_same_gradients(take_gradients(sharded), gradients)


@pytest.mark.virtual
def test_a_reducing_lens_holds_one_micro_batch_of_logits_a_stage(devices):
    vocab, rows, tokens = 8192, 2, 16
    sharded, _ = sharded_pair("llama", cut(devices, 1, 2, 3), {"vocab_size": vocab}, micro_batch_size=rows)
    batch, live, most = make_batch((tokens,) * 8 * rows), {}, []

    def lens(x, _rows):
        logits = sharded.unembed(x)
        most.append((len(logits), sum(ref() is not None for ref in live.setdefault(x.device, []))))
        live[x.device].append(weakref.ref(logits.untyped_storage()))
        return logits.amax(2)

    sharded.score(**batch)
    before = [torch.accelerator.memory_allocated(device) for device in devices]
    for device in devices:
        torch.accelerator.reset_peak_memory_stats(device)
    with sharded.capture("layers.*", "self_attn", "mlp", fn=lens):
        sharded.score(**batch)
    assert most == [(rows, 0)] * 12 * 8
    logits_bytes = rows * tokens * vocab * 4
    held = [
        (torch.accelerator.max_memory_allocated(d) - b) / logits_bytes for d, b in zip(devices, before, strict=True)
    ]
    assert max(held[:3]) < 1.5
    assert held[3] < len(devices) + 1.5  # The head is here: it makes each stage's, and the loss needs its own.


@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize("recompute", [False, True])
def test_steering_on_each_stage_with_tensors_from_other_devices(models, devices, how, recompute):
    sharded, unsplit = models
    sharded.requires_grad_(True).recompute = recompute
    batch, (early, _, _, late) = make_batch(side="left"), sharded.block_names
    source = make_prompt(unsplit, 2)
    unsplit.zero_grad()
    with (
        changed_alone(unsplit, early, lambda x, rows: x * source[1].exp(), batch),
        changed_alone(unsplit, late, lambda x, rows: x * source[1].exp() + source[0], batch),
    ):
        rows_alone(unsplit, **batch).loss.backward()
    shift, moved = (x.detach().to(devices[1]).requires_grad_() for x in source)
    scale = sharded.replicate(moved.exp())
    with (
        sharded.intervene([early, late], lambda x, rows: x * scale[x.device]),
        sharded.intervene(late, lambda x, rows: x + shift.to(x.device)),
    ):
        backward_by(sharded, how, batch)
    assert_close(torch.stack([shift.grad, moved.grad]), source.grad)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


@pytest.mark.parametrize("per_micro_batch", [False, True])
def test_hooks_on_a_tied_head_are_told_of_the_real_module(pair, per_micro_batch):
    sharded, _ = sharded_pair("gpt2", pair)
    head, seen, batch = sharded.lm_head, [], make_batch((4, 4))
    for kind in ("forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"):
        getattr(head, f"register_{kind}")(lambda module, *x: seen.append((module, x[-1][0].device)))
    if per_micro_batch:
        sharded.forward_backward(**batch, micro_batch_size=1)
    else:
        with pytest.warns(DirectPathWarning):
            sharded.forward_backward(**batch)
    assert seen == [(head, torch.device(pair[1]))] * (8 if per_micro_batch else 4)


@pytest.mark.parametrize("use_cache", [False, True], ids=["pipelined", "direct"])
def test_hidden_states_come_back_on_one_device(models, use_cache):
    sharded, unsplit = copy.deepcopy(models)
    ids = make_batch()["input_ids"]
    states = sharded(ids, output_hidden_states=True, use_cache=use_cache).hidden_states
    assert {x.device for x in states} == {sharded.device}
    assert_close(torch.stack(states), torch.stack(unsplit(ids, output_hidden_states=True).hidden_states))


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_across_devices(devices, tied):
    unsplit = tiny_model("llama", tie_word_embeddings=tied)
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=[devices[2], devices[1]])
    for model in (sharded, unsplit):
        model.resize_token_embeddings(140, mean_resizing=False)
    assert_close(sharded.lm_head.weight[:128], unsplit.lm_head.weight[:128])
    unsplit.load_state_dict(sharded.state_dict())
    assert_exact(sharded, unsplit, make_batch(vocab=140))
    assert_exact(sharded.to(torch.float64), unsplit.double(), make_batch(vocab=140))


@pytest.mark.virtual
def test_a_stop_warns_of_devices_that_could_have_work(devices):
    sharded, _ = sharded_pair("llama", cut(devices[:3], 2, 3))
    ids = make_batch()["input_ids"]
    with warnings.catch_warnings(), sharded.capture("layers.0", stop=True):
        warnings.simplefilter("error", SlowPathWarning)
        sharded(ids)
    advice = f"{devices[1]}, {devices[2]} will have no work.* spread blocks 0 to 1"
    with pytest.warns(SlowPathWarning, match=advice), sharded.capture("layers.1", stop=True):
        sharded(ids)
