"""Moves between devices: their values, their streams, and links that fail."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from shardpipe import Transfer, transfer
from shardpipe.engine.runtime.transfer import _checked_routes
from tests import virtual
from tests.oracle import assert_exact, make_batch, sharded_pair


@pytest.fixture
def unchecked_links():
    """A process checks each link only once."""
    _checked_routes.cache_clear()
    yield
    _checked_routes.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_values_arrive_whatever_the_strides(pair, dtype):
    x = (torch.arange(24).view(2, 3, 4) % 5).to(pair[0], dtype)
    for view in (x, x.transpose(0, 2), x[:, 1:, ::2], x[:1].expand(3, 3, 4), x[0, 0, 1], x[:0]):
        moved = Transfer(pair[1])(view)
        assert (moved.device, moved.dtype) == (torch.device(pair[1]), dtype)
        assert moved.cpu().equal(view.cpu())


def test_the_gradient_moves_back_to_any_order(pair):
    x = torch.tensor([1.0, 2.0, -3.0], device=pair[0], requires_grad=True)
    result = transfer(x * x, pair[1]).square()
    for expected in (4 * x**3, 12 * x**2, 24 * x):
        (result,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        assert result.device == x.device and result.cpu().equal(expected.cpu())


def test_a_tensor_already_there_is_not_copied(devices):
    x = torch.ones(2, device=devices[1])
    assert transfer(x, devices[1]) is x


def test_an_absent_device_is_named(devices):
    absent = f"{torch.device(devices[0]).type}:99"
    with pytest.raises(ValueError, match=f"{absent} is not on this machine"):
        transfer(torch.ones(2), absent)


def test_threads_that_share_a_link_each_keep_their_stream(devices):
    start = threading.Barrier(4)

    def move_many(value):
        own = torch.Stream(devices[1])
        torch.accelerator.set_stream(own)
        start.wait()
        for _ in range(50):
            moved = transfer(torch.full((50_000,), value), devices[1])
            assert torch.accelerator.current_stream(own.device) == own
        return moved.cpu().unique().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(move_many, range(4))) == [0, 1, 2, 3]


@pytest.mark.virtual
def test_a_copy_runs_on_side_streams_between_events():
    x = torch.ones(1000, device="vgpu:1")
    transfer(x, "vgpu:2")
    with virtual.record() as log:
        transfer(x, "vgpu:2")
    (copy,) = log.of("copy")
    assert (copy.source, copy.device, copy.non_blocking) == ("vgpu:1", "vgpu:2", True)
    assert copy.stream != 0 and copy.source_stream != 0

    def place(kind, **fields):
        (found,) = log.of(kind, **fields)
        return log.index(found) - log.index(copy)

    assert place("wait", device="vgpu:1", stream=copy.source_stream, source="vgpu:1", source_stream=0) < 0
    assert place("wait", device="vgpu:2", stream=0, source="vgpu:2", source_stream=copy.stream) > 0
    assert place("wait", device="vgpu:1", stream=0, source_stream=copy.source_stream) > 0  # `x` may now be changed.
    assert log.of("record_stream", device="vgpu:1", stream=copy.source_stream, nbytes=4000)
    assert log.of("record_stream", device="vgpu:2", stream=0, nbytes=4000)
    assert not log.of("host_sync")


@pytest.mark.virtual
def test_stages_copy_device_to_device_on_side_streams():
    model, _ = sharded_pair("llama", ["vgpu:1", "vgpu:2"])
    with virtual.record() as log:
        model.forward_backward(**make_batch(), micro_batch_size=1)
    on_stages = virtual.Log(record for record in log if record.thread != threading.get_ident())
    for source, target in (("vgpu:1", "vgpu:2"), ("vgpu:2", "vgpu:1")):
        copies = [copy for copy in on_stages.of("copy", source=source, device=target) if copy.nbytes >= 64 * 4]
        assert len(copies) == 5 and all(copy.stream and copy.source_stream for copy in copies)
    assert not log.of("copy", device="cpu")


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (partial(virtual.bad_link, "vgpu:1", "vgpu:3"), "corrupts data"),
        (partial(virtual.bad_link, "vgpu:1", "vgpu:3", one_way=True), "corrupts data"),
        (partial(virtual.bad_link, "vgpu:3", "vgpu:1", one_way=True), "corrupts data"),
        (partial(virtual.bad_link, "vgpu:1", "vgpu:3", first_only=True), "corrupts data"),
        (partial(virtual.missing_link, "vgpu:1", "vgpu:3"), "is missing"),
    ],
    ids=["always", "there", "back", "first", "missing"],
)
def test_a_bad_link_goes_through_the_host_with_one_warning(unchecked_links, fault, cause):
    with fault():
        with pytest.warns(UserWarning, match=f"between vgpu:1 and vgpu:3 {cause}.*host memory") as caught:
            model, unsplit = sharded_pair("gpt2", ["vgpu:3", "vgpu:1"])
            assert_exact(model, unsplit, make_batch((5, 3)), micro_batch_size=1)
        assert len(caught) == 1
        with virtual.record() as log:
            model.forward_backward(**make_batch((5, 3)), micro_batch_size=1)
    assert all("cpu" in (copy.source, copy.device) for copy in log.of("copy"))
    assert log.of("copy", device="cpu") and not log.of("host_sync")


@pytest.mark.virtual
def test_a_good_link_is_checked_once_both_ways_and_in_silence(unchecked_links):
    x = torch.ones(3, device="vgpu:0")
    with warnings.catch_warnings(action="error"), virtual.record() as log:
        for _ in range(3):
            transfer(transfer(x, "vgpu:2"), "vgpu:0")
    assert len(log.of("copy", source="vgpu:0", device="vgpu:2")) == 4
    assert len(log.of("copy", source="vgpu:2", device="vgpu:0")) == 4
