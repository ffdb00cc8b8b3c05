"""The cache through which a micro-batch goes on from earlier ones: their keys and values, and recurrent state."""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicLayer

from shardpipe.kernels.prefix_attention import joined
from shardpipe.partition.model.in_place import InPlace


class Held(Enum):
    """Keys and values are those of one micro-batch's tokens. Each of the others stands for all tokens so far."""

    KEYS = auto()
    VALUES = auto()
    CONVOLVED = auto()  # A convolution's last inputs.
    RECURRENT = auto()
    COMPRESSED = auto()  # Sparse attention's index.
    TAIL = auto()  # The tokens that do not yet fill an entry of that index.
    OBSERVED = auto()  # Not the model's: a module's values, which an intervention on later tokens reads.

    @property
    def is_by_token(self) -> bool:
        return self in (Held.KEYS, Held.VALUES)


def least_width(held: Collection[Held]) -> int:
    """Of a micro-batch that reads others. Recurrent layers' one-token kernels have no backward."""
    return 2 if Held.RECURRENT in held else 1


class Entry(NamedTuple):
    held: Held
    layer: int
    which: int | str = 0  # Some layers have several of a kind.


State = Mapping[Entry, Tensor]  # What one micro-batch leaves. The first axis has its lines.


class StageCache(Cache):
    """Read-only, so that gradients pass through it, and a recomputed block sees what it saw the first time.

    It is told its length: a stock cache reads that from layer 0, which later stages never fill. Earlier states of one
    line are repeated to `lines`. With `in_place`, keys and values are given as lazy tensors.
    """

    suits_compiled_blocks = True

    def __init__(
        self,
        length: int = 0,
        earlier: Sequence[State] = (),
        lines: int = 1,
        *,
        keep: bool = False,
        in_place: InPlace | None = None,
    ) -> None:
        super().__init__(layers=[DynamicLayer()])
        self._length, self._earlier, self._lines, self._keep = length, earlier, lines, keep
        self._kept: dict[Entry, Tensor] = {}
        self.in_place = in_place

    def take(self) -> State:
        """This micro-batch's own state, if `keep` was set. Recomputation adds none later."""
        kept, self._kept, self._keep = self._kept, {}, False
        return kept

    def run_compiled(self, layer: int, run: Callable[["StageCache"], object]) -> object:
        """`run(cache)`, where `cache` stands for this one in a compiled block. One graph then serves every block."""
        cache = _BlockCache(self)

        def entries(call: int) -> tuple[Entry, Entry]:
            return Entry(Held.KEYS, layer, call), Entry(Held.VALUES, layer, call)

        while self._earlier and (pair := entries(len(cache.earlier_pairs)))[0] in self._earlier[0]:
            parts = ([state[entry] for state in self._earlier] for entry in pair)
            cache.earlier_pairs.append([joined(each[:-1], each[-1]) for each in parts])
        output = run(cache)
        for call, tensors in enumerate(cache.pairs):
            for entry, x in zip(entries(call), tensors, strict=True):
                self._put(entry, x)
        return output

    def _put(self, entry: Entry, x: Tensor) -> None:
        if self._keep:
            self._kept[entry] = x

    def _joined(self, entry: Entry, own: Tensor) -> Tensor:
        earlier = self._earlier_parts(entry, own)
        return joined(earlier, own) if self.in_place is None else self.in_place.keys(earlier, own)

    def _earlier_parts(self, entry: Entry, own: Tensor) -> list[Tensor]:
        return [state[entry] for state in self._earlier]

    def _latest(self, entry: Entry) -> Tensor | None:
        x = self._earlier[-1].get(entry) if self._earlier else None
        return x if x is None else x.expand(self._lines, *x.shape[1:])

    def _earlier_index(self, entry: Entry, like: Tensor) -> Tensor | None:
        return self._latest(entry)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        if not self._keep and not self._earlier and self.in_place is None:
            return key_states, value_states
        keys, values = Entry(Held.KEYS, layer_idx), Entry(Held.VALUES, layer_idx)
        self._put(keys, key_states)
        self._put(values, value_states)
        return self._joined(keys, key_states), self._joined(values, value_states)

    def is_recording_past(self, layer_idx: int) -> bool:
        """This keeps convolutions off their one-token kernel, which writes in place."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self._length > 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._latest(Entry(Held.CONVOLVED, layer_idx, state_idx))

    def update_conv_state(
        self,
        conv_states: Tensor,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **_kwargs: object,
    ) -> Tensor:
        earlier = self.get_conv_state(layer_idx, state_idx)
        inputs = conv_states if earlier is None else torch.cat([earlier, conv_states], -1)
        if self._keep:
            self._put(Entry(Held.CONVOLVED, layer_idx, state_idx), inputs[..., -(conv_kernel_size or 0) :].clone())
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        state = self._latest(Entry(Held.RECURRENT, layer_idx, state_idx))
        return state if state is None or state.device.type == "cpu" else state.contiguous()  # For fused kernels.

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_kwargs: object
    ) -> Tensor:
        self._put(Entry(Held.RECURRENT, layer_idx, state_idx), recurrent_states)
        return recurrent_states

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        return self._latest(Entry(Held.TAIL, layer_idx, name))

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """transformers' own layer does the work, on a copy."""
        layer, entry = cache_utils.DynamicCompressedLayer(), Entry(Held.COMPRESSED, layer_idx, name)
        if (earlier := self._earlier_index(entry, states)) is not None:
            layer.compressed_states[name] = earlier.clone()
        index = layer.update_compressed_states(states, attention_mask, query_length, group_size, name)
        self._put(entry, index)
        if tail is not None:
            self._put(Entry(Held.TAIL, layer_idx, name), tail)
        return index


class _BlockCache(StageCache):
    """Tells a block's keys and values by the order of its calls. Reading `layer_idx` would make each layer a graph."""

    def __init__(self, whole: StageCache) -> None:
        self.__dict__ = dict(vars(whole))  # Other kinds of state go straight to `whole`.
        self.earlier_pairs: list[list[Tensor]] = []
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        earlier = self.earlier_pairs[len(self.pairs)] if self.earlier_pairs else []
        self.pairs.append((key_states, value_states))
        return joined(earlier[:1], key_states), joined(earlier[1:], value_states)
