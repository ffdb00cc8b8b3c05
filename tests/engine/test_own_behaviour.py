"""What a user or a type adds to the model is kept: its loss, its settings, and what it makes of certain ids."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss

from shardpipe import DirectPathWarning, ShardedModel, SlowPathWarning
from shardpipe.partition.probing.probes import Probes
from shardpipe.prompts.encoding import Encoded, collate
from tests.adapted import adapted_pair
from tests.oracle import (
    TAKE_SHIFTED_LABELS,
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import tiny_model


def doubled(logits, labels, vocab_size, **kwargs):
    return 2 * ForCausalLMLoss(logits, labels, vocab_size, **kwargs)


class WithPenalty(LlamaForCausalLM):
    """The penalty is 0 until training starts."""

    strength = 0.0

    def forward(self, *args, **kwargs):
        out = super().forward(*args, **kwargs)
        if out.loss is not None:
            out.loss = out.loss + self.strength * out.logits.square().mean()
        return out


def own_loss_pair(kind):
    unsplit = tiny_model("bamba", z_loss_coefficient=0.01) if kind == "config" else tiny_model("llama")
    if kind == "subclass":
        unsplit.__class__ = WithPenalty
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"])
    for model in (sharded, unsplit):
        if kind == "function":
            model.loss_function = doubled
    return sharded, unsplit


@pytest.mark.parametrize("kind", ["function", "subclass", "config"])
def test_the_models_own_loss_is_used(monkeypatch, kind):
    sharded, unsplit = own_loss_pair(kind)
    monkeypatch.setattr(WithPenalty, "strength", 0.5)
    batch = make_batch((5, 5))
    expected = unsplit(**batch, num_items_in_batch=11, use_cache=False).loss
    expected.backward()
    gradients = take_gradients(unsplit)
    with pytest.warns(DirectPathWarning, match="only the model's forward gives its `loss`"):
        loss = sharded(**batch, num_items_in_batch=11).loss
    loss.backward()
    assert_close(loss, expected)
    assert_same_gradients(take_gradients(sharded), gradients)
    for call in (sharded.score, sharded.forward_backward):
        assert_close(call(**batch, num_items_in_batch=11).loss, expected)
    assert_same_gradients(take_gradients(sharded), gradients)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_own_loss_follows_the_one_rule_and_is_needed_only_for_labels(side):
    sharded, unsplit = own_loss_pair("function")
    batch = make_batch((6, 3), side) | {"prompt_embeds": make_prompt(unsplit)}
    expected = rows_alone(unsplit, **batch)
    assert_close(sharded(**batch | {"labels": None}).logits, expected.logits)
    assert_close(sharded.score(**batch, loss_fn=lambda out, _: out.logits.sum((1, 2))).loss, expected.logits.sum() / 2)
    with pytest.warns(DirectPathWarning, match="its own `loss_function`"):
        assert_close(sharded.score(**batch).loss, 2 * expected.loss)
    batch["attention_mask"][0, 2] = 0
    with pytest.raises(ValueError, match="own loss would predict a label from a hole"):
        sharded.score(**batch)


@pytest.mark.parametrize("model_type", ["bart", "bert"])
def test_stock_types_with_their_own_loss_code_stay_pipelined(model_type):
    assert_exact(*sharded_pair(model_type), make_batch((5, 3)))


@pytest.mark.parametrize("model_type", sorted(TAKE_SHIFTED_LABELS))
def test_types_that_take_shifted_labels_give_their_own_loss(model_type):
    sharded, unsplit = sharded_pair(model_type)
    batch = make_batch((5,), labelled=1)
    del batch["attention_mask"]
    expected = unsplit(**batch, use_cache=False).loss
    with pytest.warns(DirectPathWarning) if model_type in ("cpmant", "xlm", "xlnet") else nullcontext():
        assert_close(sharded.score(**batch).loss, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_shifted_labels_with_padding_and_a_prompt(side):
    sharded, unsplit = sharded_pair("bart")
    batch = make_batch((6, 3, 1), side, labelled=1)
    assert_exact(sharded, unsplit, batch | {"prompt_embeds": make_prompt(unsplit), "prompt_at": 1})
    with pytest.warns(DirectPathWarning), sharded.lm_head.register_forward_hook(lambda *_: None):
        assert_exact(sharded, unsplit, batch)


@pytest.mark.parametrize("model_type", ["bart", "llama"])
def test_a_call_may_say_whether_its_labels_are_shifted(model_type):
    sharded, unsplit = sharded_pair(model_type)
    ids = make_batch((6, 6))["input_ids"]
    expected = nn.functional.cross_entropy(unsplit(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert_close(sharded.score(**collate([Encoded(row, 1) for row in ids.tolist()])).loss, expected)
    assert_close(sharded(ids[:, :-1], labels=ids[:, 1:], labels_are_shifted=True).loss, expected)
    sharded.loss_function = doubled
    with pytest.warns(DirectPathWarning), pytest.raises(ValueError, match="without `labels_are_shifted`"):
        sharded.score(ids, labels=ids, labels_are_shifted=model_type == "llama")


def make_bidirectional(model):
    for block in model.model.layers:
        block.self_attn.is_causal = False


CHANGES = {
    "a flag in a block": ("llama", make_bidirectional),
    "a flag in the config": ("llama", lambda model: setattr(model.config, "is_causal", False)),
    "a soft-cap": ("gemma2", lambda model: setattr(model.config, "final_logit_softcapping", 0.5)),
    "a dict in the config": ("llama", lambda model: model.config.extras.update(scale=3.0)),
}


class Scaled(LlamaForCausalLM):
    def forward(self, *args, labels=None, **kwargs):
        out = super().forward(*args, **kwargs)
        out.logits = out.logits * self.config.extras["scale"]
        return out


@pytest.mark.filterwarnings("ignore::shardpipe.SlowPathWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_changed_after_wrapping_is_probed(name):
    model_type, change = CHANGES[name]
    unsplit = tiny_model(model_type)
    if "dict" in name:
        unsplit.__class__, unsplit.config.extras = Scaled, {"scale": 1.0}
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"])
    batch = make_batch((6, 3, 6)) | {"prompt_embeds": make_prompt(unsplit)}
    before = sharded.score(**batch).token_losses
    for model in (sharded, unsplit):
        change(model)
    expected = rows_alone(unsplit, **batch).token_losses
    assert not torch.allclose(before, expected, rtol=1e-3)
    assert_close(sharded.score(**batch).token_losses, expected)


@pytest.fixture
def probings(monkeypatch):
    made, init = [], Probes.__init__
    monkeypatch.setattr(Probes, "__init__", lambda *args: made.append(1) or init(*args))
    return made


def test_settings_that_return_and_rates_on_a_schedule_are_not_probed_again(probings):
    sharded, unsplit = adapted_pair("lora", "adapter first")
    batch, counts = make_batch((4,)), []
    for step in range(3):
        for model in (sharded, unsplit):
            model.get_base_model().model.layers[0].self_attn.scaling = 1 / (step + 1)
        assert_close(sharded.score(**batch).loss, rows_alone(unsplit, **batch).loss)
        with sharded.disable_adapter(), unsplit.disable_adapter():
            assert_close(sharded.score(**batch).loss, rows_alone(unsplit, **batch).loss)
        counts.append(len(probings))
    assert counts[0] == counts[2]


def test_a_forwards_own_notes_are_no_settings_and_endless_probing_is_reported(probings):
    class Counting(nn.Identity):
        def forward(self, x):
            self.calls += 1
            self.shapes.append(tuple(x.shape))
            return x

    model, counting, batch = tiny_model("llama"), Counting(), make_batch((4,))
    counting.calls, counting.shapes = 0, []
    model.model.layers[0].mlp.act_fn = counting
    sharded = ShardedModel(model, stages=["cpu", "cpu"])
    sharded.score(**batch)
    counting.shapes.clear()
    for _ in range(2):
        sharded.score(**batch)
    assert (counting.calls, len(counting.shapes), len(probings)) == (3, 2, 1)
    with pytest.warns(SlowPathWarning, match="`model.step` keeps changing"):
        for sharded.model.step in range(10):
            sharded.score(**batch)


@pytest.mark.filterwarnings("ignore:rows of different lengths", "ignore:the prompt is computed for each row")
@pytest.mark.parametrize("side", ["left", "right"])
def test_roberta_with_the_pad_id_inside_a_row(side):
    sharded, unsplit = sharded_pair("roberta")
    batch = make_batch((7, 4), side)
    batch["input_ids"][batch["attention_mask"] == 0] = unsplit.config.pad_token_id
    assert_exact(sharded, unsplit, batch)  # Under the mask it costs no overlap.
    batch["input_ids"][0, 2] = unsplit.config.pad_token_id
    with pytest.warns(DirectPathWarning, match="holds the id 1 outside its padding"):
        assert_exact(sharded, unsplit, batch)


def test_arrays_and_lists_serve_as_tensors():
    sharded, unsplit = sharded_pair("gpt2")
    batch = make_batch((5, 3), "left")
    batch["position_ids"] = batch["attention_mask"].cumsum(1) + 2
    expected = rows_alone(unsplit, **batch)
    prompts = {name: batch[name] for name in ("input_ids", "attention_mask")}
    for convert in (torch.Tensor.numpy, torch.Tensor.tolist):
        given = {name: convert(x) for name, x in batch.items()}
        assert_close(sharded(**given).logits, expected.logits)
        assert_close(sharded.score(**batch | {"attention_mask": given["attention_mask"]}).loss, expected.loss)
        ids = sharded.generate(**{name: given[name] for name in prompts}, max_new_tokens=2)
        assert ids.equal(unsplit.generate(**prompts, max_new_tokens=2))
    with pytest.raises(ValueError, match="`input_ids` must hold numbers, in rows of one length"):
        sharded([[3, 4], [5]])


class NormalizedOverTokens(nn.Sequential):
    def __init__(self, module):
        super().__init__(module, nn.BatchNorm1d(64))

    def forward(self, x):
        return self[1](self[0](x).mT).mT


@pytest.mark.parametrize("kind", ["batch norm", "scale_grad_by_freq"])
def test_statistics_over_tokens_are_each_rows_own(kind):
    unsplit, batch = tiny_model("llama"), make_batch((9, 6, 9, 6), vocab=6)
    if kind == "batch norm":
        unsplit.model.layers[1].mlp = NormalizedOverTokens(unsplit.model.layers[1].mlp)
    else:
        unsplit.model.embed_tokens.scale_grad_by_freq = True
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"]).train()
    with pytest.warns(SlowPathWarning, match=kind):
        assert_exact(sharded, unsplit.train(), batch)
