"""Every stage runs under the caller's modes, and none outlasts the call."""

from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.oracle import assert_close, assert_exact, make_batch, rows_alone, sharded_pair

SETTING = ContextVar("setting", default=0)


@contextmanager
def own_setting():
    token = SETTING.set(1)
    yield
    SETTING.reset(token)


class Passing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "bf16": lambda: torch.autocast("cpu", torch.bfloat16),
    "fp16": lambda: torch.autocast("cpu", torch.float16, cache_enabled=False),
    "function mode": Passing,
    "dispatch mode": lambda: FlopCounterMode(display=False),
    "context variable": own_setting,
}


def state():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        (torch.ones(1, 1) @ torch.ones(1, 1)).dtype,
        torch.is_autocast_cache_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        SETTING.get(),
    )


@pytest.mark.parametrize("name", MODES)
def test_a_mode_holds_on_every_stage_for_just_that_call(name):
    model, unsplit = sharded_pair("gpt2", ["cpu"] * 3)
    seen, states, batch = [], [], make_batch((5, 3))
    for stage in model.stages:
        stage.register_forward_hook(lambda *_: seen.append(state()))
    for mode in (MODES[name], nullcontext):  # The threads start, and the probes run, under the mode.
        seen.clear()
        with mode():
            model(**batch, micro_batch_size=1)
            states.append(state())
        assert seen == [states[-1]] * 6
    assert states[0] != states[1]
    assert_exact(model, unsplit, batch)


def test_saved_tensor_hooks_reach_every_stage():
    model, _ = sharded_pair("gpt2")
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.data_ptr()) or x.detach(), lambda x: x):
        model.forward_backward(**make_batch())
    assert all(block.mlp.c_fc.weight.data_ptr() in saved for block in model.transformer.h)


def test_a_counter_of_operations_sees_all_the_stages():
    model, unsplit = sharded_pair("gpt2", config={"attn_implementation": "eager"})
    ids, counts = make_batch((6, 6))["input_ids"], []
    for each in (model, unsplit):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            each(ids, **({"micro_batch_size": 2} if each is model else {}))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_autocast_sees_a_weight_that_changed_between_calls():
    model, _ = sharded_pair("gpt2")
    ids = make_batch((5,))["input_ids"]
    with torch.autocast("cpu", torch.bfloat16):
        model(ids)
    model.lm_head.weight.data.zero_()
    with torch.autocast("cpu", torch.bfloat16):
        assert not model(ids).logits.any()


def test_cpu_stages_divide_the_cores_and_the_caller_keeps_them():
    model, _ = sharded_pair("gpt2")
    seen, cores = set(), torch.get_num_threads()
    model.stages[1].register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    torch.set_num_threads(4)
    try:
        model.score(**make_batch((3,)))
        assert (seen, torch.get_num_threads()) == ({2}, 4)
    finally:
        torch.set_num_threads(cores)


class DoubledLinear(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.nn.functional.linear else result


class DoubledProduct(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is torch.ops.aten.mm.default else result


@pytest.mark.parametrize("mode", [DoubledLinear, DoubledProduct])
def test_a_mode_that_changes_an_operation_reaches_the_head(mode):
    sharded, unsplit = sharded_pair("llama")
    batch = make_batch()
    with mode(), torch.no_grad():
        found, expected = sharded.score(**batch), rows_alone(unsplit, **batch)
    assert_close(found.token_losses, expected.token_losses)
