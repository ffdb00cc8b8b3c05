"""Random heads, and the loss on full logits that the fused one must match."""

import torch
import torch.nn.functional as F


def random_head(tokens, vocab, width, dtype=torch.float32, device="cpu"):
    """Hidden states, weight and bias, all needing gradients, and targets."""
    torch.manual_seed(0)
    leaves = torch.randn(tokens, width), torch.randn(vocab, width) / width**0.5, torch.randn(vocab)
    return *(leaf.to(device, dtype).requires_grad_() for leaf in leaves), torch.randint(vocab, (tokens,)).to(device)


def full_logits_losses(hidden, weight, targets, *, bias=None, scale=1.0, softcap=None):
    logits = F.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits, targets, reduction="none")


def gradients(output, leaves, upstream=None):
    return torch.autograd.grad(output, leaves, upstream, retain_graph=True)


def assert_near(found, expected, share):
    """Each tensor is within `share` of its counterpart's largest value."""
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=share * theirs.abs().max().item())
