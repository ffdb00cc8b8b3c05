"""Finding what a model does to its head's output, so that the fused loss can do the same."""

from dataclasses import dataclass

import torch
from torch import nn

from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.stage import Arities, Move, Shell


@dataclass(frozen=True)
class HeadForm:
    """What follows the head: `softcap * tanh(scale * x / softcap)`, or `scale * x`."""

    scale: float = 1.0
    softcap: float | None = None


def find_head_form(anatomy: Anatomy, arities: Arities, device: torch.device, move: Move) -> HeadForm | None:
    """Feed a tiny value, a huge one and a ramp through what follows the head. None if the head cannot be fused."""
    head = anatomy.module(anatomy.head or "")
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or "forward" in vars(head):
        return None
    ramp = torch.linspace(-100, 100, head.out_features, dtype=torch.float32, device="cpu")
    fed = torch.stack([torch.full_like(ramp, 2**-10), torch.full_like(ramp, 2**40), ramp])
    after_head = Shell.after_blocks(anatomy, arities, device, move, after_head=True)
    tiny, huge, result = after_head(move(fed[None], device))[0].cpu().float()
    scale, largest = float(tiny[0]) * 2**10, float(huge[0])
    form = HeadForm(scale, largest if largest < 2**39 * scale else None)
    fitted = form.softcap * torch.tanh(ramp * scale / form.softcap) if form.softcap else ramp * scale
    return form if result.shape == ramp.shape and torch.allclose(result, fitted, rtol=1e-5, atol=1e-6) else None
