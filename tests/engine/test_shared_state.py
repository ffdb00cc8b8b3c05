"""State that changes between a forward and its backward, or under the feet of other stages."""

import copy
from contextlib import contextmanager, nullcontext

import peft
import pytest
import torch
from torch.nn.utils import parametrize
from transformers import DynamicCache

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from tests.adapted import LORA, with_noise
from tests.meddling import at, unchanged_gradients
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_batch,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def two_adapters(**options):
    unsplit = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(**LORA, init_lora_weights=False))
    unsplit.add_adapter("other", peft.LoraConfig(**LORA, init_lora_weights=False))
    return ShardedModel(copy.deepcopy(with_noise(unsplit)), stages=["cpu", "cpu"], **options), unsplit


def block_of(model):
    return model.get_base_model().model.layers[1]


@contextmanager
def then(change):
    yield
    change()


SWITCHES = {
    "set_adapter": lambda model: then(lambda: model.set_adapter("other")),
    "disable_adapter": lambda model: model.disable_adapter(),
    "a scale in a dict": lambda model: then(lambda: block_of(model).mlp.down_proj.scaling.update(default=0.1)),
    "an attribute": lambda model: then(lambda: setattr(block_of(model).self_attn, "is_causal", False)),
    "the config": lambda model: then(lambda: model.set_attn_implementation("eager")),
    "a hook": lambda model: block_of(model).mlp.register_forward_hook(lambda _, __, output: output * output),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_block_is_recomputed_as_it_was_in_forward(name):
    sharded, unsplit = two_adapters(recompute=True)
    ids, gradients = make_batch((5, 5))["input_ids"], []
    embeds = sharded.embed(ids).detach().requires_grad_()
    for model, options in ((sharded, {"micro_batch_size": 1}), (unsplit, {})):
        with SWITCHES[name](model):
            loss = model(inputs_embeds=embeds, labels=ids, **options).loss
        loss.backward()
        gradients.append(take_gradients(model, embeds=embeds))
    assert_same_gradients(*gradients)


@pytest.mark.parametrize("change", ["merged", "changed in place"])
def test_a_weight_changed_before_recomputation_is_refused(change):
    sharded, _ = two_adapters(recompute=True)
    loss = sharded(**make_batch((5, 5))).loss
    with torch.no_grad():
        sharded.merge_adapter() if change == "merged" else block_of(sharded).mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match=f"{change}.*run backward first"):
        loss.backward()


def test_so_is_a_buffer():
    sharded, _ = two_adapters(recompute=True)
    block_of(sharded).mlp.register_buffer("gain", torch.ones(()))
    loss = sharded(**make_batch((5, 5))).loss
    block_of(sharded).mlp.gain.fill_(2)
    with pytest.raises(RuntimeError, match=r"changed in place.*run backward first"):
        loss.backward()


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_next"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_checkpointing_holds_in_a_call_of_the_wrapped_model(model_type, use_cache):
    sharded, unsplit = sharded_pair(model_type)
    sharded.train().gradient_checkpointing_enable()
    ids, runs = make_batch((5, 5))["input_ids"], []
    sharded.get_submodule(sharded.block_names[1]).register_forward_pre_hook(lambda *_: runs.append(1))
    for model in (sharded.module, unsplit.train()):
        torch.manual_seed(0)
        model(ids, use_cache=use_cache and model is not unsplit).logits.sin().sum().backward()
    assert len(runs) == 2
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


@pytest.mark.parametrize("recompute", [False, True])
def test_lora_on_experts_while_another_stage_caches_parametrizations(recompute):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    unsplit = with_noise(peft.get_peft_model(tiny_model("qwen3_moe"), config))
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"], micro_batch_size=1, recompute=recompute)
    with parametrize.cached():  # As if some stage were always inside it, so that its cache is never emptied.
        sharded.forward_backward(**make_batch((5, 5, 5)))
    rows_alone(unsplit, **make_batch((5, 5, 5))).loss.backward()
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    assert_exact(sharded, unsplit, make_batch((5, 3)))


def distance(logits, reference):
    return (logits - reference).square().mean((1, 2))


@pytest.mark.parametrize("entry", ["model", "module", "observer"])
def test_a_function_may_call_the_model_without_its_adapter(entry):
    sharded, unsplit = two_adapters(micro_batch_size=1)
    ids = make_batch((5,) * 6)["input_ids"]
    with torch.no_grad(), unsplit.disable_adapter():
        reference = unsplit(ids).logits
    expected = distance(unsplit(ids).logits, reference)
    expected.mean().backward()
    found = torch.zeros_like(reference)

    def find_reference(x, rows):
        with torch.no_grad(), sharded.disable_adapter():
            found[rows] = (sharded.module if entry == "module" else sharded)(ids[rows]).logits
        return x

    def loss_fn(out, rows):
        return distance(out.logits if entry == "observer" else find_reference(out.logits, rows), found[rows])

    observer = sharded.intervene("layers.0", find_reference) if entry == "observer" else nullcontext()
    with observer, pytest.warns(SlowPathWarning, match="taking turns"):
        assert_close(sharded.forward_backward(ids, loss_fn=loss_fn).row_losses, expected)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


@pytest.mark.filterwarnings("error::shardpipe.SlowPathWarning")
def test_a_call_from_loss_fn_that_switches_nothing_keeps_the_overlap():
    sharded, _ = two_adapters(micro_batch_size=1)
    ids = make_batch((5,) * 3)["input_ids"]
    with sharded.capture("layers.0"):
        assert sharded.score(ids, loss_fn=lambda out, rows: distance(out.logits, sharded(ids[rows]).logits)).loss < 1e-9


@pytest.mark.parametrize("overlap", [False, True])
def test_a_switch_that_outlasts_its_function_is_refused(overlap):
    sharded, _ = two_adapters(micro_batch_size=1, fast_paths=FastPaths(overlap=overlap))
    batch = make_batch((5,) * 3)
    sharded.forward_backward(**batch)
    with (
        unchanged_gradients(*sharded.parameters()),
        at(sharded.stages[1], "F", 1, sharded.train),
        pytest.raises(RuntimeError, match="switch back before"),
    ):
        sharded.forward_backward(**batch)


@pytest.mark.parametrize("caller", ["an intervention", "a capture", "a hook", "loss_fn"])
@pytest.mark.parametrize("switch", ["adapter", "scale"])
def test_a_switch_around_a_call_of_an_inner_module_is_seen(caller, switch):
    sharded, unsplit = two_adapters()
    batch, mlp = make_batch((5,) * 6), block_of(sharded).mlp

    @contextmanager
    def rescaled():
        mlp.down_proj.scale_layer(4)
        yield
        mlp.down_proj.unscale_layer(4)

    def peek(x, *_):
        with torch.no_grad(), sharded.disable_adapter() if switch == "adapter" else rescaled():
            mlp(torch.ones(1, 64))
        return x

    contexts = {
        "an intervention": lambda: sharded.intervene("layers.0", peek),
        "a capture": lambda: sharded.capture("layers.0", fn=peek),
        "a hook": lambda: sharded.get_decoder().layers[0].register_forward_hook(lambda _, __, output: peek(output)),
    }
    loss_fn = (lambda out, _: peek(out.token_losses.sum(1))) if caller == "loss_fn" else None
    with contexts.get(caller, nullcontext)(), pytest.warns(SlowPathWarning, match="taking turns"):
        losses = sharded.score(**batch, loss_fn=loss_fn, micro_batch_size=1).row_losses
    assert_close(losses, rows_alone(unsplit, **batch).row_losses)


def test_blocks_are_recomputed_after_a_cache_that_needs_a_gradient():
    sharded, unsplit = sharded_pair("llama", recompute=True)
    ids, prefix, runs = make_batch((5, 5))["input_ids"], torch.randn(4, 2, 2, 2, 3, 16).requires_grad_(), []
    norm = sharded.model.layers[1].input_layernorm
    norm.forward = lambda x, forward=norm.forward: runs.append(x) or forward(x)
    gradients = []
    for model in (unsplit, sharded):
        loss = model(ids, labels=ids, past_key_values=DynamicCache([tuple(layer) for layer in prefix])).loss
        runs.clear()
        loss.backward()
        gradients.append(take_gradients(model, prefix=prefix))
    assert len(runs) == 1
    assert_same_gradients(gradients[1], gradients[0])
