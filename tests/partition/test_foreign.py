"""Planning must launch no kernel on `meta` tensors, whose addresses are null."""

import pytest
import torch
from torch import nn
from transformers.integrations import finegrained_fp8

from shardpipe import make_plan
from tests.tiny_models import tiny_model

STEP = {"stages": ["cpu", "cpu"], "seq_len": 32, "micro_batch_size": 2}


def launching(launches, where):
    """An activation whose kernel takes addresses as Triton's launcher does."""
    library = torch.library.Library("shardpipe_test", "FRAGMENT")
    library.define("launch(Tensor x) -> Tensor")

    def launch(x):
        output = torch.empty_like(x)
        launches.append((x.data_ptr(), output.data_ptr()))
        return output

    library.impl("launch", launch, "CompositeExplicitAutograd")

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, x):
            return {"forward": launch, "operator": torch.ops.shardpipe_test.launch}.get(where, torch.relu)(x)

        @staticmethod
        def backward(_ctx, upstream):
            return launch(upstream) if where == "backward" else upstream

    return type("Launching", (nn.Module,), {"forward": lambda _, x: Kernel.apply(x)})(), library


@pytest.mark.parametrize("where", ["forward", "backward", "operator"])
def test_a_foreign_kernel_gets_no_address_and_the_plan_says_so(where):
    model, launches = tiny_model("llama"), []
    model.model.layers[1].mlp.act_fn, library = launching(launches, where)
    try:
        plan = make_plan(model, **STEP)
    finally:
        library._destroy()
    assert not launches
    assert "could not be traced (they call a kernel that is not torch's)" in plan.notes[0]


def with_linears(make):
    model = tiny_model("llama").requires_grad_(False)
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.layers.set_submodule(name, make(module.in_features, module.out_features))
    return model


def activation_bytes(plan):
    return [stage.peak_bytes - stage.weight_bytes for stage in plan.stages]


def test_fp8_layers_are_planned_as_products_without_calling_their_kernel(monkeypatch):
    calls = []
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", lambda *args, **_: calls.append(args))
    plan, plain = make_plan(with_linears(finegrained_fp8.FP8Linear), **STEP), make_plan(tiny_model("llama"), **STEP)
    assert (calls, plan.notes) == ([], ())
    assert activation_bytes(plan) == pytest.approx(activation_bytes(plain), rel=0.05)


def test_quantized_experts_are_not_run():
    model, calls = tiny_model("mixtral"), []
    experts = model.model.layers[0].mlp.experts
    experts.down_proj = nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn), requires_grad=False)
    experts.forward = lambda *args: calls.append(args)
    assert "MixtralExperts is quantized" in make_plan(model, **STEP).notes[0]
    assert not calls


def test_a_guess_counts_a_packed_weight_by_its_unpacked_shape():
    def packed(inputs, outputs):
        layer = nn.Linear(inputs, outputs, bias=False)
        layer.weight = nn.Parameter(torch.empty(inputs * outputs // 2, 1, dtype=torch.uint8), requires_grad=False)
        return layer

    models = with_linears(packed), tiny_model("llama")
    for model in models:
        model.model.layers[1].mlp.act_fn = type("Sparse", (nn.Module,), {"forward": lambda _, x: x.nonzero()})()
    plan, plain = (make_plan(model, **STEP) for model in models)
    assert "could not be traced" in plan.notes[0]
    assert activation_bytes(plan) == activation_bytes(plain)
