"""The gradient to a hidden state that stages have collected.

The unsplit model computes its later results from the hidden states that it returns, so `retain_grad`, a tensor hook or
`autograd.grad` on one shows the whole gradient. Collected ones are copies. So each result gets an edge to each earlier
state, which carries nothing until that state's gradient is asked for, and then the gradient from a second, direct run
of the call. That part is only shown: the stages' own graph already takes it to the weights.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from shardpipe.compat.offshoots import offshoot
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.transfer import arrive

Results = Sequence[Tensor | None]


def with_ancestry(results: Results, states: int, real: np.ndarray, run_directly: Callable[[], Results]) -> Results:
    """`results` begin with so many states, in the order of the forward. `run_directly` gives them all again."""
    live = {k: x for k, x in enumerate(results) if x is not None and x.requires_grad}
    if len(live) < 2 or min(live) >= states:
        return results
    ancestry, linked, earlier = _Ancestry(cache(run_directly), states, real), list(results), list[Tensor]()
    for k, x in live.items():
        x, echo = _Link.apply(ancestry, k, x, *earlier)
        if k < min(states, max(live)):
            x = offshoot(x, partial(ancestry.ask, k))
            ancestry.shown[k] = weakref.ref(x)
            earlier += [x, echo]
        linked[k] = x
    return linked


class _Ancestry:
    def __init__(self, direct: Callable[[], Results], states: int, real: np.ndarray) -> None:
        self._direct, self._states, self._real = direct, states, real
        self._asked: list[int] = []
        self.shown: dict[int, weakref.ref[Tensor]] = {}

    def ask(self, state: int) -> Callable[[], None]:
        self._direct()
        self._asked.append(state)
        return partial(self._asked.remove, state)

    def is_asked(self, state: int) -> bool:
        """`backward(inputs=...)` retains a gradient without a call that could be noticed."""
        return state in self._asked or getattr(self.shown[state](), "retains_grad", False)

    def gradients(self, k: int, grad: Tensor) -> list[Tensor | None]:
        """What `grad`, at result `k`, gives each earlier state. Each is on the device of the direct run's."""
        earlier, is_differentiated = [j for j in self.shown if j < k], torch.is_grad_enabled()
        asked = list(filter(self.is_asked, earlier))
        if not asked or not (is_differentiated or grad.any()):
            return [None] * len(earlier)
        result, *states = (x for j in (k, *asked) if (x := self._direct()[j]) is not None)
        if k < self._states:  # Ours is a constant at padding.
            real = self._real.reshape(-1, 1) if grad.ndim == 2 else self._real[(..., *[None] * (grad.ndim - 2))]
            grad = grad * upload(real, grad.device)
        grads = torch.autograd.grad(
            result, states, arrive(grad, result.device), True, create_graph=is_differentiated, allow_unused=True
        )
        if is_differentiated:
            alive = [x for each in self.shown.values() if (x := each()) is not None]
            grads = tuple(None if x is None else _SecondOrder.apply(self, x, *alive) for x in grads)
        return list(map(dict(zip(asked, grads, strict=True)).get, earlier))


class _Context(FunctionCtx):
    ancestry: _Ancestry
    k: int
    states: int
    devices: list[torch.device]


class _Link(torch.autograd.Function):
    """Gives `x`, and an echo of it that receives only what later links send, so that this can be taken out again."""

    @staticmethod
    def forward(ctx: _Context, ancestry: _Ancestry, k: int, x: Tensor, *earlier: Tensor) -> tuple[Tensor, Tensor]:
        ctx.ancestry, ctx.k, ctx.devices = ancestry, k, [state.device for state in earlier[::2]]
        ctx.set_materialize_grads(False)
        return x.detach(), x.new_empty(()).expand(x.shape)

    @staticmethod
    def backward(ctx: _Context, total: Tensor | None, echo: Tensor | None) -> tuple[Tensor | None, ...]:
        if total is None:
            return (None,) * (3 + 2 * len(ctx.devices))
        own = total if echo is None else total - echo
        grads = zip(ctx.ancestry.gradients(ctx.k, own), ctx.devices, strict=True)
        sent = [None if grad is None else arrive(grad, device) for grad, device in grads]
        return None, None, own, *(grad for grad in sent for _ in range(2))


class _SecondOrder(torch.autograd.Function):
    """A gradient from the direct run. Its own gradient reaches the weights, but would miss the collected states."""

    @staticmethod
    def forward(ctx: _Context, ancestry: _Ancestry, grad: Tensor, *states: Tensor) -> Tensor:
        ctx.ancestry, ctx.states = ancestry, len(states)
        return grad.clone()

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        if any(map(ctx.ancestry.is_asked, ctx.ancestry.shown)):
            raise RuntimeError(
                "a second derivative cannot be taken to a hidden state of a pipelined call, which is a copy: "
                "pass `use_cache=True` to the call, so that it takes the direct path."
            )
        return None, grad, *[None] * ctx.states
