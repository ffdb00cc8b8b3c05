"""What modules and configs hold at one moment: to see cheaply whether it has changed, and to go back to it."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from operator import is_
from typing import cast

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from shardpipe.compat.calls import HOOK_TABLES, drop_wrapper
from shardpipe.compat.copies import call_for

Container = dict[object, object] | list[object] | set[object]
_CONTAINERS = (dict, list, set)
_HOLDERS = (nn.Module, PreTrainedConfig, Cache)
_LEAVES = {bool, int, float, str, type(None), nn.Parameter, Tensor}


def _is_holder(value: object) -> bool:
    """A cache's layers have no one base class."""
    return isinstance(value, _HOLDERS) or type(value).__module__ == Cache.__module__


def containers_of(root: object) -> list[Container]:
    """The attribute dicts of `root` and of all modules, configs and caches below, and the containers in them."""
    found: dict[int, Container] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        container = cast(Container, vars(value) if not isinstance(value, _CONTAINERS) and _is_holder(value) else value)
        if isinstance(container, _CONTAINERS) and id(container) not in found:
            found[id(container)] = container
            pending += [item for item in _items(container) if type(item) not in _LEAVES]
    return list(found.values())


def _items(container: Container) -> Iterable[object]:
    return dict.values(container) if isinstance(container, dict) else container


class Watch:
    """Compares by identity, with no loop in Python: this is on every call's path."""

    def __init__(self, containers: list[Container]) -> None:
        self.containers = containers
        self._empty = [each for each in containers if not each]
        self._filled = [each for each in containers if each]
        self._sizes = list(map(len, self._filled))
        self._views = list(map(_items, self._filled))
        self.values = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._sizes:
            return False
        return all(map(is_, chain.from_iterable(self._views), self.values))


class Snapshot(Watch):
    def __init__(self, root: object) -> None:
        super().__init__(containers_of(root))
        self._root = root
        self._saved = {id(each): each.copy() for each in self._filled} | dict.fromkeys(map(id, self._empty))
        self._needed_gradient = {x: x.requires_grad for x in self.values if isinstance(x, nn.Parameter)}

    def is_current(self) -> bool:
        return super().is_current() and all(x.requires_grad == flag for x, flag in self._needed_gradient.items())

    def restored(self, swaps: Mapping[Tensor, Tensor] | None = None) -> object:
        """A copy of the root as it was. It shares all tensors but those in `swaps`."""
        return self._restored(self._root, {id(old): new for old, new in (swaps or {}).items()})

    def _restored(self, value: object, copies: dict[int, object]) -> object:
        if isinstance(value, nn.Parameter) and value.requires_grad != self._needed_gradient[value]:
            return value.detach().requires_grad_(self._needed_gradient[value])
        if id(value) in copies:
            return copies[id(value)]
        if _is_holder(value):
            copy = copies[id(value)] = object.__new__(type(value))
            vars(copy).update(self._restored(vars(value), copies))  # type: ignore[call-overload]
            if isinstance(value, nn.Module) and isinstance(copy, nn.Module):
                drop_wrapper(copy)
                for hooks in (vars(copy)[table] for table in HOOK_TABLES):
                    hooks.update({key: partial(call_for, value, hook) for key, hook in hooks.items()})
            return copy
        if not isinstance(value, _CONTAINERS):
            return value
        saved = self._saved[id(value)] or ()
        result = copies[id(value)] = value.copy()
        result.clear()
        if isinstance(result, dict):
            result.update({key: self._restored(item, copies) for key, item in dict(saved).items()})  # type: ignore[arg-type]
        elif isinstance(result, list):
            result += [self._restored(item, copies) for item in saved]
        else:
            result.update(saved)
        return result


def versions(values: Iterable[object]) -> dict[Tensor, int]:
    """How often each tensor has been written to in place."""
    return {x: x._version for x in values if isinstance(x, Tensor) and not x.is_inference()}
