"""Errors, Ctrl-C and a full device change no gradient and leave the model usable; a dropped model leaves nothing."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from shardpipe import ShardedModel
from tests import virtual
from tests.meddling import at, ctrl_c, fail, no_cycle_collector, raises, stage_threads, unchanged_gradients
from tests.oracle import assert_exact, cut, make_batch, make_prompt, sharded_pair, take_gradients
from tests.tiny_models import tiny_model

held = torch.accelerator.memory_allocated


@pytest.fixture(autouse=True)
def steady_memory():
    """Garbage from earlier tests must not be freed while this one counts bytes."""
    with no_cycle_collector():
        yield


@pytest.mark.parametrize("kind", ["F", "B"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_broken_call_changes_no_gradient_and_holds_no_memory(devices, kind, error):
    model, unsplit = sharded_pair("gpt2", cut(devices[::-1], 1, 2, 3), micro_batch_size=1)
    batch = {**make_batch((6, 5, 4) * 3), "prompt_embeds": make_prompt(unsplit)}
    model.forward_backward(**batch)
    before = list(map(held, devices))
    with (
        unchanged_gradients(*model.parameters(), batch["prompt_embeds"]),
        ctrl_c() as press,
        at(model.stages[2], kind, 4, press if error is KeyboardInterrupt else fail),
    ):
        assert raises(error, model.forward_backward, **batch)
    assert all(held(device) <= size for device, size in zip(devices, before, strict=True))
    take_gradients(model, prompt=batch["prompt_embeds"])
    assert_exact(model, unsplit, batch, micro_batch_size=3)


@contextmanager
def room_for(nbytes, device):
    if torch.device(device).type == "vgpu":
        with virtual.capacity(device, held(device) + nbytes):
            yield
        return
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + nbytes) / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


@pytest.mark.parametrize("full", [0, 1])
def test_running_out_of_memory_names_the_stage_and_the_remedy_works(devices, full):
    model, unsplit = sharded_pair("gpt2", [devices[1] if i == full else "cpu" for i in range(2)])
    on_gpu = torch.cuda.is_available()  # Its allocator deals in blocks of 20 MiB.
    batch = make_batch((64,) * (256 if on_gpu else 8))
    model.forward_backward(**make_batch())
    with room_for(50 * 2**20 if on_gpu else 3 * 2**20, devices[1]):
        with unchanged_gradients(*model.parameters()), pytest.raises(torch.OutOfMemoryError) as caught:
            model.forward_backward(**batch, micro_batch_size=256)
        place, remedy, stack = caught.value.__notes__
        assert 'File "' in stack
        assert f"stage {full} ({devices[1]})" in place
        assert "`micro_batch_size`" in remedy and "recompute=True" in remedy
        model.forward_backward(**batch, micro_batch_size=8 if on_gpu else 1)
    model.zero_grad()
    assert_exact(model, unsplit, make_batch((5, 3)))


@pytest.mark.virtual
@pytest.mark.parametrize("way", ["forward_backward", "__call__", "direct"])
def test_a_caught_out_of_memory_error_holds_no_activations(way):
    """A retry inside `except` needs that memory."""
    model, unsplit = sharded_pair("gpt2", ["vgpu:0", "vgpu:1"], recompute=False)
    batch = {**make_batch((64,) * 8), "prompt_embeds": make_prompt(unsplit, 20)}
    options = {"use_cache": True} if way == "direct" else {"micro_batch_size": 4 if way == "forward_backward" else 1}
    call = model.forward_backward if way == "forward_backward" else model
    model.score(**batch)
    before = held("vgpu:0") + held("vgpu:1")
    with room_for(2 * 2**20, "vgpu:1"), pytest.raises(torch.OutOfMemoryError) as caught:
        call(**batch, **options)
    assert caught.value.__traceback__ is not None
    assert held("vgpu:0") + held("vgpu:1") - before < 200_000  # A few of the call's inputs, of over 4 MB.


@pytest.mark.virtual
def test_running_out_of_memory_at_any_point_of_a_step_is_harmless():
    model, unsplit = sharded_pair("gpt2", ["vgpu:0", "vgpu:1"], micro_batch_size=2)
    batch = {**make_batch(), "prompt_embeds": make_prompt(unsplit)}
    model.forward_backward(**batch)
    for device in ("vgpu:0", "vgpu:1"):
        torch.accelerator.reset_peak_memory_stats(device)
        model.forward_backward(**batch)
        before = held(device)
        needed = torch.accelerator.max_memory_allocated(device) - before
        for share in (0, 0.1, 0.3, 0.5, 0.7, 0.8):
            with (
                unchanged_gradients(*model.parameters(), batch["prompt_embeds"]),
                pytest.raises(torch.OutOfMemoryError),
                room_for(int(share * needed), device),
            ):
                model.forward_backward(**batch)
            assert held(device) <= before
    take_gradients(model, prompt=batch["prompt_embeds"])
    assert_exact(model, unsplit, batch)


def use_and_drop(stages, recompute):
    module = tiny_model("gpt2", n_inner=57).train(recompute)  # No other test's shape, so that it is traced here.
    model, batch = ShardedModel(module, stages=stages, recompute=recompute), make_batch()
    with model.profile(), model.capture("mlp", grad=True):
        model.forward_backward(**batch)
    model(**batch, prompt_embeds=make_prompt(module)).loss.backward()
    model(**batch)
    with at(model.stages[1], "F", 0, fail):
        assert raises(ZeroDivisionError, model.forward_backward, **batch)
    assert stage_threads()


@pytest.mark.parametrize("recompute", [False, True])
def test_a_dropped_model_frees_threads_and_memory_without_the_collector(devices, recompute):
    if torch.cuda.is_available():
        use_and_drop(devices[:2], recompute)  # cuBLAS keeps a workspace for each thread that has run at once.
    threads, before = stage_threads(), list(map(held, devices))
    use_and_drop(devices[:2], recompute)
    assert stage_threads() <= threads
    assert list(map(held, devices)) == before


def test_a_process_that_holds_a_model_exits_even_from_another_thread(devices, pytestconfig):
    script = f"""
import threading, torch, tests.virtual
torch.cuda.is_available() or tests.virtual.install(4)
from tests.oracle import make_batch, sharded_pair
model, _ = sharded_pair("gpt2", {devices[:2]})
model.forward_backward(**make_batch())

def after_main():
    threading.main_thread().join()
    print(model.forward_backward(**make_batch()).loss.isfinite().item())

threading.Thread(target=after_main).start()
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr
