"""A cache that is made when it is first used, and then becomes the model's own kind of cache."""

from collections.abc import Callable

from transformers import Cache, DynamicCache


class LateCache(DynamicCache):
    def __init__(self, make: Callable[[], Cache]) -> None:
        object.__setattr__(self, "_make", make)

    def __getattribute__(self, name: str) -> object:
        if name == "__class__":  # `isinstance` asks for it.
            return LateCache
        real = object.__getattribute__(self, "_make")()
        self.__class__, self.__dict__ = type(real), vars(real)
        return getattr(self, name)

    def __repr__(self) -> str:
        return "<a cache that is computed when it is first used>"
