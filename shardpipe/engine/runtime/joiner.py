"""Putting the pieces that forwards give back into the caller's rows and columns: logits, losses and observed values.

A *place* is an index into a result whose leading axes are flattened, and a *slot* is one into a piece.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional

from shardpipe.compat.transforms import active_transform
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.transfer import arrive

_Part = TypeVar("_Part")


class Placing(NamedTuple):
    """Which positions of which rows a piece holds."""

    rows: np.ndarray
    start: int
    table: np.ndarray  # [rows, positions from `start` on]: the slot, or -1.

    def find(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places that this piece fills, and the slot for each. `wanted` is [all rows, positions]: a place or -1."""
        here = wanted[self.rows, self.start : self.start + self.table.shape[1]]
        slots = self.table[:, : here.shape[1]]
        is_found = (here >= 0) & (slots >= 0)
        return here[is_found], slots[is_found]


class Joiner:
    """A tensor with the leading axes `shape`, which arrives in parts, and is 0 wherever none does.

    With a `device`, the parts wait where they are until it is read. Otherwise each is written at once, beside the
    first, and no place may come twice.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device | None = None) -> None:
        self._shape, self._device = shape, device
        self._waiting: list[tuple[np.ndarray, Tensor]] = []
        self._whole: Tensor | None = None

    def add(self, places: np.ndarray, values: Tensor, slots: np.ndarray | None = None) -> None:
        """`slots` gives each place's row of `values`, unless they are in step."""
        if slots is not None:
            # All at once, a copy of shared tokens for each row would be as large as the result.
            for start in range(0, max(len(slots), 1), max(len(values), 1)):
                part = slice(start, start + len(values))
                self.add(places[part], picked(values, slots[part]))
        elif self._device is not None:
            self._waiting.append((places, values))
        else:
            whole = values.new_zeros(*self._shape, *values.shape[1:]) if self._whole is None else self._whole
            if active_transform():
                self._whole = whole.index_put(self._index(places, whole.device), values)
            else:
                self._whole = _Write.apply(whole, upload(places, whole.device), values)

    def adopt(self, places: np.ndarray, values: Tensor, slots: np.ndarray) -> None:
        """`add`, for `values` that nothing else will change. If they are the whole result, they are not copied."""
        size = math.prod(self._shape)
        if self._whole is not None or self._device is not None or len(values) != size or (places != slots).any():
            self.add(places, values, slots)
            return
        if len(places) < size:
            is_absent = ~np.isin(np.arange(size), places).reshape(-1, *[1] * (values.ndim - 1))
            values = values.masked_fill(upload(is_absent, values.device), 0)
        self._whole = values.unflatten(0, self._shape)

    def whole(self) -> Tensor:
        if self._device is None:
            assert self._whole is not None
            return self._whole
        parts = self._waiting or [(np.empty(0, dtype=np.int64), torch.zeros(0, device=self._device))]
        first = parts[0][1]
        # It may be read in other modes than it was made in. Under a transform, `requires_grad` does not tell those.
        is_on_graph = torch.is_grad_enabled() if active_transform() else any(x.requires_grad for _, x in parts)
        with torch.inference_mode(first.is_inference()), torch.set_grad_enabled(is_on_graph):
            return self._joined(
                [(places, arrive(x, self._device)) for places, x in parts] if first.ndim == 1 else parts
            )

    def _joined(self, parts: list[tuple[np.ndarray, Tensor]]) -> Tensor:
        assert self._device is not None
        places, first = np.concatenate([places for places, _ in parts]), parts[0][1]
        if all(x.device == self._device for _, x in parts):
            if np.array_equal(places, np.arange(math.prod(self._shape))) and len(self._shape) == 1:
                return torch.cat([x for _, x in parts])
            if first.ndim == 1 and len(np.unique(places)) == len(places):  # Many small writes would take longer.
                parts = [(places, torch.cat([x for _, x in parts]))]
        whole = first.new_zeros(*self._shape, *first.shape[1:], device=self._device)
        write = Tensor.index_put if active_transform() else Tensor.index_put_
        for places, x in parts:
            whole = write(whole, self._index(places, self._device), arrive(x, self._device))
        return whole

    def _index(self, places: np.ndarray, device: torch.device) -> tuple[Tensor, ...]:
        return upload(np.stack(np.unravel_index(places, self._shape)), device).unbind()


def picked(values: Tensor, slots: np.ndarray) -> Tensor:
    """By `embedding`, whose backward sums a slot's gradients in a fixed order."""
    rows = functional.embedding(upload(slots, values.device), values.reshape(len(values), math.prod(values.shape[1:])))
    return rows.view(len(slots), *values.shape[1:])


class _Context(FunctionCtx):
    places: Tensor
    shape: torch.Size


class _Write(torch.autograd.Function):
    """`index_copy_` into places that held nothing, so backward need not copy the whole gradient to clear them."""

    @staticmethod
    def forward(ctx: _Context, whole: Tensor, places: Tensor, values: Tensor) -> Tensor:
        ctx.places, ctx.shape = places, values.shape[1:]
        ctx.mark_dirty(whole)
        ctx.set_materialize_grads(False)
        whole.view(-1, *ctx.shape).index_copy_(0, places, values)
        return whole

    @staticmethod
    def backward(ctx: _Context, grad: Tensor | None) -> tuple[Tensor | None, None, Tensor | None]:
        return grad, None, None if grad is None else grad.reshape(-1, *ctx.shape).index_select(0, ctx.places)


class PendingRows(Generic[_Part]):
    """Holds the parts of rows, in whatever order they come, until a row is whole, and so is its group."""

    def __init__(self, sizes: np.ndarray, groups: np.ndarray | None = None) -> None:
        """`sizes` is what each row's parts add up to. `groups` are counted from 0."""
        self._groups = np.arange(len(sizes)) if groups is None else groups
        self._members = None if groups is None else rows_by_group(groups)
        self._sizes = np.bincount(self._groups, sizes).astype(np.int64)
        self._missing = self._sizes.copy()
        self._held: list[tuple[_Part, set[int]]] = []  # Each with the rows that still need it.

    def add(
        self, part: _Part, rows: np.ndarray, sizes: np.ndarray, most_rows: int
    ) -> Iterator[tuple[np.ndarray, list[_Part]]]:
        """The rows that are whole now, in batches of whole groups, each with the parts that hold it."""
        groups = self._groups[rows]
        np.subtract.at(self._missing, groups, sizes)
        done = np.unique(groups[self._missing[groups] == 0])
        self._missing[done] = self._sizes[done]  # A second backward through the same graph starts again.
        self._held.append((part, set(rows.tolist())))
        members = ([group] if self._members is None else self._members[group] for group in done.tolist())
        for some in whole_groups(members, most_rows):
            holding = [(each, waiting) for each, waiting in self._held if not waiting.isdisjoint(some)]
            for _, waiting in holding:
                waiting.difference_update(some)
            yield np.array(some), [each for each, _ in holding]
        self._held = [each for each in self._held if each[1]]

    def replace(self, part: _Part, make: Callable[[], _Part]) -> None:
        """If the latest `part` is still held, hold `make()` in its place."""
        if self._held and self._held[-1][0] is part:
            self._held[-1] = make(), self._held[-1][1]


def rows_by_group(groups: np.ndarray) -> list[list[int]]:
    """For groups that are counted from 0."""
    result: list[list[int]] = [[] for _ in range(groups.max() + 1)]
    for row, group in enumerate(groups.tolist()):
        result[group].append(row)
    return result


def whole_groups(groups: Iterable[list[int]], most_rows: int) -> list[list[int]]:
    """Batches of rows, each of as many groups as fit, and at least one."""
    batches: list[list[int]] = []
    for rows in groups:
        if not batches or len(batches[-1]) + len(rows) > most_rows:
            batches.append([])
        batches[-1] += rows
    return batches
