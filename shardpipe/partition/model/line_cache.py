"""The stage cache of `generate`: contexts that lines share are held once, and each line appends to its own tokens.

To the model, the lines are a batch that is padded on the left. Where attention is `sdpa` it gets lazy keys, and the
decoding kernel reads shared ones in place. Any other attention gets a copy of each line's, one layer at a time.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardpipe.kernels.decoding_attention import Reading, as_bias, decoding_attention
from shardpipe.partition.layout.cache_layout import CacheLayout, NodeStack
from shardpipe.partition.model.in_place import InPlace
from shardpipe.partition.model.stage import Move
from shardpipe.partition.model.stage_cache import Entry, StageCache

_LEAST_ROOM, _ROOM_SHARE = 16, 0.125  # What a line's own buffer grows by, in tokens and as a share of its size.


class Contexts(NamedTuple):
    """Where each line's context is among the forwards that computed it. Slots count on through the forwards."""

    slots: np.ndarray  # [rows, positions]
    ends: np.ndarray  # [rows, 2]: the forward that has the row's last token, and the row's line in that forward.
    rows: np.ndarray  # For each line.


class Lines:
    """Some lines of a layout, which take their steps together, with their state on each virtual stage."""

    def __init__(self, layout: CacheLayout, lines: np.ndarray, move: Move, most_steps: int) -> None:
        self.layout, self.lines, self._move, self._most_steps = layout, lines, move, most_steps
        self.steps = 0  # Done so far.
        self.shared: dict[int, dict[Entry, Tensor]] = {}  # [heads, slots, features]
        self.own: dict[int, dict[Entry, Tensor]] = defaultdict(dict)  # Keys and values have room for later tokens.
        self._forget()

    def _forget(self) -> None:
        """What depends on which lines there are."""
        layout, lines, move = self.layout, self.lines, self._move
        self.lengths = layout.lengths[lines]
        self._width = max(self.lengths.max(), layout.own_width)
        self.stacks = [stack for stack in layout.stacks if stack.counts[lines].any()]
        slots = cache(partial(layout.shared_slots, lines))
        self.shared_slots = cache(lambda device: move(torch.from_numpy(slots()), device))
        self.readings: dict[object, list[Reading]] = {}

    @property
    def columns(self) -> int:
        """That the model takes the cache to have."""
        return int(self._width) + self.steps

    @property
    def is_padded(self) -> bool:
        return bool(self.lengths.min() < self._width)

    def upload(self, x: np.ndarray, device: torch.device) -> Tensor:
        return self._move(torch.from_numpy(np.ascontiguousarray(x)), device)

    def placing(self, first_position: int | None, keywords: frozenset[str], device: torch.device) -> dict[str, Tensor]:
        """The mask and positions for the next step, where the model's defaults would be wrong."""
        placing, lengths = {}, self.lengths[:, None] + self.steps
        if self.is_padded:
            placing["attention_mask"] = self.upload(np.arange(self.columns, -1, -1) <= lengths, device).long()
        if "position_ids" in keywords and (self.is_padded or first_position is not None):
            placing["position_ids"] = self.upload(lengths + (first_position or 0), device)
        return placing

    def stage_cache(self, virtual_stage: int, *, in_place: bool, window: float) -> StageCache:
        """For the next step. The model's own attention does as well on lines that need no mask and share nothing."""
        gains = bool(self.stacks) or self.is_padded or self.columns >= window
        return _LineCache(self, virtual_stage, _Decoding(self) if in_place and gains else None)

    def select(self, index: np.ndarray) -> None:
        """Keep these lines, by their places. Only their own state moves."""
        on = cache(partial(self.upload, index))
        for state in self.own.values():
            for entry, x in state.items():
                state[entry] = x.index_select(0, on(x.device))
        if len(index) < len(self.lines):  # Beams only change places among lines that have one context.
            self.lines = self.lines[index]
            self._forget()

    def clear(self) -> None:
        for state in (*self.shared.values(), *self.own.values()):
            state.clear()

    def appended(self, state: dict[Entry, Tensor], entry: Entry, new: Tensor) -> Tensor:
        """All of the lines' own keys or values, once `new` is written after the others."""
        held, used = state[entry], self.layout.own_width + self.steps
        if held.shape[-2] == used:
            room = max(min(max(_LEAST_ROOM, int(used * _ROOM_SHARE)), self._most_steps - self.steps), 1)
            held = state[entry] = torch.cat([held, held.new_empty(*held.shape[:-2], room, held.shape[-1])], -2)
        held.narrow(-2, used, 1).copy_(new)
        return held.narrow(-2, 0, used + 1)


def fill(groups: Sequence[Lines], virtual_stage: int, states: Sequence[dict[Entry, Tensor]], found: Contexts) -> None:
    """Move what the contexts' forwards left on a virtual stage into the lines' cache, one entry at a time."""
    layout, upload, shared = groups[0].layout, groups[0].upload, dict[Entry, Tensor]()
    tables = [found.slots[found.rows[layout.held[0]], layout.held[1]]]
    tables += [found.slots[found.rows[each.lines, None], layout.own_positions(each.lines)] for each in groups]
    on = cache(lambda i, device: upload(tables[i].ravel(), device))
    for entry in dict.fromkeys(entry for state in states for entry in state):
        parts = [state.pop(entry, None) for state in states]
        if entry.held.is_by_token:
            slots = torch.cat([x.movedim(0, -3).flatten(-3, -2) for x in parts if x is not None], -2)
            shared[entry], *own = (slots.index_select(-2, on(i, slots.device)) for i in range(len(tables)))
            own = [
                x.unflatten(-2, each.shape).movedim(-3, 0).contiguous() for x, each in zip(own, tables[1:], strict=True)
            ]
        else:
            own = [_at_ends(parts, found.ends[found.rows[each.lines]]) for each in groups]
        for each, x in zip(groups, own, strict=True):
            each.own[virtual_stage][entry] = x
    for each in groups:
        each.shared[virtual_stage] = shared


def _at_ends(parts: Sequence[Tensor | None], ends: np.ndarray) -> Tensor:
    """A context that is shorter than a convolution has left fewer inputs, before which the convolution sees 0."""
    states = [x[line] for forward, line in ends.tolist() if (x := parts[forward]) is not None]
    width = max(x.shape[-1] for x in states)
    return torch.stack([x if x.shape[-1] == width else functional.pad(x, (width - x.shape[-1], 0)) for x in states])


class _Decoding(InPlace):
    """One step's use of the decoding kernel. The parts of its lazy keys are the shared ones and the lines' own."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(kernel=_Attention(lines), knows_padding=True)
        self._lines = lines

    def keys(self, earlier: Sequence[Tensor], own: Tensor) -> Tensor:
        return self.lazy([*earlier, own], self._lines.columns + 1, partial(_by_line, self._lines), width=1)


class _Attention:
    """The decoding kernel, with what it needs worked out once for all layers of one step."""

    def __init__(self, lines: Lines) -> None:
        self._lines, self._own_bias = lines, cache(partial(_own_bias, lines))
        self._windowed: dict[object, list[Reading]] = {}  # A window moves on with each step.

    def __call__(
        self, query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], window: int | None, scale: float
    ) -> Tensor:
        lines, (key, value) = self._lines, (x[1][:, :, -(window or 0) :] for x in (keys, values))
        form = query.device, query.dtype, query.shape[1] // key.shape[1], window
        known = lines.readings if window is None else self._windowed
        if form not in known:
            known[form] = [found for stack in lines.stacks if (found := _reading(lines, stack, *form))]
        bias = self._own_bias(key.shape[2], query.device, query.dtype)
        return decoding_attention(query, (key, value), bias, (keys[0], values[0]), known[form], scale)


def _own_bias(lines: Lines, width: int, device: torch.device, dtype: torch.dtype) -> Tensor | None:
    is_seen = np.arange(width - 1, -1, -1) <= lines.lengths[:, None] + lines.steps
    return None if is_seen.all() else as_bias(lines.upload(is_seen[:, None, None], device), dtype)


def _reading(
    lines: Lines, stack: NodeStack, device: torch.device, dtype: torch.dtype, heads: int, window: int | None
) -> Reading | None:
    """None if the window has left the stack behind. `heads` is how many of a line's read each head of keys."""
    highs = stack.counts[lines.lines]
    lows = (
        np.zeros_like(highs) if window is None else lines.lengths + lines.steps + 1 - window - stack.starts[lines.lines]
    )
    readers = np.flatnonzero(highs > lows.clip(0))
    if not len(readers):
        return None
    nodes = stack.nodes[lines.lines[readers]]
    first, nodes = stack.first + nodes[0] * stack.width, nodes - nodes[0]
    leaders = np.searchsorted(nodes, nodes)
    ranks = np.arange(len(nodes)) - leaders
    seated = np.full((nodes[-1] + 1, ranks.max() + 1), readers[0])
    seated[nodes] = readers[leaders, None]  # A spare seat has a line of the same node.
    seated[nodes, ranks] = readers
    bounds, bias = np.stack([lows.clip(0)[seated], highs[seated]]), None
    if bounds[0].any() or (bounds[1] < stack.width).any():
        bounds = bounds[..., :1] if (bounds == bounds[..., :1]).all() else bounds.repeat(heads, 2)
        (low, high), offsets = (
            lines.upload(bounds[:, :, None, :, None], device),
            torch.arange(stack.width, device=device),
        )
        bias = as_bias((offsets >= low) & (offsets < high), dtype)
    reading = Reading(slice(first, first + len(seated) * stack.width), len(seated), bias)
    if seated.size == len(readers) == len(lines.lines):
        return reading
    indices = seated.ravel(), readers, nodes * seated.shape[1] + ranks
    return Reading(*reading[:3], *(lines.upload(x, device) for x in indices))


def _by_line(lines: Lines, parts: Sequence[Tensor]) -> Tensor:
    """A copy of each line's keys or values. Padding is 0: a mask would not hide another row's NaN."""
    shared, own = parts
    if not lines.stacks:
        return own
    slots = lines.shared_slots(own.device)
    earlier = shared.index_select(-2, slots.flatten().clamp(min=0)).unflatten(-2, slots.shape)
    earlier = earlier.masked_fill_(slots[..., None] < 0, 0) if lines.is_padded else earlier
    return torch.cat([earlier.movedim(-3, 0), own], -2)


class _LineCache(StageCache):
    """For one step. Unlike its base, it changes the lines' state in place."""

    suits_compiled_blocks = False  # Each layer would be a graph, and torch would have none left for other calls.

    def __init__(self, lines: Lines, virtual_stage: int, in_place: InPlace | None) -> None:
        self._all, self._shared, self._own = lines, lines.shared[virtual_stage], lines.own[virtual_stage]
        super().__init__(lines.columns, [self._own], len(lines.lines), keep=True, in_place=in_place)

    def _put(self, entry: Entry, x: Tensor) -> None:
        if not entry.held.is_by_token:
            self._own[entry] = x

    @torch.compiler.disable
    def _joined(self, entry: Entry, own: Tensor) -> Tensor:
        shared, own = self._shared[entry], self._all.appended(self._own, entry, own)
        if self.in_place is None or own.ndim != 4:
            return _by_line(self._all, [shared, own])
        return self.in_place.keys([shared], own)
