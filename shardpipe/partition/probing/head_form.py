"""Finding what a model does to its head's output, so that the fused loss can do the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardpipe.compat.pytrees import tree_leaves
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.stage import Move, StageModel
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.model.wiring import Wiring
from shardpipe.partition.probing.own_code import is_stock


@dataclass(frozen=True)
class HeadForm:
    """What follows the head: `softcap * tanh(scale * x / softcap)`, or `scale * x`."""

    scale: float = 1.0
    softcap: float | None = None


def find_head_form(anatomy: Anatomy, wiring: Wiring, device: torch.device, move: Move) -> HeadForm | None:
    """Feed a tiny value, a huge one and a ramp through what follows the head. None if the head cannot be fused."""
    head = anatomy.head_module
    if anatomy.task is not Task.LM:
        return None
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or "forward" in vars(head):
        return None
    ramp = torch.linspace(-100, 100, head.out_features, dtype=torch.float32, device="cpu")
    fed = torch.stack([torch.full_like(ramp, 2**-10), torch.full_like(ramp, 2**40), ramp])
    after_head = StageModel.after_blocks(anatomy, wiring, device, move, after_head=True)
    tiny, huge, result = after_head(move(fed[None], device))[0].cpu().float()
    scale, largest = float(tiny[0]) * 2**10, float(huge[0])
    form = HeadForm(scale, largest if largest < 2**39 * scale else None)
    fitted = form.softcap * torch.tanh(ramp * scale / form.softcap) if form.softcap else ramp * scale
    if result.shape != ramp.shape or not torch.allclose(result, fitted, rtol=1e-5, atol=1e-6):
        return None
    return (
        form if is_stock(anatomy.model) or _is_all_it_does(form, after_head, move(ramp[None, None], device)) else None
    )


def _is_all_it_does(form: HeadForm, after_head: Callable[[Tensor], Tensor], ramp: Tensor) -> bool:
    """Whether the gradient is the form's too, and no other tensor takes part, whose value could change unseen."""
    x = ramp.detach().requires_grad_()
    with torch.enable_grad():
        with _Mixing(x) as mixing:
            y = after_head(x)
        fitted = form.softcap * torch.tanh(x * form.scale / form.softcap) if form.softcap else x * form.scale
        if mixing.is_mixed or not y.requires_grad:
            return False
        actual, expected = (torch.autograd.grad(each.sum(), x)[0].cpu() for each in (y, fitted))
    return torch.allclose(actual, expected, rtol=1e-4, atol=1e-6)


class _Mixing(TorchFunctionMode):
    """Notes whether what is computed from `x` meets any other tensor."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._derived, self.is_mixed = {x}, False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        given = {x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        if not given.isdisjoint(self._derived):
            self.is_mixed |= not given <= self._derived
            self._derived |= {x for x in tree_leaves(result) if isinstance(x, Tensor)}
        return result
