"""`softmax_loss_` as one Triton kernel: two reads and one write of the logits, and no temporaries.

The matrix products around it stay with cuBLAS. Importing this module needs Triton.
"""

import threading

import torch
import triton
import triton.language as tl
from torch import Tensor

# The fastest of seven pairs on an H100, over rows of 50,400 and 151,936 in bf16.
BLOCK = 8192
WARPS = 16

# A launch may compile, and the stages' threads share Triton's caches.
_launch_lock = threading.Lock()


@triton.jit
def _tanh(x):  # type: ignore[no-untyped-def]
    # libdevice's is missing from Triton's interpreter. Near zero the sigmoid form cancels, so a series takes over.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _finish(raw, scale, softcap, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    logits = raw.to(tl.float32) * scale
    if CAPPED:
        logits = softcap * _tanh(logits / softcap)
    return logits


# These three start wherever a chunk does, and Triton would compile again for each alignment.
@triton.jit(do_not_specialize_on_alignment=["targets", "losses", "factors"])
def kernel(  # type: ignore[no-untyped-def]
    logits,
    targets,
    losses,
    factors,
    row_stride,
    vocab,
    scale,
    softcap,
    CAPPED: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program per token."""
    token = tl.program_id(0).to(tl.int64)  # tokens * vocab can pass 2**31
    row = logits + token * row_stride
    target = tl.load(targets + token)
    # A target outside the vocabulary gives NaN, not a neighbour's logit.
    picked = tl.load(row + target, mask=(target >= 0) & (target < vocab), other=float("nan"))
    picked = _finish(picked, scale, softcap, CAPPED)

    top = -3e38  # finite, or a block of banned tokens would give inf - inf
    total = 0.0
    start = 0
    while start < vocab:  # under NumPy 2.4, Triton 3.6's interpreter cannot run range(vocab)
        columns = start + tl.arange(0, BLOCK)
        block = _finish(tl.load(row + columns, mask=columns < vocab, other=0.0), scale, softcap, CAPPED)
        block = tl.where(columns < vocab, block, float("-inf"))
        new_top = tl.maximum(top, tl.max(block))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(block - new_top))
        top = new_top
        start += BLOCK
    tl.store(losses + token, top - picked + tl.log(total))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read `picked` before any overwrites it
        factor = tl.load(factors + token)
        share = 1 / total
        while start > 0:  # backwards: the end of the row is the likeliest part to be still in the cache
            start -= BLOCK
            columns = start + tl.arange(0, BLOCK)
            block = _finish(tl.load(row + columns, mask=columns < vocab, other=0.0), scale, softcap, CAPPED)
            gradient = (tl.exp(block - top) * share - tl.where(columns == target, 1.0, 0.0)) * factor
            if CAPPED:
                gradient *= 1 - (block / softcap) * (block / softcap)
            tl.store(row + columns, gradient.to(logits.dtype.element_ty), mask=columns < vocab)


def softmax_loss_(
    logits: Tensor, targets: Tensor, losses: Tensor, factors: Tensor | None, scale: float, softcap: float | None
) -> None:
    """As its twin in softmax_loss.py, for logits of at most 32 bits whose rows are each contiguous."""
    tokens, vocab = logits.shape
    # Triton launches on the current device, wherever the tensors are.
    with _launch_lock, torch.cuda.device_of(logits):
        kernel[(tokens,)](
            logits,
            targets.contiguous(),
            losses,
            losses if factors is None else factors.contiguous(),
            logits.stride(0),
            vocab,
            float(scale),
            float(softcap or 1),
            CAPPED=bool(softcap),
            GRADIENT=factors is not None,
            BLOCK=BLOCK,
            num_warps=WARPS,
            enable_fp_fusion=True,  # Triton 3.9 warns unless told
        )
