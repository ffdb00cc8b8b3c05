"""Giving a module another forward while it stays an instance of its class, by which transformers and PEFT know it."""

from functools import cache

from torch import nn


class Mixin(nn.Module):
    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickle cannot find a class that `mix_in` made."""
        return _blank, type(self).__bases__, self.__getstate__()


def mix_in(module: nn.Module, mixin: type) -> None:
    stock: type = type(module)
    module.__class__ = _mixed(mixin, stock)


@cache
def _mixed(mixin: type, stock: type) -> type[nn.Module]:
    return type(stock.__name__, (mixin, stock), {"__module__": mixin.__module__})


def _blank(mixin: type, stock: type) -> nn.Module:
    return object.__new__(_mixed(mixin, stock))
