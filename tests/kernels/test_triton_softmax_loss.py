"""What can be shown of the Triton kernel with no GPU. tests/devices/test_fused_loss.py runs it on one."""

import os
import subprocess
import sys

import pytest
import torch

from shardpipe.kernels.self_check import checked_kernel
from shardpipe.kernels.softmax_loss import softmax_loss_

triton = pytest.importorskip("triton")

from shardpipe.kernels import triton_softmax_loss  # noqa: E402


def test_matches_its_twin_in_the_interpreter(pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.interpreted"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "capped", "gradient"), [("bf16", False, True), ("fp16", True, True), ("fp32", False, False)]
)
def test_compiles_for_real_gpus(capability, dtype, capped, gradient):
    from triton.backends.compiler import GPUTarget

    constants = {"CAPPED": capped, "GRADIENT": gradient, "BLOCK": triton_softmax_loss.BLOCK}
    pointers = {"logits": f"*{dtype}", "targets": "*i64", "losses": "*fp32", "factors": "*fp32"}
    scalars = {"row_stride": "i32", "vocab": "i32", "scale": "fp32", "softcap": "fp32"}
    signature = pointers | scalars | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(triton_softmax_loss.kernel, signature, constants)
    options = {"num_warps": triton_softmax_loss.WARPS, "enable_fp_fusion": True}
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


def wrong_gradient(logits, *rest):
    softmax_loss_(logits, *rest)
    logits.mul_(1.01)


def cannot_compile(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(("broken", "reason"), [(wrong_gradient, "not close"), (cannot_compile, "C compiler")])
def test_a_broken_kernel_gives_way_to_its_twin_with_one_warning(monkeypatch, request, broken, reason):
    monkeypatch.setattr(triton_softmax_loss, "softmax_loss_", broken)
    request.addfinalizer(checked_kernel.cache_clear)
    random_state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=f"failed its check on cpu in torch.float32.*{reason}") as caught:
        for _ in range(2):
            assert checked_kernel(torch.device("cpu"), torch.float32) is softmax_loss_
    assert len(caught) == 1
    assert torch.equal(random_state, torch.get_rng_state())
