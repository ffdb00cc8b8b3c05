"""Holding back the hooks on a leaf's gradient. torch can only add and remove them, by handles that the user holds."""

from collections.abc import Callable

import torch
from torch import Tensor

_Hooks = dict[int, Callable[[Tensor], Tensor | None]]


class MutedHooks:
    """A leaf's hooks do nothing until they are given back."""

    def __init__(self, leaf: Tensor) -> None:
        self._leaf = leaf
        self._on_gradient = _muted(leaf._backward_hooks)
        self._on_accumulated = _muted(leaf._post_accumulate_grad_hooks)

    @staticmethod
    def has_any(leaf: Tensor) -> bool:
        return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)

    def unmute_gradient_hooks(self) -> bool:
        """Those from `register_hook`. Returns whether there are any."""
        return bool(_unmuted(self._leaf._backward_hooks, self._on_gradient))

    def unmute(self) -> None:
        self.unmute_gradient_hooks()
        self._on_accumulated = _unmuted(self._leaf._post_accumulate_grad_hooks, self._on_accumulated)

    @torch.no_grad()
    def announce_accumulated(self) -> None:
        """Call those from `register_post_accumulate_grad_hook`, as autograd does once `.grad` is complete."""
        for hook in self._on_accumulated.values():
            hook(self._leaf)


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


def _do_nothing(_: Tensor) -> None:
    return None
