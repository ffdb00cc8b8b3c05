"""Holding back the hooks on a leaf's gradient. torch can only add and remove them, by handles that the user holds."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

_Hooks = dict[int, Callable[[Tensor], Tensor | None]]


class MutedHooks:
    """A leaf's hooks do nothing until they are given back."""

    def __init__(self, leaf: Tensor) -> None:
        self._leaf = leaf
        self._on_gradient = _muted(leaf._backward_hooks)
        self._on_accumulated = _muted(leaf._post_accumulate_grad_hooks)
        self._node_table = _accumulator_hooks(leaf) if _steps_in_backward(leaf) else None
        self._on_node = _muted(self._node_table)

    @staticmethod
    def has_any(leaf: Tensor) -> bool:
        return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks) or _steps_in_backward(leaf)

    def unmute_gradient_hooks(self) -> bool:
        """Those from `register_hook`. Returns whether there are any."""
        return bool(_unmuted(self._leaf._backward_hooks, self._on_gradient))

    def unmute(self) -> None:
        self.unmute_gradient_hooks()
        self._on_accumulated = _unmuted(self._leaf._post_accumulate_grad_hooks, self._on_accumulated)
        self._on_node = _unmuted(self._node_table, self._on_node)

    @torch.no_grad()
    def announce_accumulated(self) -> None:
        """Call those from `register_post_accumulate_grad_hook`, as autograd does once `.grad` is complete."""
        for hook in self._on_accumulated.values():
            hook(self._leaf)
        for hook in self._on_node.values():
            cast(Callable[..., object], hook)((), (self._leaf.grad,))


def _steps_in_backward(leaf: Tensor) -> bool:
    """torch's `_apply_optimizer_in_backward` hooks the autograd node that accumulates the leaf's gradient."""
    return "_in_backward_optimizers" in vars(leaf)


def _accumulator_hooks(leaf: Tensor) -> _Hooks | None:
    """Only a handle leads to the table of a node's hooks."""
    with torch.autograd.graph.get_gradient_edge(leaf).node.register_hook(_do_nothing) as handle:
        return handle.hooks_dict_ref()


def _muted(table: _Hooks | None) -> _Hooks:
    hooks = dict(table or {})
    if table:
        table.update(dict.fromkeys(hooks, _do_nothing))
    return hooks


def _unmuted(table: _Hooks | None, hooks: _Hooks) -> _Hooks:
    """Those that the user has not removed meanwhile."""
    kept = {key: hook for key, hook in hooks.items() if table and key in table}
    if table:
        table.update(kept)
    return kept


def _do_nothing(*_: object) -> None:
    return None
