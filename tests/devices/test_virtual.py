"""The virtual devices behave like GPUs in the ways that the other tests rely on."""

import copy
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests import virtual

pytestmark = pytest.mark.virtual


def same(one, other):
    return torch.equal(one.cpu(), other.cpu())


def test_training_gives_the_cpu_s_bits():
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 4, 1), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)
    on_cpu, inputs = nn.Sequential(*layers), torch.randn(2, 4, 8)
    on_cpu[4].weight = on_cpu[2].weight
    on_device = copy.deepcopy(on_cpu).to("vgpu:2")
    assert on_device[4].weight is on_device[2].weight
    for model, device in ((on_cpu, "cpu"), (on_device, "vgpu:2")):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            heads = model(inputs.to(device))[None]
            nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert all(map(same, on_cpu.parameters(), copy.deepcopy(on_device).parameters()))


def test_integers_can_be_counted_as_on_cuda():
    counts = torch.histc(torch.tensor([0, 2, 2], device="vgpu:1"), bins=3, min=0, max=2)
    assert_close(counts.cpu(), torch.tensor([1, 0, 2]))


def test_backward_through_complex_numbers():
    on_cpu = torch.arange(4.0).view(2, 2).requires_grad_()
    on_device = on_cpu.detach().to("vgpu:1").requires_grad_()
    for x in (on_cpu, on_device):
        (torch.view_as_complex(x) * torch.polar(*x.detach())).conj().imag.sum().backward()
    assert same(on_cpu.grad, on_device.grad)


@pytest.mark.parametrize("other", ["vgpu:1", "cpu"])
def test_mixed_devices_are_refused(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="vgpu:0") + torch.ones(2, device=other)


def test_memory_is_counted_and_limited():
    memory, device = torch.accelerator, "vgpu:3"
    before = memory.memory_allocated(device)
    memory.reset_peak_memory_stats(device)
    with virtual.capacity(device, before + 1000):
        kept = torch.empty(100, device=device)
        assert memory.get_memory_info(device) == (600, before + 1000)
        with pytest.raises(torch.OutOfMemoryError, match=device):
            torch.cat([kept, kept])
    torch.cat([kept, kept])
    assert memory.memory_allocated(device) == before + 400
    assert memory.max_memory_allocated(device) == before + 1200


def test_log_shows_streams_and_threads():
    values, side = torch.ones(3, device="vgpu:1", requires_grad=True), torch.Stream("vgpu:2")
    with virtual.record() as log:
        side.wait_stream(torch.accelerator.current_stream(1))
        with side:
            moved = values.to("vgpu:2", non_blocking=True)
        moved.record_stream(side)
    here = {"device": "vgpu:2", "stream": side.stream_id, "thread": threading.get_ident()}
    assert len(log.of("wait", source="vgpu:1", source_stream=0, **here)) == 1
    assert len(log.of("copy", source="vgpu:1", nbytes=12, non_blocking=True, **here)) == 1
    assert len(log.of("record_stream", **here)) == 1
    assert log.devices == {"vgpu:1", "vgpu:2"}
    assert torch.accelerator.current_device_index() == torch.accelerator.current_stream(2).stream_id == 0

    with virtual.record() as log:
        values.sin().sum().backward()
    assert log.of("op", name="aten::cos")[0].thread != threading.get_ident()
    assert not log.of("host_sync")


@pytest.mark.parametrize(
    "sync",
    [
        torch.Tensor.cpu,
        torch.Tensor.item,
        torch.Tensor.tolist,
        torch.nonzero,
        bool,
        lambda values: values[values > 0],
        lambda values: torch.accelerator.synchronize(values.device),
        lambda values: torch.Stream(values.device).synchronize(),
        lambda values: torch.Stream(values.device).record_event().synchronize(),
    ],
)
def test_host_syncs_are_logged(sync):
    with virtual.record() as log:
        sync(torch.ones(1, device="vgpu:1"))
    assert [record.device for record in log.of("host_sync")] == ["vgpu:1"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_download_is_readable_only_after_waiting_for_it(dtype):
    values = torch.arange(4).to("vgpu:0", dtype)
    down, up = torch.Stream("vgpu:0"), torch.Stream("vgpu:1")
    pinned = torch.empty(6, dtype=dtype, pin_memory=True)[2:]
    too_early = down.record_event()
    with virtual.record() as log:
        with down:
            pinned.copy_(values, non_blocking=True)
        arrived = down.record_event()
        with up:
            raced = pinned.to("vgpu:1", non_blocking=True)
            up.wait_event(arrived)
            staged = pinned.to("vgpu:1", non_blocking=True)
    assert not log.of("host_sync")
    too_early.synchronize()
    assert not same(pinned, values)
    arrived.synchronize()
    assert same(pinned, values)
    up.synchronize()
    assert same(staged, values) and not same(raced, values)
    assert len(virtual.take_races()) == 1


def test_pinning():
    assert torch.ones(2).pin_memory().is_pinned() and not torch.ones(2).is_pinned()
    host = torch.ones(2, device="vgpu:1").to("cpu", non_blocking=True)
    assert host.isnan().all()
    torch.accelerator.synchronize(1)
    assert host.tolist() == [1, 1]


def test_events_keep_time():
    start, end = (torch.Event("vgpu", enable_timing=True) for _ in range(2))
    start.record()
    time.sleep(0.002)
    end.record()
    assert start.elapsed_time(end) >= 2


@pytest.mark.parametrize(
    ("fault", "arrivals"), [({}, [0, 0, 0]), ({"one_way": True}, [0, 0, 1]), ({"first_only": True}, [0, 1, 0])]
)
def test_bad_links(fault, arrivals):
    def send(source, target):
        return torch.ones(1, device=source).to(target).item()

    with virtual.bad_link("vgpu:0", "vgpu:1", **fault):
        assert [send("vgpu:0", "vgpu:1"), send("vgpu:0", "vgpu:1"), send("vgpu:1", "vgpu:0")] == arrivals
        assert send("vgpu:0", "vgpu:2") == 1
    assert send("vgpu:0", "vgpu:1") == 1


def test_missing_link():
    with virtual.missing_link("vgpu:0", "vgpu:1"):
        assert not torch.vgpu.can_device_access_peer(1, 0)
        assert torch.vgpu.can_device_access_peer(0, 2)
    assert torch.vgpu.can_device_access_peer(1, 0)


def test_autocast_and_grad_scaler():
    layer = nn.Linear(2, 2).to("vgpu:1")
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=1), torch.amp.GradScaler("vgpu")
    before = layer.bias.detach().clone()
    for _ in range(2):  # the first scale overflows fp16, so only the second step is taken
        optimizer.zero_grad()
        with torch.autocast("vgpu", torch.float16):
            outputs = layer(torch.ones(2, device="vgpu:1"))
            loss = outputs.sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (outputs.dtype, loss.dtype, scaler.get_scale()) == (torch.float16, torch.float32, 32768)
    assert_close(layer.bias, before - 1)


def test_each_device_has_its_own_random_state():
    torch.manual_seed(0)
    cpu_state = torch.get_rng_state()
    with torch.random.fork_rng(devices=[1], device_type="vgpu"):
        first = torch.rand(4, device="vgpu:1")
    assert same(first, torch.rand(4, device="vgpu:1"))
    assert same(first, torch.rand(4, device="vgpu:2", generator=torch.Generator("vgpu:2").manual_seed(0)))

    ones = torch.ones(64, device="vgpu:1", requires_grad=True)
    squares = checkpoint(lambda values: nn.functional.dropout(values).square(), ones, use_reentrant=False)
    squares.sum().backward()
    assert same(ones.grad, 2 * squares) and 0 < squares.count_nonzero() < 64
    assert same(cpu_state, torch.get_rng_state())


def test_a_process_exits_cleanly_straight_after_backward(pytestconfig):
    script = """
import torch, tests.virtual
tests.virtual.install(2)
ones = torch.ones(3, device="vgpu:0", requires_grad=True)
unread = ones.detach().to("cpu", non_blocking=True)
ones.register_hook(lambda gradient: gradient * 2)
ones.to("vgpu:1").sum().backward()
"""
    command = [sys.executable, "-W", "ignore:The AccumulateGrad node", "-c", script]  # torch 2.11 warns of any `.to`.
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
