"""The probes pass a right model on a device that rounds otherwise, and still fail a wrong one."""

import sys

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from shardpipe import ShardedModel
from shardpipe.partition.probing import rounding
from tests.tiny_models import VOCAB, tiny_model


def probes_of(model):
    return ShardedModel(model, stages=["cpu", "cpu"])._runner.assembly.probes


class SumsByShape(TorchFunctionMode):
    """A GPU's kernel, and so the order of its sums, depends on the shape. `error` is relative to a typical output."""

    def __init__(self, error, weights):
        super().__init__()
        self._error, self._weights = error, {weight.data_ptr() for weight in weights}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not functional.linear or args[1].data_ptr() not in self._weights:
            return func(*args, **(kwargs or {}))
        y = func(*(None if x is None else x.float() for x in args))
        noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(y.numel()))
        return (y + self._error * y.abs().mean(-1, keepdim=True) * noise).to(args[0].dtype)


def test_a_trained_model_in_bf16_keeps_its_fast_paths():
    """Its first ids are control tokens, on which a change in the last bit moves the logits by a fifth."""
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    with SumsByShape(1e-6, model.parameters()):
        probes = probes_of(model)
    assert probes.pack_objection is None and probes.may_pad and probes.may_replay


@pytest.fixture
def with_fla(monkeypatch):
    def on_a_gpu(model, devices):
        is_narrow = model.config.vocab_size < VOCAB
        return rounding.kernels_may_use_tf32(model, devices if is_narrow else [torch.device("cuda")])

    monkeypatch.setattr("shardpipe.partition.probing.probes.kernels_may_use_tf32", on_a_gpu)
    monkeypatch.setitem(sys.modules, "fla", None)


def test_kernels_that_round_to_tf32_cost_no_fast_path(with_fla):
    model = tiny_model("qwen3_next")
    with SumsByShape(2**-11, model.model.layers[0].linear_attn.parameters()):
        assert probes_of(model).stage_objection is None


def test_code_that_no_narrow_model_has_gets_no_such_allowance(with_fla):
    class Leaking(torch.nn.SiLU):
        def forward(self, x):
            return super().forward(x + 0.01 * x.mean(1, keepdim=True))

    model = tiny_model("llama")
    model.model.layers[0].mlp.act_fn = Leaking()
    probes = probes_of(model)
    assert probes.sharing_objection is not None and not probes.may_pad
