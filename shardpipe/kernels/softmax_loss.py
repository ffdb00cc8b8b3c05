"""A chunk's losses from its logits, leaving their gradient in the logits' place. The Triton kernel's plain twin."""

import torch
from torch import Tensor


def precise_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the softmax and of the losses."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def piece_tokens(vocab: int, device_type: str) -> int:
    """How many tokens get a temporary copy at once: little memory on a CPU, few launches on a GPU."""
    return max(1, (2**24 if device_type == "cuda" else 2**18) // vocab)


def softmax_loss_(
    logits: Tensor,  # [tokens, vocab], before scale and soft-cap
    targets: Tensor,  # [tokens]
    losses: Tensor,  # [tokens], written
    factors: Tensor | None,  # [tokens]
    scale: float,
    softcap: float | None,
) -> None:
    """Fill `losses`. Given `factors`, replace `logits` by factors * d(loss) / d(logits * scale); else spoil them."""
    if logits.dtype == losses.dtype and not softcap:
        _precise_softmax_loss_(logits, targets, losses, factors, scale, None)
        return
    tokens, vocab = logits.shape
    step = piece_tokens(vocab, logits.device.type)
    for start in range(0, tokens, step):
        piece = slice(start, start + step)
        precise = logits[piece].to(losses.dtype)
        piece_factors = None if factors is None else factors[piece]
        _precise_softmax_loss_(precise, targets[piece], losses[piece], piece_factors, scale, softcap)
        if factors is not None and precise.dtype != logits.dtype:
            logits[piece].copy_(precise)


def _precise_softmax_loss_(
    logits: Tensor, targets: Tensor, losses: Tensor, factors: Tensor | None, scale: float, softcap: float | None
) -> None:
    slope = None
    if softcap:
        logits.mul_(scale / softcap).tanh_()
        if factors is not None:
            slope = logits.square().neg_().add_(1)
        logits.mul_(softcap)
    elif scale != 1:
        logits.mul_(scale)

    # Written out, because `log_softmax` would copy rows that have padding between them.
    columns = targets.unsqueeze(1)
    picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, columns)
    total = logits.exp_().sum(1, keepdim=True)
    torch.neg(picked.sub_(total.log()).squeeze(1), out=losses)
    if factors is None:
        return

    factors = factors.unsqueeze(1)
    gradient = logits.mul_(factors / total).scatter_(1, columns, picked.expm1_().mul_(factors))  # softmax - one_hot
    if slope is not None:
        gradient.mul_(slope)
