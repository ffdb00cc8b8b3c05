"""Trust the Triton kernel on a device only after it has matched its plain twin there."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch

from shardpipe.kernels.softmax_loss import softmax_loss_

Kernel = Callable[..., None]

_check_lock = threading.Lock()


def fastest_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """The Triton kernel where it works, else the twin. The first call for a GPU and dtype syncs with the host."""
    if device.type != "cuda" or dtype == torch.float64:
        return softmax_loss_
    index = torch.cuda.current_device() if device.index is None else device.index
    with _check_lock:
        return checked_kernel(torch.device("cuda", index), dtype)


@cache
def checked_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    if find_spec("triton") is None:  # it is an extra, and most platforms have none
        return softmax_loss_
    try:
        from shardpipe.kernels.triton_softmax_loss import softmax_loss_ as kernel

        # Triton compiles differently for a width that 16 divides. Both span several blocks.
        compare_with_twin(kernel, device, dtype, vocab=20_001, scale=0.7, softcap=9.0, gradient=True)
        compare_with_twin(kernel, device, dtype, vocab=20_000, scale=1.0, softcap=None, gradient=True)
        compare_with_twin(kernel, device, dtype, vocab=20_000, scale=1.0, softcap=None, gradient=False)
    except torch.OutOfMemoryError:
        raise  # no verdict on the kernel
    except Exception as error:  # a missing C compiler, an old GPU and a wrong result each raise their own kind
        warnings.warn(
            f"The Triton loss kernel failed its check on {device} in {dtype}, so the loss runs in plain PyTorch, "
            f"which is slower. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return softmax_loss_
    return kernel


def compare_with_twin(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    *,
    vocab: int,
    scale: float,
    softcap: float | None,
    gradient: bool,
) -> None:
    """Raise unless `kernel` gives the twin's losses, and its gradient, on a few tokens."""
    generator = torch.Generator().manual_seed(0)  # the caller's random state stays where it is
    raw = 3 * torch.randn(3, vocab, generator=generator, dtype=torch.float32, device="cpu")
    targets = torch.tensor([0, vocab // 2, vocab - 1], device=device)
    factors = torch.tensor([1.0, -0.5, 256.0], dtype=torch.float32, device=device) if gradient else None

    def run(function: Kernel, padding: int) -> tuple[torch.Tensor, torch.Tensor]:
        logits = torch.empty(3, vocab + padding, dtype=dtype, device=device)[:, :vocab].copy_(raw)
        losses = torch.empty(3, dtype=torch.float32, device=device)
        function(logits, targets, losses, factors, scale, softcap)
        return losses, logits

    (losses, logits), (twin_losses, twin_logits) = run(kernel, padding=16), run(softmax_loss_, padding=0)
    torch.testing.assert_close(losses, twin_losses, rtol=1e-5, atol=1e-5)
    if gradient:
        torch.testing.assert_close(logits, twin_logits, rtol=max(2 * torch.finfo(dtype).eps, 1e-4), atol=1e-7)
