"""Plain PyTorch hooks, against the same hooks on the unsplit model."""

import warnings
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
from transformers.integrations.neftune import activate_neftune

from shardpipe import DirectPathWarning
from tests.looking import BACKWARDS, backward_by, first, hook_count
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone, sharded_pair

KINDS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]
NAMES = ["transformer.h.0.mlp", "transformer.h.3", "transformer.ln_f", "lm_head"]


@pytest.fixture
def models():
    return sharded_pair("gpt2", micro_batch_size=2)


@contextmanager
def recorded(model, names=NAMES, kinds=KINDS):
    """Yields a list of (name, kind, tensor), which grows as the hooks fire."""
    events = []

    def record(name, kind, module, *tensors):
        assert module is model.get_submodule(name)
        events.append((name, kind, first(tensors[-1]).detach().clone()))

    with ExitStack() as stack:
        for name in names:
            for kind in kinds:
                stack.enter_context(getattr(model.get_submodule(name), f"register_{kind}")(partial(record, name, kind)))
        yield events


@pytest.mark.parametrize("how", BACKWARDS)
def test_hooks_fire_once_with_the_whole_batch_and_its_prompt(models, how):
    sharded, unsplit = models
    batch, prompt = make_batch((6,) * 5), make_prompt(unsplit)
    with recorded(unsplit) as expected:
        embeds = torch.cat([prompt.expand(5, -1, -1), unsplit.transformer.wte(batch["input_ids"])], 1)
        labels = torch.nn.functional.pad(batch["labels"], (3, 0), value=-100)
        unsplit(inputs_embeds=embeds, labels=labels).loss.backward()
    with recorded(sharded) as events, pytest.warns(DirectPathWarning, match="plain hook"):
        backward_by(sharded, how, batch, prompt_embeds=prompt)
    assert [event[:2] for event in events] == [event[:2] for event in expected]
    for (name, kind, x), (_, _, wanted) in zip(events, expected, strict=True):
        assert_close(x, wanted, name=f"{kind} of {name}")
    assert hook_count(sharded) == 0
    assert_close(sharded.score(**batch).loss, unsplit(**batch).loss)  # Pipelined again, or it would warn.


@pytest.mark.parametrize("how", BACKWARDS)
def test_with_micro_batch_size_in_the_call_they_fire_for_each_micro_batch(models, how):
    sharded, unsplit = models
    batch = make_batch((6,) * 5)
    with recorded(unsplit) as expected:
        unsplit(**batch).loss.backward()
    with recorded(sharded) as events:
        backward_by(sharded, how, batch, micro_batch_size=2)
    for name, kind, wanted in expected:
        pieces = [x for *key, x in events if key == [name, kind]]
        assert sorted(map(len, pieces)) == [1, 2, 2]
        assert_close(torch.cat(pieces).sum(0), wanted.sum(0), name=f"{kind} of {name}")


def test_hooks_on_the_model_and_on_its_backbone_fire_once(models):
    sharded, _ = models
    seen = []
    for module in (sharded, sharded.module, sharded.transformer):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    with pytest.warns(DirectPathWarning, match="spans the stages"):
        sharded(**make_batch(), micro_batch_size=2)
    assert seen == [sharded.transformer, sharded.module, sharded]


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}])
def test_hooks_change_inputs_and_outputs(models, options):
    for model in models:
        model.transformer.h[2].register_forward_pre_hook(lambda _, a, k: ((2 * a[0], *a[1:]), k), with_kwargs=True)
        model.lm_head.register_forward_hook(lambda module, args, output: output.tanh())
    with warnings.catch_warnings(action="error" if options else "ignore", category=DirectPathWarning):
        assert_exact(*models, make_batch(side="left"), **options)


def test_a_loss_on_hooked_activations(models):
    batch, gradients = make_batch((6, 6, 6)), []
    for model in models:
        seen = []
        model.transformer.h[2].mlp.register_forward_hook(lambda module, args, output, seen=seen: seen.append(output))
        with warnings.catch_warnings(action="ignore", category=DirectPathWarning):
            model(**batch)
        gradients += torch.autograd.grad(seen[0].square().sum(), model.transformer.wpe.weight)
    assert_close(*gradients)


def test_a_hook_for_all_modules_counts_too(models):
    sharded, _ = models
    seen = []
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)),
        pytest.warns(DirectPathWarning),
    ):
        sharded(**make_batch())
    assert [seen.count(block) for block in sharded.transformer.h] == [1] * 4


def test_hooks_of_transformers_and_on_tensors_keep_the_pipelined_path(models):
    sharded, unsplit = models
    ids = make_batch((6, 6, 6))["input_ids"]
    states = sharded(ids, output_hidden_states=True, use_cache=True).hidden_states  # The direct path adds hooks.
    for x, wanted in zip(states, unsplit(ids, output_hidden_states=True).hidden_states, strict=True):
        assert_close(x, wanted)
    sharded.enable_input_require_grads()
    for model in models:
        model.lm_head.weight.register_hook(lambda grad: 2 * grad)
    assert hook_count(sharded) > 0
    assert_exact(sharded, unsplit, make_batch())


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}])
def test_a_librarys_hook_that_draws_for_the_batch_gets_the_whole_batch(options):
    sharded, unsplit = sharded_pair("llama")
    ids, losses = make_batch((12,) * 4)["input_ids"], []
    ids[:, :9] = ids[0, :9]
    with pytest.warns(DirectPathWarning, match="neftune_post_forward_hook"):
        for model in (sharded, unsplit):
            activate_neftune(model.train(), 5)
            torch.manual_seed(0)
            losses.append(model(ids, labels=ids, **(options if model is sharded else {})).loss)
    assert_close(*losses)


def test_so_does_one_that_keeps_a_state(models):
    sharded, unsplit = models
    for model in models:
        torch.manual_seed(0)
        torch.nn.utils.spectral_norm(model.transformer.h[1].mlp.c_fc).train()  # A power iteration in each forward.
    ids = make_batch((6,) * 6)["input_ids"]
    with pytest.warns(DirectPathWarning, match="SpectralNorm"):
        assert_close(sharded(ids).logits, unsplit(ids).logits)


class Broken(Exception):
    pass


def broken(*_):
    raise Broken


@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}])
def test_an_error_in_any_hook_reaches_the_caller(models, how, options):
    sharded, unsplit = models
    batch, block = make_batch(), sharded.transformer.h[3]
    for kind in KINDS:
        with (
            getattr(block, f"register_{kind}")(broken),
            warnings.catch_warnings(action="ignore", category=DirectPathWarning),
            pytest.raises(Broken),
        ):
            backward_by(sharded, how, batch, **options)
    assert_close(sharded(**batch).loss, rows_alone(unsplit, **batch).loss)


def test_an_error_in_a_capture_or_an_intervention_names_the_place(models):
    sharded, _ = models
    for watching in (sharded.capture("h.3.mlp", fn=broken), sharded.intervene("h.3.mlp", broken)):
        with pytest.raises(Broken) as raised, watching:
            sharded.forward_backward(**make_batch())
        assert "stage 1 (cpu), in transformer.h.3.mlp" in raised.value.__notes__[0]
    assert hook_count(sharded) == 0
