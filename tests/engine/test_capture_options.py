"""`capture` with `stop`, `inputs`, `graph` and `steps`, and after an error."""

import random
from collections import Counter
from contextlib import ExitStack, nullcontext

import pytest
import torch

from shardpipe import DirectPathWarning
from tests import forests, layouts
from tests.backbones import in_columns, weighed
from tests.looking import first, hook_count
from tests.oracle import (
    assert_close,
    assert_same_gradients,
    cut,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)

INPUTS = forests.padded(random.Random(0), forests.grown_rows(random.Random(0), [(1, 12), (2, 4), (2, range(1, 4))]))
TREE = INPUTS | {"labels": INPUTS["input_ids"]}
MASK = TREE["attention_mask"].bool()


@pytest.fixture(scope="module")
def llamas():
    return sharded_pair("llama", cut(["cpu"] * 3, 1, 3))


def alone(unsplit, name, inputs=False, **batch):
    """The oracle's results, and each row's output or input of the module, on the graph and without a prompt."""
    seen = []

    def keep(_module, args, kwargs, output):
        seen.append((args[0] if args else kwargs["hidden_states"]) if inputs else first(output))

    with unsplit.get_submodule(name).register_forward_hook(keep, with_kwargs=True):
        expected = rows_alone(unsplit, **batch)
    return expected, in_columns([x[:, -n:] for x, n in zip(seen, MASK.sum(1).tolist(), strict=True)], MASK)


def products_in(model, call):
    """The modules whose weights `call` multiplies by."""
    names, used = {x.data_ptr(): name for name, x in model.named_parameters()}, Counter()

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.linear:
                used[names[args[1].data_ptr()].removesuffix(".weight")] += 1
            return func(*args, **(kwargs or {}))

    call()  # The first may run probes.
    with Counting():
        return call(), list(used)


@pytest.mark.parametrize("is_direct", [False, True])
@pytest.mark.parametrize(
    ("name", "inputs", "last"),
    [
        ("model.layers.1", False, "model.layers.1.mlp.down_proj"),
        ("model.layers.1.self_attn", False, "model.layers.1.self_attn.o_proj"),
        ("model.layers.2.mlp.down_proj", True, "model.layers.2.mlp.up_proj"),
        ("model.norm", False, "model.layers.3.mlp.down_proj"),
        ("lm_head", False, "lm_head"),
    ],
)
def test_stop_ends_the_call_at_the_last_captured_module(llamas, name, inputs, last, is_direct):
    (sharded, unsplit), mask = llamas, MASK.long()
    sharded._runner._warned.clear()
    with ExitStack() as stack:
        if is_direct:
            stack.enter_context(sharded.model.embed_tokens.register_forward_hook(lambda *_: None))
            stack.enter_context(pytest.warns(DirectPathWarning))
        early = stack.enter_context(sharded.capture("layers.0.mlp"))
        acts = stack.enter_context(sharded.capture(name, stop=True, inputs=inputs))
        stack.enter_context(layouts.forced(layouts.one_pack))
        output, used = products_in(sharded, lambda: sharded(TREE["input_ids"], mask))
    assert output.logits is None
    assert used[-1] == last
    assert_close(acts[name], alone(unsplit, name, inputs, **INPUTS)[1])
    assert_close(early["model.layers.0.mlp"], alone(unsplit, "model.layers.0.mlp", **INPUTS)[1])


@pytest.mark.parametrize(("model_type", "name"), [("llama", "self_attn.q_proj"), ("qwen3_next", "linear_attn")])
def test_stop_under_a_shared_start(model_type, name):
    (sharded, unsplit), name = sharded_pair(model_type), f"model.layers.2.{name}"
    batch = INPUTS | {"prompt_embeds": make_prompt(unsplit)}
    with sharded.capture(name, stop=True) as acts, layouts.forced(layouts.two_packs), sharded.profile() as profile:
        _, used = products_in(sharded, lambda: sharded(**batch))
    assert not [each for each in used if "layers.3" in each or each == "lm_head"]
    assert profile.tokens_computed < 0.7 * profile.tokens_given
    assert_close(acts[name], alone(unsplit, name, **batch)[1])


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"stop": True}, lambda model: model(**TREE), "a loss needs the whole model"),
        ({"stop": True}, lambda model: model.score(**INPUTS, loss_fn=lambda out, rows: rows), "a loss needs"),
        ({"stop": True}, lambda model: model(**INPUTS, use_cache=True), "a cache needs"),
        ({"stop": True}, lambda model: model(**INPUTS, output_hidden_states=True), "`output_hidden_states` needs"),
        ({"stop": True}, lambda model: model.generate(**INPUTS), "`generate` needs"),
        ({"stop": True, "grad": True}, lambda model: None, "no loss for `grad=True`"),
        ({"graph": True}, lambda model: model.forward_backward(**TREE), "keeps none"),
    ],
)
def test_what_cannot_go_together(llamas, options, call, message):
    with pytest.raises(ValueError, match=message), llamas[0].capture("mlp", **options):
        call(llamas[0])


def test_inputs_and_their_gradients(llamas):
    (sharded, unsplit), name, grads = llamas, "model.layers.1.self_attn.o_proj", []
    with sharded.capture("o_proj", inputs=True, grad=True) as acts:
        sharded.forward_backward(**TREE)
    hook = unsplit.get_submodule(name).register_forward_pre_hook(lambda _, args: grads.append(args[0]))
    with hook:
        expected, wanted = alone(unsplit, name, True, **TREE)
    assert_close(acts[name], wanted)
    assert_close(acts.grads[name], in_columns(torch.autograd.grad(expected.loss, grads), MASK))
    sharded.zero_grad()
    with pytest.raises(ValueError, match=r"the input of model\.embed_tokens is not"):
        sharded.capture("embed_tokens", inputs=True)


@pytest.mark.parametrize(("recompute", "stop"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_loss_of_tensors_that_stay_on_the_graph(llamas, recompute, stop, monkeypatch):
    (sharded, unsplit), name = llamas, "model.layers.1.mlp"
    monkeypatch.setattr(sharded, "recompute", recompute)
    probe, batch = (
        torch.randn(64, 3, generator=torch.Generator().manual_seed(0)).requires_grad_(),
        INPUTS if stop else TREE,
    )
    capture = sharded.capture(name, graph=True, stop=stop, fn=lambda x, rows: x @ probe)
    with capture as acts, layouts.forced(layouts.two_packs):
        output = sharded(**batch)
    with torch.no_grad():
        assert acts[name].requires_grad
    (weighed([acts[name]]) + (0 if stop else output.loss)).backward()
    actual = take_gradients(sharded, probe=probe)
    expected, values = alone(unsplit, name, **batch)
    (weighed([values @ probe]) + (0 if stop else expected.loss)).backward()
    assert_same_gradients(actual, take_gradients(unsplit, probe=probe))
    with pytest.raises(RuntimeError, match="grad=True"):
        acts[name].retain_grad()


def test_every_step_of_generate(llamas):
    (sharded, unsplit), ids = llamas, make_batch((5, 5))["input_ids"]
    with sharded.capture("layers.2", steps=True) as acts, sharded.capture("layers.2") as last:
        for _ in range(2):
            made = sharded.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    steps = [step["model.layers.2"] for step in acts.steps]
    assert [x.shape[1] for x in steps] == [5, 1, 1]
    assert_close(torch.cat(steps, 1), unsplit(made[:, :-1], output_hidden_states=True).hidden_states[3])
    assert torch.equal(last["model.layers.2"], steps[-1])
    with pytest.raises(AttributeError, match="steps=True"):
        _ = last.steps


def test_an_error_leaves_nothing_half_filled(llamas):
    sharded, batch, hooks = llamas[0], make_batch(), hook_count(llamas[0])

    def failing(x, rows):
        if 1 in rows:
            raise FloatingPointError
        return x

    with sharded.capture("layers.0", grad=True) as acts:
        for spoil, bad in ((sharded.intervene("layers.3", failing), {}), (nullcontext(), {"labels": 1})):
            sharded.score(**batch)
            with spoil, pytest.raises((FloatingPointError, TypeError)):
                sharded.forward_backward(**batch | bad, micro_batch_size=1)
            assert (list(acts), list(acts.grads)) == ([], [])
    seen = []

    def failing_later(x, rows):
        seen.append(rows)
        return failing(x, [len(seen) - 7])

    with sharded.capture("layers.0", grad=True, fn=failing_later) as acts, pytest.raises(FloatingPointError):
        sharded(**batch, micro_batch_size=1).loss.backward()
    assert (list(acts), list(acts.grads)) == (["model.layers.0"], [])
    assert hook_count(sharded) == hooks
    sharded.zero_grad()
