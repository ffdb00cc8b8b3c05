"""Code that a user or an adapter adds, and that does nothing on the day on which the model is wrapped."""

import copy
import functools

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaForCausalLM

from shardpipe import DirectPathWarning, ShardedModel
from tests.adapted import with_noise
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    take_gradients,
)
from tests.tiny_models import VOCAB, tiny_model

STAGES = ["cpu", "cpu"]
ADAPTER_OPTIONS = {
    "AdaLoraConfig": {"total_step": 10, "target_modules": ["q_proj"]},
    "AdaptionPromptConfig": {"adapter_len": 2, "adapter_layers": 2},
}


def pair(forward=None, prepare=lambda _: None):
    unsplit = tiny_model("llama")
    if forward is not None:
        unsplit.__class__ = type("Own", (LlamaForCausalLM,), {"forward": forward})
    prepare(unsplit)
    return ShardedModel(copy.deepcopy(unsplit), stages=STAGES), unsplit


def after_head(change):
    def forward(self, *args, labels=None, **kwargs):
        out = LlamaForCausalLM.forward(self, *args, **kwargs)
        out.logits = change(self, out.logits)
        return out

    return forward


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_forward_that_passes_its_keywords_on_takes_a_cache_by_its_parents_name():
    sharded, unsplit = pair(lambda self, **kwargs: LlamaForCausalLM.forward(self, **kwargs))
    batch = make_batch() | {"prompt_embeds": make_prompt(unsplit)}
    assert_close(sharded(**batch | {"labels": None}).logits, rows_alone(unsplit, **batch).logits)
    with pytest.warns(DirectPathWarning, match="not transformers' own"):
        assert_exact(sharded, unsplit, batch)
    ids = make_batch((6, 6))["input_ids"]
    name, cache = list(sharded(ids[:, :4], use_cache=True).items())[-1]
    assert_close(sharded(ids[:, 4:], **{name: cache}).logits, unsplit(input_ids=ids).logits[:, 4:])


def test_a_temperature_in_a_tensor_may_change():
    forward = after_head(lambda model, logits: logits / model.temperature)
    models = pair(forward, lambda model: model.register_buffer("temperature", torch.ones(())))
    for model in models:
        model.temperature.fill_(0.3)
    assert_exact(*models, make_batch())


def test_a_change_to_the_gradient_of_the_logits_alone():
    assert_exact(*pair(after_head(lambda _, logits: (logits + logits.detach()) / 2)), make_batch())


def test_a_change_to_the_logits_in_training_alone():
    sharded, unsplit = pair(after_head(lambda model, logits: 3 * logits if model.training else logits))
    assert_exact(sharded, unsplit, make_batch())
    with pytest.warns(DirectPathWarning, match="other logits in train mode"):
        assert_exact(sharded.train(), unsplit.train(), make_batch())


def assert_own_loss(sharded, unsplit, reason):
    batch = make_batch((6, 6))
    batch["labels"][:, 0] = 9
    batch["labels"][:, 3:5] = torch.tensor([unsplit.config.eos_token_id, 77])
    expected = unsplit(**batch).loss
    expected.backward()
    with pytest.warns(DirectPathWarning, match=reason):
        assert_close(sharded(**batch).loss, expected)
    assert_close(sharded.forward_backward(**batch).loss, expected)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))


def hiding_a_label(self, *args, labels=None, **kwargs):
    labels = None if labels is None else labels.masked_fill(labels == 77, -100)
    return LlamaForCausalLM.forward(self, *args, labels=labels, **kwargs)


def weighing_the_end(self, *args, labels=None, **kwargs):
    out, weights = LlamaForCausalLM.forward(self, *args, **kwargs), torch.ones(VOCAB)
    weights[self.config.eos_token_id] = 5
    if labels is not None:
        out.loss = functional.cross_entropy(out.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), weights)
    return out


def comparing_rows(self, *args, **kwargs):
    out = LlamaForCausalLM.forward(self, *args, **kwargs)
    if out.loss is not None and len(out.logits) > 1:
        out.loss = out.loss + (out.logits[0] - out.logits[1]).square().mean()
    return out


@functools.wraps(LlamaForCausalLM.forward)
def under_the_stock_name(self, *args, **kwargs):
    return comparing_rows(self, *args, **kwargs)


def taking_shifted_labels(self, *args, labels=None, **kwargs):
    out = LlamaForCausalLM.forward(self, *args, **kwargs)
    if labels is not None:
        out.loss = functional.cross_entropy(out.logits.flatten(0, 1), labels.flatten())
    return out


@pytest.mark.parametrize(
    "forward", [hiding_a_label, weighing_the_end, comparing_rows, under_the_stock_name, taking_shifted_labels]
)
def test_a_loss_that_treats_some_inputs_otherwise(forward):
    assert_own_loss(*pair(forward), "another loss")


def test_a_hook_on_the_model_that_changes_the_loss():
    def double(_model, _args, out):
        if out.loss is not None:
            out.loss = 2 * out.loss

    assert_own_loss(*pair(prepare=lambda model: model.register_forward_hook(double)), "hook")


def test_a_forward_that_is_replaced_in_the_class_after_wrapping(monkeypatch):
    sharded, unsplit = pair(LlamaForCausalLM.forward)
    sharded.score(**make_batch())
    monkeypatch.setattr(type(unsplit), "forward", weighing_the_end)
    assert_own_loss(sharded, unsplit, "another loss")


class ReadsEarlierToken(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.zeros(64))

    def forward(self, x):
        return self.inner(x + self.gate * functional.pad(x, (0, 0, 1, 0))[:, :-1])


@pytest.mark.filterwarnings("ignore:the prompt is computed for each row")
def test_an_added_layer_that_mixes_tokens_and_starts_at_zero():
    name = "model.layers.1.mlp"
    models = pair(prepare=lambda model: model.set_submodule(name, ReadsEarlierToken(model.get_submodule(name))))
    batch = make_batch() | {"prompt_embeds": make_prompt(models[1], 8)}
    assert_exact(*models, batch)
    for model in models:
        model.get_submodule(name).gate.data.fill_(0.7)
    assert_exact(*models, batch)


def adapted(model, kind):
    torch.manual_seed(0)
    options = ADAPTER_OPTIONS.get(kind, {})
    if not hasattr(peft, kind):
        pytest.skip(f"this version of PEFT has no {kind}")
    return with_noise(peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", **options)))


@pytest.mark.parametrize("kind", ["AdaLoraConfig", "ShadowConfig"])
def test_an_adapter_that_adds_a_term_to_the_loss(kind):
    sharded = ShardedModel(adapted(tiny_model("llama"), kind), stages=STAGES)
    unsplit, ids = adapted(tiny_model("llama"), kind), make_batch((6, 6))["input_ids"]
    assert_own_loss(sharded, unsplit, "PEFT adapter")
    assert_close(sharded(ids).logits, unsplit(ids).logits)


def test_such_an_adapter_added_after_sharding_needs_pefts_own_forward():
    sharded = adapted(ShardedModel(tiny_model("llama"), stages=STAGES), "AdaLoraConfig")
    unsplit, batch = adapted(tiny_model("llama"), "AdaLoraConfig"), make_batch((6, 6))
    expected = unsplit(**batch)
    assert_close(sharded(**batch).loss, expected.loss)
    with pytest.raises(ValueError, match=r"adds a term.*before sharding"):
        sharded.forward_backward(**batch)
    assert_close(sharded.score(**batch, loss_fn=lambda out, _: out.logits.sum((1, 2))).loss, expected.logits.sum() / 2)


def test_adalora_without_its_term_stays_pipelined():
    models = [adapted(tiny_model("llama"), "AdaLoraConfig") for _ in range(2)]
    for model in models:
        model.active_peft_config.orth_reg_weight = 0
    assert_exact(ShardedModel(models[0], stages=STAGES), models[1], make_batch())


def test_an_adapter_with_no_forward_of_its_own_stays_pipelined():
    sharded = ShardedModel(adapted(tiny_model("llama"), "AdaptionPromptConfig"), stages=STAGES)
    assert_exact(sharded, adapted(tiny_model("llama"), "AdaptionPromptConfig"), make_batch())
