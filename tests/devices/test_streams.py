"""Races that only a real GPU can show. A spinning kernel holds one stream back while the host runs ahead."""

import pytest
import torch

from shardpipe import transfer
from shardpipe.engine.runtime.transfer import Route
from tests.oracle import assert_exact, make_batch, make_prompt, sharded_pair

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")


def delay(device, cycles=20_000_000):
    if torch.device(device).type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(cycles)


@pytest.fixture(params=[False, True], ids=["direct", "through the host"])
def link(request, devices):
    """Between two GPUs; with only one, the same code runs from it to itself."""
    route = Route(torch.device(devices[0]), torch.device(devices[1]))
    route.through_host = request.param
    if devices[0] == devices[1]:  # A device has only one current stream.
        route._sending = route._receiving
    for _ in range(2):  # A first allocation or launch can wait for the device, which would hide a race.
        route.copy(torch.zeros(1 << 20, device=devices[0]).fill_(0)).clone()
        torch.accelerator.synchronize(devices[1])
    return route


def test_a_copy_waits_for_its_source(link, devices):
    x = torch.zeros(1 << 20, device=devices[0])
    delay(devices[0])
    assert link.copy(x.fill_(7)).cpu().eq(7).all()


@pytest.mark.parametrize("side", ["_sending", "_receiving"])
def test_compute_waits_for_a_late_copy_whose_source_is_then_changed(link, devices, side):
    x = torch.full((1 << 20,), 5.0, device=devices[0])
    with getattr(link, side):
        delay(getattr(link, side).device)
    moved = link.copy(x)
    x.fill_(-1)
    assert moved.clone().cpu().eq(5).all()


def test_a_freed_source_is_not_reused_before_a_late_copy(link, devices):
    x = torch.full((1 << 20,), 3.0, device=devices[0])
    with link._sending:
        delay(devices[0])
    other = torch.Stream(devices[1])  # With one GPU, this keeps the source's stream from waiting as the receiver.
    ready = torch.accelerator.current_stream(devices[0]).record_event()
    with other:
        moved = link.copy(x, ready)
    del x
    torch.full((1 << 20,), -1.0, device=devices[0])
    other.synchronize()
    assert moved.cpu().eq(3).all()


def test_a_freed_result_is_not_reused_before_late_compute_has_read_it(devices):
    def late_read(value):
        moved = transfer(torch.full((1 << 20,), value), devices[0])
        delay(devices[0])
        return moved.clone()

    for _ in range(2):
        assert [x.cpu().unique().item() for x in [late_read(value) for value in range(4)]] == [0, 1, 2, 3]


def test_a_copy_ends_while_the_device_still_computes(devices):
    route, x = Route(torch.device("cpu"), torch.device(devices[0])), torch.ones(1 << 10)
    route.copy(x)
    torch.accelerator.synchronize(devices[0])
    delay(devices[0], 2_000_000_000)
    computed = torch.accelerator.current_stream(devices[0]).record_event()
    route.copy(x)
    route._receiving.synchronize()
    assert not computed.query()


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_stage_changes_nothing(pair, slow, own_stream):
    def slow_down(_module, _args, output):
        delay(pair[slow], 5_000_000)
        if output.requires_grad:
            output.register_hook(lambda _: delay(pair[slow], 5_000_000))
        return output.clone()

    with torch.Stream("cuda:0") if own_stream else torch.accelerator.current_stream(0):
        model, unsplit = sharded_pair("gpt2", pair)
        model.stages[slow].register_forward_hook(slow_down)
        assert_exact(model, unsplit, {**make_batch(), "prompt_embeds": make_prompt(unsplit)}, micro_batch_size=1)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen3", "mistral", "gemma2"])
@pytest.mark.parametrize("training", [False, True])
def test_cuda_sees_no_host_sync(devices, model_type, training):
    model, unsplit = sharded_pair(model_type, devices, recompute=training)
    prompt = make_prompt(unsplit).detach().to(devices[0]).requires_grad_()
    batch = {**make_batch(side="left"), "prompt_embeds": prompt, "micro_batch_size": 2}
    model.train(training)
    for mode in ("default", "error"):  # The first calls run the probes.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            model.forward_backward(**batch)
            model.score(**batch)
            model(**batch).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert prompt.grad.isfinite().all()
