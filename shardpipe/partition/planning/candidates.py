"""The layouts worth trying for a call, simulated and put in order: the fastest first, then ever smaller ones."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product

import numpy as np

from shardpipe.partition.planning.costs import Load
from shardpipe.partition.planning.forecast import Forecast
from shardpipe.partition.planning.layout import (
    Demand,
    Layout,
    MicroBatch,
    even_packs,
    group_rows,
    lay_out,
    pack,
    tapered,
)
from shardpipe.partition.planning.meter import FLOPS, SCORES, TERMS, TOKENS

_GAIN = 1.015  # What a layout must save to be preferred to one that is simpler or holds less.
_CHUNK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_LEAST_CHUNK_TOKENS = 16
# Refinements are tried for about this share of the call's own time, at a nominal cost for a layout and an action.
_SEARCH_SHARE, _LAYOUT_SECONDS, _ACTION_SECONDS = 0.01, 3e-4, 5e-6


def fixed_layout(demand: Demand, rows: int | None) -> Layout:
    return Layout(lay_out(demand, group_rows(demand, max_rows=rows)))


def best_layout(forecast: Forecast, demand: Demand) -> tuple[Layout, bool]:
    """The first layout that fits, or else the smallest; and whether it fits."""
    is_training = forecast.can_train()  # Otherwise the flags are only those that every new model has.
    for layout in layouts(forecast, demand):
        # One connected graph holds every activation, however the rows are grouped.
        if demand.keeps_graph or not forecast.excess_bytes(demand, layout, is_training):
            return layout, True
    return layout, False


def layouts(forecast: Forecast, demand: Demand) -> Iterator[Layout]:
    """The fastest layout, and then ones that hold less and less."""
    widths = sorted((length - demand.shared for length in demand.lengths if length), reverse=True)
    tokens, seconds = _group_tokens(forecast, demand, widths)
    yield from _fastest_first(forecast, demand, list(_fast_layouts(forecast, demand, widths, tokens, seconds)))

    while tokens >= 2 * widths[-1]:
        tokens = _even_tokens(widths, tokens * 3 // 4)
        yield Layout(lay_out(demand, group_rows(demand, max_tokens=tokens)))
    yield fixed_layout(demand, 1)
    chunk = widths[0] // 2
    while demand.may_chunk and not demand.backward and chunk >= _LEAST_CHUNK_TOKENS:  # Only keys and values are held.
        starts = partial(_chunk_starts, forecast, demand, chunk, chunk)
        yield Layout(lay_out(demand, group_rows(demand, max_rows=1), starts))
        chunk //= 2


def _fast_layouts(
    forecast: Forecast, demand: Demand, widths: Sequence[int], tokens: int, seconds: float
) -> Iterator[Layout]:
    """The first is the simplest: groups of `tokens`, which are expected to take `seconds`."""
    stages, groups = len(forecast.devices), group_rows(demand, max_tokens=tokens)
    shared_chunk = _chunk_tokens(forecast, demand, 0, [demand.shared])[0] if demand.shared else 0
    whole_rows = partial(lay_out, demand, chunk_starts=partial(_chunk_starts, forecast, demand, shared_chunk, math.inf))
    plain = whole_rows(groups)
    basic = [Layout(plain, lookahead) for lookahead in range(2 if len(groups) > stages > 1 else 1)]
    if demand.may_chunk and len(widths) < 3 * stages:
        chunk, chunked_seconds = _chunk_tokens(forecast, demand, demand.shared, widths)
        if chunk < widths[0] and chunked_seconds * _GAIN < seconds:
            starts = partial(_chunk_starts, forecast, demand, shared_chunk, chunk)
            basic += _chunked(forecast, demand, lay_out(demand, group_rows(demand, max_rows=1), starts))
    packs = _packs(forecast, demand, tuple(each for each in plain if not each.rows), len(groups))
    basic += [Layout(pieces, lookahead) for pieces in islice(packs, 1) for lookahead in range(min(len(pieces), 2))]
    yield from basic
    if forecast.can_overlap:
        others = chain(packs, map(whole_rows, _other_groups(forecast, demand, widths, groups)))
        tried = (layout.micro_batches for layout in basic if layout.lookahead == 0)
        refined = chain(
            (each for pieces in tried for each in _lending(forecast, demand, pieces)),
            (each for pieces in others for each in _orders(forecast, demand, pieces)),
        )
        trial_seconds = _LAYOUT_SECONDS + _ACTION_SECONDS * stages * len(plain)
        yield from islice(refined, int(_SEARCH_SHARE * seconds / trial_seconds))


def _packs(
    forecast: Forecast, demand: Demand, shared: tuple[MicroBatch, ...], groups: int
) -> Iterator[tuple[MicroBatch, ...]]:
    """Rows of different lengths as packs: the fewest that hold them, and then more, up to about `groups`."""
    lengths = set(demand.lengths) - {0}
    if len(lengths) == 1 or 2 * max(lengths) > demand.pack_limit:  # The probes vouch for rows of half the limit.
        return
    if demand.shared + demand.own_tokens <= min(forecast.most_tokens, demand.pack_limit):
        yield (pack(demand, even_packs(demand, 1)[0], ()),)
    fewest = -(-demand.own_tokens // min(forecast.most_tokens, demand.pack_limit - demand.shared))
    for count in dict.fromkeys(n for n in (fewest, (fewest + groups + 1) // 2, fewest + 1, groups) if n >= fewest):
        packs = [pack(demand, rows, tuple(range(len(shared)))) for rows in even_packs(demand, count)]
        if max(each.stop for each in packs) <= demand.pack_limit:
            yield (*shared, *packs)


def _other_groups(
    forecast: Forecast, demand: Demand, widths: Sequence[int], groups: Sequence[Sequence[int]]
) -> list[Sequence[Sequence[int]]]:
    """Larger groups pay for the weights less often, and can be afforded if those at the two ends are small."""
    larger = group_rows(demand, max_tokens=_even_tokens(widths, forecast.most_tokens))
    found: list[Sequence[Sequence[int]]] = [larger, *(tapered(each) for each in (larger, groups) if len(each) > 1)]
    return [each for i, each in enumerate(found) if each not in (groups, *found[:i])]


def _orders(forecast: Forecast, demand: Demand, pieces: tuple[MicroBatch, ...]) -> Iterator[Layout]:
    yield from (Layout(pieces, lookahead) for lookahead in range(3))
    yield from _lending(forecast, demand, pieces)


def _lending(forecast: Forecast, demand: Demand, pieces: tuple[MicroBatch, ...]) -> Iterator[Layout]:
    """Ways to lend the first stage enough heads, evenly spread, that it works as long as the last."""
    if not (demand.may_lend and forecast.can_lend):
        return
    lent = [replace(each, lent_head=bool(each.rows), late_head=False) for each in pieces]
    times = forecast.times(Load.of(forecast.costs, demand, lent)).total
    heads, blocks = times[2, :, 0], times[:2].sum((0, 1))
    if not heads.any() or (balancing := (blocks[-1] + heads.sum() - blocks[0]) / 2) <= 0:
        return
    choices = []
    for extra, phase in product((0, heads.max() / 2), (0.5, 0.8, 0.2)):  # The last stage also waits at both ends.
        marks = np.floor(heads.cumsum() * (balancing + extra) / heads.sum() / heads.max() + phase)
        choices.append(tuple((np.diff(marks, prepend=0) > 0).tolist()))
    for choice in filter(any, dict.fromkeys(choices)):
        marked = tuple(new if is_lent else old for old, new, is_lent in zip(pieces, lent, choice, strict=True))
        yield from (Layout(marked, lookahead) for lookahead in range(2))


def _fastest_first(forecast: Forecast, demand: Demand, candidates: list[Layout]) -> Iterator[Layout]:
    """The first candidate is the simplest. Those that do not gain on it are left out."""
    if len(candidates) > 1:
        distinct = dict.fromkeys(each.micro_batches for each in candidates)
        times = {each: forecast.times(Load.of(forecast.costs, demand, each)) for each in distinct}
        seconds = [forecast.outcome(demand, each, times[each.micro_batches]).seconds for each in candidates]
        order = sorted(range(1, len(candidates)), key=lambda i: seconds[i] * _GAIN ** (candidates[i].lookahead / 2))
        yield from (candidates[i] for i in order if seconds[i] * _GAIN < seconds[0])
    yield candidates[0]


def _count_groups(widths: Sequence[int], tokens: int) -> tuple[int, int]:
    """How many groups `group_rows` would make, and their tokens with padding."""
    count = padded = row = 0
    while row < len(widths):
        rows = min(max(tokens // widths[row], 1), len(widths) - row)
        count, padded, row = count + 1, padded + rows * widths[row], row + rows
    return count, padded


def _even_tokens(widths: Sequence[int], tokens: int) -> int:
    """The lowest limit that makes no more groups, so that the last is not a remnant."""
    count = _count_groups(widths, tokens)[0]
    return 1 + bisect_left(range(1, tokens), True, key=lambda limit: _count_groups(widths, limit)[0] <= count)


def _group_tokens(forecast: Forecast, demand: Demand, widths: Sequence[int]) -> tuple[int, float]:
    """Small groups fill the pipeline sooner and pad less, but each pays for the weights and the host again."""
    limits = [min(forecast.most_tokens, len(widths) * widths[0])]
    while limits[-1] >= 2 * widths[-1] and len(limits) < 16:
        limits.append(limits[-1] * 3 // 4)
    table = []
    for count, padded in (_count_groups(widths, limit) for limit in limits):
        table.append((count, len(widths) / count, padded / len(widths), demand.shared + padded / len(widths), 1))
    seconds = forecast.estimate(demand, table)
    return _even_tokens(widths, limits[seconds.argmin()]), seconds.min()


def _chunk_tokens(forecast: Forecast, demand: Demand, start: int, widths: Sequence[int]) -> tuple[float, float]:
    """The best size of chunk for rows of these widths, and their time."""
    width = sum(widths) / len(widths)
    most = width / _LEAST_CHUNK_TOKENS if demand.may_chunk and forecast.can_overlap else 1
    counts = [n for n in _CHUNK_COUNTS if n == 1 or n <= most]
    table = [(n * len(widths), 1, width / n, start + width * (n + 1) / (2 * n), start == demand.shared) for n in counts]
    seconds = forecast.estimate(demand, table, is_chain=True)
    best = int((seconds <= seconds.min() * _GAIN).argmax())
    return width / counts[best], seconds[best]


def _chunk_starts(forecast: Forecast, demand: Demand, shared: float, own: float, start: int, stop: int) -> list[int]:
    """Chunks of equal work, of `shared` or `own` tokens on average. Later ones attend to more, so are shorter."""
    count = round((stop - start) / (shared if start < demand.shared else own))
    if count < 2:
        return [start]
    flops = forecast.costs.any_trace.work[:, FLOPS, :, TERMS:].sum((0, 1))  # With a past.
    horizon = flops[TOKENS] / max(flops[SCORES], 1)  # A token at position x costs in proportion to horizon + x.
    low, high = (horizon + start) ** 2, (horizon + stop) ** 2
    step = 8 if stop - start >= 32 * count else 1
    inner = {step * round((math.sqrt(low + (high - low) * i / count) - horizon) / step) for i in range(1, count)}
    return [start, *sorted(position for position in inner if start < position < stop)]


def _chunked(forecast: Forecast, demand: Demand, chunks: Sequence[MicroBatch]) -> Iterator[Layout]:
    """A row's chunks all go forward before any goes back, so each direction must balance. The head can go in either."""
    head = forecast.costs.head
    shares: Sequence[float] = (0, 0.25, 0.5, 0.75, 1)
    if head is None or demand.has_logits or demand.keeps_graph or not demand.backward:
        shares = (0,)
    elif head.is_trained:  # An early head would hold a gradient of its own size for each chunk.
        shares = (1,)
    longest = 1 + max(len(chunk.reads) for chunk in chunks)
    has_one_row = sum(not chunk.is_read for chunk in chunks) == 1
    for share in shares:
        late = [bool(each.rows) and int((i + 1) * share) > int(i * share) for i, each in enumerate(chunks)]
        marked = tuple(replace(each, late_head=is_late) for each, is_late in zip(chunks, late, strict=True))
        yield from (Layout(marked, lookahead) for lookahead in ([0] if has_one_row else [0, longest - 1]))
