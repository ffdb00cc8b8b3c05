"""The bookkeeping that lets `forward_backward` act as one `loss.backward()`, all or nothing."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from shardpipe.compat.leaf_hooks import MutedHooks
from shardpipe.compat.ops import add_all_, has_compiled
from shardpipe.compat.transforms import active_transform
from shardpipe.engine.runtime.modes import without_autocast
from shardpipe.engine.runtime.precise_sums import LeafSums
from shardpipe.engine.runtime.transfer import arrive, transfer
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS
from shardpipe.partition.model.placement import Device, as_device

_Optional = TypeVar("_Optional", bound=Tensor | None)
# Set while a stage runs the backward of one micro-batch: where the gradient of a `replicate`d tensor goes.
_GATHER: ContextVar[Callable[[Tensor, Tensor], None] | None] = ContextVar("gather", default=None)


class Gradients:
    """On leaving, new gradients are added to the old ones; after an error they are dropped.

    Hooks on a leaf's gradient are held back until then, so that they fire once, on the whole gradient.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._set_aside: dict[Tensor, Tensor | None] = {}
        self._proxies: list[tuple[Tensor, Tensor]] = []
        self._gathered: dict[int, dict[Tensor, Tensor]] = {}  # By stage, so that sums come in a fixed order.
        self._muted: dict[Tensor, MutedHooks] = {}
        self._sums: LeafSums | None = None
        self.has_run = False

    def __enter__(self) -> "Gradients":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        hooks_to_call: list[MutedHooks] = []
        try:
            if error_type is None:
                self._settle()
                self._pass_through_hooks()
                hooks_to_call = [hooks for leaf, hooks in self._muted.items() if leaf.grad is not None]
                self._add_to_old()
        finally:
            # One call, which Ctrl-C cannot cut short as it could a loop.
            list(map(setattr, self._set_aside, repeat("grad"), self._set_aside.values()))
            for hooks in self._muted.values():
                hooks.unmute()
            self._set_aside, self._proxies, self._gathered, self._muted = {}, [], {}, {}
        for hooks in hooks_to_call:
            hooks.announce_accumulated()

    def set_aside(self, leaves: Iterable[Tensor]) -> None:
        with self._lock:
            for leaf in leaves:
                if leaf.requires_grad and leaf not in self._set_aside:
                    self._set_aside[leaf] = leaf.grad
                    leaf.grad = None
                    if MutedHooks.has_any(leaf):
                        self._muted[leaf] = MutedHooks(leaf)
                    if self._sums is not None:
                        self._sums.start(leaf)

    def proxy(self, tensor: Tensor, value: Tensor) -> Tensor:
        """A leaf holding `value`, whose gradient goes to `tensor` once, at the end."""
        leaf = value.detach().requires_grad_(tensor.requires_grad)
        self._proxies.append((tensor, leaf))
        return leaf

    @contextmanager
    def summed_in_fp32(self) -> Iterator[None]:
        """Around the stages of a call with many micro-batches."""
        sums = self._sums = LeafSums()
        try:
            for leaf in (*self._set_aside, *(leaf for _, leaf in self._proxies)):
                sums.start(leaf)
            yield
        finally:
            self._sums = None
            sums.finish_all()

    def backward(
        self, roots: Sequence[tuple[Tensor, Tensor]], stage: int, *, has_user_code: bool, frees_late: bool = False
    ) -> None:
        """One micro-batch's backward on one stage. Users' code may have brought in tensors of its own.

        Autograd takes the GIL for each saved tensor that it frees. With `frees_late` they all go with `roots` instead.
        """
        self.has_run = True
        if not has_user_code:
            _backward(roots, retain=frees_late and not has_compiled())
            return
        gathered = self._gathered.setdefault(stage, {})

        def gather(tensor: Tensor, grad: Tensor) -> None:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
            gathered[tensor] = gathered[tensor] + arrive(grad, gathered[tensor].device) if tensor in gathered else grad

        leaves = leaves_of(roots, stop_at_replicas=True)
        known = {leaf for _, leaf in self._proxies}
        self.set_aside(leaf for leaf in leaves if leaf not in known and not is_scaffold(leaf))
        token = _GATHER.set(gather)
        try:
            _backward(roots, leaves)
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise RuntimeError(
                "a function given to this call uses a tensor that was computed from others before the call, and each "
                "micro-batch would run that computation's backward: use `model.replicate(tensor)[device]` in its place."
            ) from error
        finally:
            _GATHER.reset(token)

    def backward_whole(self, roots: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Backward through a graph of the caller's or the direct path's."""
        self.has_run = True
        self.set_aside(leaves_of(roots, stop_at_replicas=False))
        # In this thread, so that a hook which calls the model does not wait for the call that runs it.
        with torch.autograd.set_multithreading_enabled(False):
            _backward(roots)

    def _pass_through_hooks(self) -> None:
        """One more backward, from each hooked leaf to itself."""
        hooked = [leaf for leaf, hooks in self._muted.items() if hooks.unmute_gradient_hooks()]
        roots = [(leaf, leaf.grad) for leaf in hooked if leaf.grad is not None]
        for leaf, _ in roots:
            leaf.grad = None
        if roots:
            self.backward_whole(roots)

    @torch.no_grad()
    def _add_to_old(self) -> None:
        """In place, as autograd does, and in one call, so that Ctrl-C finds all added or none."""
        sums, olds, news = dict(self._set_aside), [], []
        for leaf, old in self._set_aside.items():
            if (new := leaf.grad) is None:
                continue
            if old is None or old.is_sparse or new.is_sparse:
                sums[leaf] = new if old is None else new + old if old.is_sparse else old + new
            else:
                olds.append(old)
                news.append(new)
        self._set_aside = sums
        if olds:
            add_all_(olds, news)

    def _settle(self) -> None:
        owed = [(tensor, leaf.grad) for tensor, leaf in self._proxies if leaf.grad is not None]
        owed += [pair for stage in sorted(self._gathered) for pair in self._gathered[stage].items()]
        if owed:
            self.backward_whole([(tensor, arrive(grad.to(tensor.dtype), tensor.device)) for tensor, grad in owed])


class SharedResults:
    """Results of one micro-batch that later ones read. Readers run their backward first, into leaves."""

    def __init__(self, *, is_cut: bool) -> None:
        """Without `is_cut`, all micro-batches are one graph, and there is nothing to do."""
        self._is_cut = is_cut
        self._leaves: dict[object, list[tuple[Tensor, Tensor]]] = {}
        self._sums = LeafSums()

    def share(self, owner: object, readers: int, x: Tensor) -> Tensor:
        if not self._is_cut or not x.requires_grad:
            return x
        leaf = scaffold(x.detach())
        self._leaves.setdefault(owner, []).append((x, leaf))
        if readers > MOST_HALF_PRECISION_TERMS:
            self._sums.start(leaf)
        return leaf

    def release(self, owner: object) -> list[tuple[Tensor, Tensor]]:
        """Where the owner's backward starts: each of its results, with the sum of the readers' gradients."""
        results = self._leaves.pop(owner, ())
        for _, leaf in results:
            self._sums.finish(leaf)
        return [(x, leaf.grad) for x, leaf in results if leaf.grad is not None]


def _backward(
    roots: Sequence[tuple[Tensor, Tensor]], leaves: list[Tensor] | None = None, *, retain: bool = False
) -> None:
    with without_autocast():
        try:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots], retain, inputs=leaves)
        except Exception:
            # Autograd leaves the steps that it did not reach, and all that they hold, queued until the thread's next.
            torch.zeros((), device="cpu", requires_grad=True).backward()
            raise


def leaves_of(roots: Sequence[tuple[Tensor, Tensor]], *, stop_at_replicas: bool) -> list[Tensor]:
    leaves = [root for root, _ in roots if root.grad_fn is None]
    pending: list[Node] = [root.grad_fn for root, _ in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        edges = node.next_functions[:1] if stop_at_replicas and hasattr(node, "replicated") else node.next_functions
        fresh = dict.fromkeys(earlier for earlier, _ in edges if earlier is not None and earlier not in seen)
        seen.update(fresh)  # Not a set itself: ranks must find the leaves in the same order.
        pending += fresh
    return leaves


def scaffold(x: Tensor) -> Tensor:
    """Make `x` a leaf of the engine's own, whose `.grad` is not the user's and so is never set aside."""
    vars(x)["_is_scaffold"] = True
    return x.requires_grad_()


def is_scaffold(x: Tensor) -> bool:
    return "_is_scaffold" in vars(x)


def inlet(x: Tensor, receive: Callable[[Tensor], object]) -> Tensor:
    """`x` cut from its graph; its gradient goes to `receive`.

    A plain leaf would refuse in-place changes, and autocast would keep a copy of it until the call ends.
    """
    return _Inlet.apply(_anchor(x), x.detach(), receive)


def _anchor(x: Tensor) -> Tensor:
    """An empty input that makes a function's result need a gradient."""
    return scaffold(torch.empty(0, device=x.device))


class _InletContext(FunctionCtx):
    receive: Callable[[Tensor], object]


class _Inlet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _InletContext, anchor: Tensor, x: Tensor, receive: Callable[[Tensor], object]) -> Tensor:
        ctx.receive = receive
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: _InletContext, grad: Tensor | None) -> tuple[None, None, None]:
        if grad is not None:
            ctx.receive(grad)
        return None, None, None


def outlet(x: Tensor) -> Tensor:
    """Stands for `x` as the start of a backward, without its memory."""
    return _Outlet.apply(x)


class _Outlet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor) -> Tensor:
        return x.new_empty(()).expand(x.shape)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Tensor:
        return grad


def together(*tensors: _Optional) -> tuple[_Optional, ...]:
    """The same tensors, whose backward starts only when all their gradients are there.

    Gradients that come from another device's thread one by one would be added in an order that changes from run to run.
    """
    live = [x for x in tensors if x is not None and x.requires_grad]
    if len(live) < 2 or not torch.is_grad_enabled() or active_transform():
        return tensors
    joined = iter(_Together.apply(*live))
    return tuple(next(joined) if x is not None and x.requires_grad else x for x in tensors)


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


def connected(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, a copy of `tensor` on any device, whose gradient goes to `tensor`."""
    if active_transform():
        return arrive(tensor, value.device)
    return _Replica.apply(_anchor(value), tensor, value.detach()) if tensor.requires_grad else value


class _ReplicaContext(FunctionCtx):
    replicated: Tensor


class _Replica(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _ReplicaContext, anchor: Tensor, tensor: Tensor, value: Tensor) -> Tensor:
        ctx.replicated = tensor
        return value.detach()

    @staticmethod
    def backward(ctx: _ReplicaContext, grad: Tensor) -> tuple[None, Tensor | None, None]:
        gather = _GATHER.get()
        if gather is None:
            return None, arrive(grad, ctx.replicated.device), None
        gather(ctx.replicated, grad)
        return None, None, None


class Replicas(Mapping[Device, Tensor]):
    """A tensor by device. In `forward_backward` its gradient is gathered, and sent into its graph once."""

    def __init__(self, tensor: Tensor, devices: Iterable[torch.device]) -> None:
        self._tensor = tensor
        self._devices = list(dict.fromkeys(devices))

    def __getitem__(self, device: Device) -> Tensor:
        return connected(self._tensor, transfer(self._tensor.detach(), device))

    def __contains__(self, device: object) -> bool:
        return as_device(device) in self._devices

    def __iter__(self) -> Iterator[torch.device]:
        return iter(self._devices)

    def __len__(self) -> int:
        return len(self._devices)
