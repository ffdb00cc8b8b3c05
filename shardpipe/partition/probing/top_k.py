"""Finding sparse attention, which picks the top tokens."""

from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class TopK(TorchFunctionMode):
    """Notes how many values each top-k chooses among."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[int] = set()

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
            assert isinstance(x, Tensor) and isinstance(axis, SupportsIndex)
            self.sizes.add(x.shape[axis])
        return func(*args, **kwargs)
