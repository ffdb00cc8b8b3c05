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
    if logits.dtype == losses.dtype and not softcap and logits.is_contiguous():
        _precise_softmax_loss_(logits, targets, losses, factors, scale, None)
        return
    tokens, vocab = logits.shape
    step = piece_tokens(vocab, logits.device.type)
    for start in range(0, tokens, step):
        piece = slice(start, start + step)
        precise = logits[piece].to(losses.dtype).contiguous()
        piece_factors = None if factors is None else factors[piece]
        _precise_softmax_loss_(precise, targets[piece], losses[piece], piece_factors, scale, softcap)
        if factors is not None and precise.data_ptr() != logits[piece].data_ptr():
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

    columns = targets.unsqueeze(1)
    # As transformers does. A sum written out rounds otherwise, which moves some of GPT-2's gradients by 1e-3.
    log_probs = torch.log_softmax(logits, dim=1, out=logits)
    picked = log_probs.gather(1, columns)
    torch.neg(picked.squeeze(1), out=losses)
    if factors is None:
        return

    gradient = log_probs.exp_().scatter_(1, columns, picked.expm1_())  # softmax - one_hot
    gradient.mul_(factors.unsqueeze(1))
    if slope is not None:
        gradient.mul_(slope)
