from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from shardpipe.kernels.cross_entropy import linear_cross_entropy, prepare, scratch_bytes, summed_linear_cross_entropy
from tests import virtual
from tests.kernels.heads import assert_near, full_logits_losses, gradients, random_head

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="Triton needs a real GPU")
PRECISIONS = [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, True)]


def summed(*args, **options):
    return summed_linear_cross_entropy(*args, **options)[0]


@pytest.mark.parametrize("loss", [linear_cross_entropy, summed])
@pytest.mark.parametrize("options", [{}, {"scale": 1.7, "softcap": 4.0}])
@pytest.mark.parametrize(("dtype", "autocast"), PRECISIONS)
def test_matches_full_logits(devices, dtype, autocast, options, loss):
    device = torch.device(devices[1])
    tokens = 4099 if device.type == "cuda" else 33  # several chunks where they are quick
    hidden, weight, bias, targets = random_head(tokens, 9001, 16, torch.float32 if autocast else dtype, device)
    with torch.autocast(device.type, dtype, enabled=autocast):
        total = loss(hidden, weight, targets, bias=bias, **options).sum()
        expected = full_logits_losses(hidden, weight, targets, bias=bias, **options).sum()
    assert_close(total, expected, rtol=1e-5, atol=0)
    leaves, share = (hidden, weight, bias), max(1e-5, 2 * torch.finfo(dtype).eps)
    assert_near(gradients(total, leaves), gradients(expected, leaves), share)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_tokens_give_zero_gradients(devices, dtype):
    hidden, weight, bias, targets = random_head(0, 127, 8, dtype, devices[1])
    torch.full_like(weight, torch.nan)  # what the allocator hands out next
    summed(hidden, weight, targets, bias=bias).backward()
    assert not weight.grad.any() and not bias.grad.any()


@pytest.mark.virtual
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("dtype", "autocast"), PRECISIONS[:3])
@pytest.mark.parametrize(("tokens", "vocab", "width"), [(300, 16411, 16), (100, 50, 256)])
def test_scratch_bytes_is_a_tight_bound(tokens, vocab, width, dtype, autocast, trained):
    hidden, weight, bias, targets = random_head(tokens, vocab, width, torch.float32 if autocast else dtype, "vgpu:1")
    options = {"bias": bias.requires_grad_(trained), "softcap": 9.0}
    bound = scratch_bytes(tokens, vocab, width, dtype, trained, "vgpu", autocast=autocast)
    for loss in (linear_cross_entropy, summed):
        before = torch.accelerator.memory_allocated(1)
        torch.accelerator.reset_peak_memory_stats(1)
        with torch.autocast("vgpu", dtype, enabled=autocast):
            total = loss(hidden, weight.requires_grad_(trained), targets, **options).sum()
        total.backward()
        assert 0.8 * bound < torch.accelerator.max_memory_allocated(1) - before <= bound
        total = hidden.grad = weight.grad = bias.grad = None


@pytest.mark.virtual
def test_no_host_sync_and_no_other_device():
    hidden, weight, bias, targets = random_head(9, 127, 4, device="vgpu:2")
    with virtual.record() as log:
        for loss in (linear_cross_entropy, summed):
            loss(hidden, weight, targets, bias=bias, softcap=2.0).sum().backward()
    assert not log.of("host_sync")
    assert log.devices == {"vgpu:2"}


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_triton_passes_its_check_and_then_never_syncs(devices, dtype):
    pytest.importorskip("triton")
    assert prepare(devices[1], dtype)
    hidden, weight, bias, targets = random_head(9, 127, 4, dtype, devices[1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        summed(hidden, weight, targets, bias=bias).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
def test_triton_serves_any_token_count_from_many_threads_without_compiling(devices, monkeypatch):
    triton = pytest.importorskip("triton")
    hidden, weight, _, targets = random_head(4099, 4097, 8, device=devices[1])
    linear_cross_entropy(hidden, weight, targets)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details))

    def last(count):
        return linear_cross_entropy(hidden[-count:], weight, targets[-count:])

    expected = full_logits_losses(hidden, weight, targets)
    with ThreadPoolExecutor(4) as pool:
        for losses in pool.map(last, [1, 2, 16, 17, 2049, 4098]):
            assert_close(losses, expected[-len(losses) :])
    assert not compiled
