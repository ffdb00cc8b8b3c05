"""Finding sparse attention, which picks the top tokens."""

from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class TopK(TorchFunctionMode):
    """Notes how many values each top-k chooses among, and how many it picks."""

    def __init__(self) -> None:
        super().__init__()
        self.picks: set[tuple[int, int]] = set()

    @property
    def sizes(self) -> set[int]:
        return {size for size, _ in self.picks}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk) and args:
            x, axis = args[0], kwargs.get("dim", args[2] if len(args) > 2 else -1)
            k = kwargs["k"] if "k" in kwargs else args[1]
            assert isinstance(x, Tensor) and isinstance(axis, SupportsIndex) and isinstance(k, SupportsIndex)
            self.picks.add((x.shape[axis], k.__index__()))
        return func(*args, **kwargs)
