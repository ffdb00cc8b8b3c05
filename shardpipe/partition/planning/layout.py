"""Cutting a batch into micro-batches. A position counts from the start of the prompt, with padding removed."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from shardpipe.kernels.sizes import rounded_size


@dataclass(frozen=True)
class Demand:
    """What a call needs, and what its layout may do."""

    lengths: tuple[int, ...]  # Positions to compute in each row; a row of 0 is left out.
    shared: int = 0  # Leading positions that are the same in all rows, computed once. Less than each length.
    head_positions: int = 0  # In all, where the loss needs the head.
    has_logits: bool = False  # The head runs at every position, unfused, as for `loss_fn`.
    backward: bool = True
    keeps_graph: bool = False  # One connected graph, so no activation is freed before the call ends.
    inputs_need_gradient: bool = True  # Otherwise backward stops at the first trained weight.
    input_bytes: int = 0  # A copy of `inputs_embeds`, on the first stage throughout.
    input_gradient_bytes: int = 0  # Their gradient, there from the end of the first backward.
    may_chunk: bool = False
    may_lend: bool = False  # The first stage has the head's weight too, as its embedding, and can run the head.
    may_pad: bool = True  # Otherwise only rows of equal length go together.
    pack_limit: int = 0  # Rows may be laid end to end, in up to this many slots with the shared positions.
    round_up_to: int = 0  # Widths are rounded up to a few sizes, but not past this.

    @cached_property
    def own_tokens(self) -> int:
        """Those that are not shared, without padding."""
        return sum(length - self.shared for length in self.lengths if length)


@dataclass(frozen=True)
class MicroBatch:
    """Positions `start` to `stop` of some rows; or a pack, which is one row of `stop - start` slots."""

    rows: tuple[int, ...]  # Empty for positions that all rows share: those are computed as one row.
    start: int
    stop: int
    reads: tuple[int, ...] = ()  # The micro-batches that hold the positions before `start`, in order.
    is_read: bool = False
    late_head: bool = False  # The head runs just before this micro-batch's backward, not in its forward.
    lent_head: bool = False  # The head runs on the first stage, while the last gets on with other micro-batches.
    packed: tuple[int, ...] = ()  # In a pack, the slots of the positions that its rows share, and then of each row.

    @property
    def shape(self) -> tuple[int, int]:
        return 1 if self.packed else max(len(self.rows), 1), self.stop - self.start


@dataclass(frozen=True)
class Layout:
    micro_batches: tuple[MicroBatch, ...]  # In forward order.
    lookahead: int = 0  # Forwards that stages before the last run beyond 1F1B's, trading memory for idle time.
    recompute: bool = False  # Though it was not asked for: a row is too long for the budgets without it.


def rounded_width(width: int, limit: int) -> int:
    return max(width, min(rounded_size(width), limit))


def group_rows(demand: Demand, *, max_rows: int | None = None, max_tokens: int | None = None) -> list[list[int]]:
    """Rows sorted by length, longest first, in groups within the limits. Tokens are counted with their padding."""
    order = sorted((row for row, length in enumerate(demand.lengths) if length), key=lambda row: -demand.lengths[row])
    groups: list[list[int]] = []
    for row in order:
        group = groups[-1] if groups else [row]
        longest = demand.lengths[group[0]]
        is_full = len(group) == max_rows or (max_tokens and (len(group) + 1) * (longest - demand.shared) > max_tokens)
        if not groups or is_full or (not demand.may_pad and demand.lengths[row] != longest):
            groups.append([])
        groups[-1].append(row)
    return groups


def tapered(groups: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """With a quarter split off the first and the last group: other stages wait while those fill and drain the line."""
    first, *middle, last = groups
    lead, tail = (len(first) + 2) // 4, len(last) - (len(last) + 2) // 4
    return [rows for rows in (first[:lead], first[lead:], *middle, last[:tail], last[tail:]) if rows]


def even_packs(demand: Demand, count: int) -> list[list[int]]:
    """`count` groups with about as many tokens each, without padding: each row, longest first, joins the smallest."""
    groups: list[tuple[int, int, list[int]]] = [(0, i, []) for i in range(count)]
    for (row,) in group_rows(demand, max_rows=1):
        tokens, i, rows = groups[0]
        rows.append(row)
        heapq.heapreplace(groups, (tokens + demand.lengths[row] - demand.shared, i, rows))
    return [rows for _, _, rows in sorted(groups, reverse=True) if rows]


def pack(demand: Demand, rows: Sequence[int], reads: tuple[int, ...]) -> MicroBatch:
    """A pack that reads nothing holds the shared positions itself."""
    start = demand.shared if reads else 0
    widths = [demand.shared - start, *(demand.lengths[row] - demand.shared for row in rows)]
    widths[-1] += rounded_width(sum(widths), min(demand.round_up_to, demand.pack_limit) - start) - sum(widths)
    return MicroBatch(tuple(rows), start, start + sum(widths), reads, packed=tuple(widths))


def lay_out(
    demand: Demand,
    groups: Sequence[Sequence[int]],
    chunk_starts: Callable[[int, int], Sequence[int]] = lambda start, stop: [start],
) -> tuple[MicroBatch, ...]:
    """Micro-batches for the shared positions, then for each group; `chunk_starts` cuts a span into chunks."""
    result: list[MicroBatch] = []

    def add_chain(rows: Sequence[int], start: int, stop: int, reads: tuple[int, ...]) -> tuple[int, ...]:
        for chunk_start, chunk_stop in pairwise([*chunk_starts(start, stop), stop]):
            result.append(MicroBatch(tuple(rows), chunk_start, chunk_stop, reads, is_read=True))
            reads = (*reads, len(result) - 1)
        return reads

    shared = add_chain((), 0, demand.shared, ()) if demand.shared else ()
    for rows in groups:
        width = max(demand.lengths[row] for row in rows) - demand.shared
        add_chain(rows, demand.shared, demand.shared + rounded_width(width, demand.round_up_to - demand.shared), shared)
        result[-1] = replace(result[-1], is_read=False)
    return tuple(result)
