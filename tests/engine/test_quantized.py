"""A gradient through quantized weights is right, or refused."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from shardpipe import ShardedModel
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("how", ["loaded", "wrapped", "wrapped after inference"])
def test_nf4_gradients_stay_right_after_calls_without_any(tmp_path, how):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    tiny_model("llama", intermediate_size=64).save_pretrained(tmp_path / "plain")
    unsplit = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=config, device_map="cpu")
    unsplit.save_pretrained(tmp_path / "nf4")
    batch, prompt = make_batch((5, 3)), make_prompt(unsplit)
    if how == "loaded":
        sharded = ShardedModel.from_pretrained(tmp_path / "nf4", stages=["cpu", "cpu"])
    else:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "nf4", device_map="cpu")
        if how == "wrapped after inference":
            with torch.no_grad():
                model(batch["input_ids"])
            unsplit.train()(batch["input_ids"])
            for ours, theirs in zip(model.parameters(), unsplit.parameters(), strict=True):
                if hasattr(ours, "quant_state"):  # The repacking has rounded the scales for good.
                    theirs.quant_state.absmax.copy_(ours.quant_state.absmax.T.flatten())
        sharded = ShardedModel(model, stages=["cpu", "cpu"])
    (expected,) = torch.autograd.grad(rows_alone(unsplit, **batch, prompt_embeds=prompt).loss, prompt)
    sharded.score(**batch)
    sharded.generate(batch["input_ids"][:1], max_new_tokens=2)
    sharded.forward_backward(**batch, prompt_embeds=prompt)
    assert_close(prompt.grad, expected)


class Quantized(nn.Module):
    """A linear layer with 8-bit weights, whose product is a kernel outside autograd unless it `has_backward`."""

    def __init__(self, linear, has_backward=False):
        super().__init__()
        self.weight = nn.Parameter(linear.weight.detach().to(torch.float8_e4m3fn), requires_grad=False)
        self.bias, self.has_backward = nn.Parameter(torch.zeros(linear.out_features)), has_backward

    def forward(self, x):
        return functional.linear(x if self.has_backward else x.detach(), self.weight.float()) + self.bias


def quantized_pair(name="model.layers.2.mlp.down_proj", **options):
    unsplit = tiny_model("llama")
    unsplit.set_submodule(name, Quantized(unsplit.get_submodule(name), **options))
    return ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"]), unsplit


@pytest.mark.parametrize("name", ["model.layers.2.mlp.down_proj", "lm_head"])
def test_a_kernel_without_a_backward_refuses_a_gradient_and_serves_inference(name):
    sharded, unsplit = quantized_pair(name)
    batch = make_batch((5, 3)) | {"prompt_embeds": make_prompt(unsplit)}
    expected, out = rows_alone(unsplit, **batch), sharded(**batch)
    assert_close(out.logits, expected.logits)
    assert_close(sharded.score(**batch).loss, expected.loss)
    for backward in (lambda: sharded.forward_backward(**batch), out.loss.backward):
        assert batch["prompt_embeds"].grad is None
        with pytest.raises(RuntimeError, match=f"through {name} .Quantized., because its kernel has no backward"):
            backward()


def test_what_comes_after_such_a_kernel_trains():
    sharded, unsplit = quantized_pair()
    for model in (sharded, unsplit):
        model.requires_grad_(False).model.layers[3].requires_grad_()
    assert_exact(sharded, unsplit, make_batch((5, 3)))


def test_a_kernel_that_gets_a_backward_is_let_through():
    sharded, unsplit = quantized_pair()
    for model in (sharded, unsplit):
        model.model.layers[2].mlp.down_proj.has_backward = True
    assert_exact(sharded, unsplit, make_batch((5, 3)))


def test_a_quantizer_that_cannot_train_is_believed():
    _, model = quantized_pair(has_backward=True)
    model.hf_quantizer = SimpleNamespace(is_trainable=False)
    with pytest.raises(RuntimeError, match="cannot be trained through"):
        ShardedModel(model, stages=["cpu", "cpu"]).forward_backward(**make_batch((5, 3)))


def test_a_gradient_that_the_model_means_to_stop_is_stopped():
    class Stopping(nn.Linear):
        def forward(self, x):
            return super().forward(x.detach())

    unsplit = tiny_model("llama")
    unsplit.model.layers[1].mlp.up_proj.__class__ = Stopping
    assert_exact(ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"]), unsplit, make_batch((5, 3)))
