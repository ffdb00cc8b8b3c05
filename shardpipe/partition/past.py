"""The cache through which a micro-batch attends to the keys and values of earlier ones."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

KeysValues = Mapping[int, tuple[Tensor, Tensor]]  # By layer; each [rows or 1, heads, tokens, head size].


class Past(Cache):
    """Read-only, so that a recomputed block sees what it saw the first time.

    It is told its length: a stock cache reads that from layer 0, which later stages never fill.
    """

    def __init__(self, length: int = 0, earlier: Sequence[KeysValues] = (), *, keep: bool = False) -> None:
        super().__init__(layers=[DynamicLayer()])
        self._length = length
        self._earlier = earlier
        self._keep = keep
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self) -> KeysValues:
        """This micro-batch's own keys and values, if `keep` was set. Recomputation adds none later."""
        kept, self._kept, self._keep = self._kept, {}, False
        return kept

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        if self._keep:
            self._kept[layer_idx] = (key_states, value_states)
        if not self._earlier:
            return key_states, value_states
        keys, values = zip(*(earlier[layer_idx] for earlier in self._earlier), strict=True)
        return joined(keys, key_states), joined(values, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0


def joined(earlier: Sequence[Tensor], own: Tensor) -> Tensor:
    return torch.cat([*(part.expand(len(own), *part.shape[1:]) for part in earlier), own], -2)
