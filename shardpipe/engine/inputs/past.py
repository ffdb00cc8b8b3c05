"""Tokens that come before every row and are not computed again: a kept prefix, or the keys of PEFT's prefix tuning."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache

from shardpipe.partition.model.stage_cache import Entry, Held, State


class Past(NamedTuple):
    """A prefix's last token is not in `state`. Each call computes it, so that it can predict a row's first label."""

    state: State
    length: int  # Of the tokens in `state`.
    last: Tensor | None = None  # [1, hidden]: that token's embedding.
    ids: Sequence[int] = ()  # Of all its tokens, if it has any.

    @classmethod
    def of_cache(cls, cache: Cache, length: int) -> "Past":
        """From the first row of a cache of `length` tokens. A layer with a window holds only the last of them."""
        state = {
            Entry(held, i): functional.pad(x[:1], (0, 0, length - x.shape[2], 0))
            for i, layer in enumerate(cache.layers)
            for held, x in ((Held.KEYS, getattr(layer, "keys", None)), (Held.VALUES, getattr(layer, "values", None)))
            if x is not None and x.ndim == 4
        }
        return cls(state, length)

    @property
    def needs_gradient(self) -> bool:
        tensors = [*self.state.values(), self.last]
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)

    def states(self, entries: Iterable[Entry], bring: Callable[[Tensor], Tensor]) -> list[dict[Entry, Tensor]]:
        """What one virtual stage goes on from: one state, or none."""
        return [{entry: bring(self.state[entry]) for entry in entries if entry in self.state}] if self.length else []


def in_dtype(entry: Entry, x: Tensor, dtype: torch.dtype) -> Tensor:
    """A prefix may be trained in a finer dtype than the model's. Recurrent layers keep their state in one anyway."""
    return x.to(dtype) if x.is_floating_point() and entry.held is not Held.RECURRENT else x
