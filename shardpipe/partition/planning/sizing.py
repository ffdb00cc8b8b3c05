"""Choosing a call's micro-batches from its shapes and the plan: the fastest layout that is inside every budget."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.planning.costs import Costs, Load, Mode
from shardpipe.partition.planning.forecast import Forecast
from shardpipe.partition.planning.layout import Demand, Layout, MicroBatch, group_rows, lay_out
from shardpipe.partition.planning.meter import FLOPS, SCORES, TERMS, TOKENS
from shardpipe.partition.planning.plan import Plan, format_bytes

_GAIN = 1.015  # What a layout must save to be preferred to one that is simpler or holds less.
_CHUNK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_LEAST_CHUNK_TOKENS = 16
_REMEMBERED_LAYOUTS = 64


class Sizer:
    """Holds for as long as the model's modules, dtype and `requires_grad` flags stay as they are."""

    def __init__(self, anatomy: Anatomy, plan: Plan) -> None:
        self._anatomy, self._plan = anatomy, plan
        self._devices = plan.placement.devices
        self._costs = {anatomy.model.training: Costs(anatomy, self._devices)}  # Dropout takes memory.
        self._forecasts: dict[tuple[Costs, Mode], Forecast] = {}
        self._layouts: dict[tuple[Demand, bool, bool, bool], Layout] = {}

    def layout(self, demand: Demand, *, micro_batch_size: int | None, recompute: bool) -> Layout:
        if micro_batch_size is not None or not any(demand.lengths):
            return fixed_layout(demand, micro_batch_size)
        is_cast = any(torch.is_autocast_enabled(kind) for kind in {device.type for device in self._devices})
        key = demand, recompute, is_cast, self._anatomy.model.training
        if key not in self._layouts:
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = self._choose(demand, recompute, is_cast and self._anatomy.dtype == torch.float32)
        return self._layouts[key]

    def _choose(self, demand: Demand, recompute: bool, autocast: bool) -> Layout:
        forecast = self._forecast(demand, recompute, autocast)
        layout, fits = best_layout(forecast, demand)
        if not fits and demand.backward and not recompute:  # Even one row is too long.
            forecast = self._forecast(demand, True, autocast)
            layout, fits = best_layout(forecast, demand)
            layout = replace(layout, recompute=True)
        if not fits and (excess := forecast.excess_bytes(demand, layout, is_training=False)):
            warnings.warn(
                f"a row of {max(demand.lengths)} tokens is expected to pass the budget of {describe_excess(excess)}: "
                "use shorter rows, or more memory.",
                stacklevel=2,
            )
        return layout

    def _forecast(self, demand: Demand, recompute: bool, autocast: bool) -> Forecast:
        in_train_mode, plan = self._anatomy.model.training, self._plan
        if in_train_mode not in self._costs:
            self._costs[in_train_mode] = Costs(self._anatomy, self._devices)
        costs = self._costs[in_train_mode]
        key = costs, Mode.of(costs, demand, recompute, autocast)
        if key not in self._forecasts:
            self._forecasts[key] = Forecast(*key, plan.placement, plan.budgets, plan.step.optimizer)
        return self._forecasts[key]


def describe_excess(excess: dict[torch.device, int]) -> str:
    return ", ".join(f"{device} by {format_bytes(size)}" for device, size in excess.items())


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
    groups = group_rows(demand, max_tokens=tokens)
    shared_chunk = _chunk_tokens(forecast, demand, 0, [demand.shared])[0] if demand.shared else 0
    plain = lay_out(demand, groups, partial(_chunk_starts, forecast, demand, shared_chunk, math.inf))
    candidates = [Layout(plain, lookahead) for lookahead in range(2 if len(groups) > len(forecast.devices) > 1 else 1)]
    if demand.may_chunk and len(widths) < 3 * len(forecast.devices):
        chunk, chunked_seconds = _chunk_tokens(forecast, demand, demand.shared, widths)
        if chunk < widths[0] and chunked_seconds * _GAIN < seconds:
            starts = partial(_chunk_starts, forecast, demand, shared_chunk, chunk)
            candidates += _chunked(forecast, demand, lay_out(demand, group_rows(demand, max_rows=1), starts))
    yield from _fastest_first(forecast, demand, candidates)

    while tokens >= 2 * widths[-1]:
        tokens = _even_tokens(widths, tokens * 3 // 4)
        yield Layout(lay_out(demand, group_rows(demand, max_tokens=tokens)))
    yield fixed_layout(demand, 1)
    chunk = widths[0] // 2
    while demand.may_chunk and not demand.backward and chunk >= _LEAST_CHUNK_TOKENS:  # Only keys and values are held.
        starts = partial(_chunk_starts, forecast, demand, chunk, chunk)
        yield Layout(lay_out(demand, group_rows(demand, max_rows=1), starts))
        chunk //= 2


def _fastest_first(forecast: Forecast, demand: Demand, candidates: list[Layout]) -> Iterator[Layout]:
    """The first candidate is the simplest. Those that do not gain on it are left out."""
    if len(candidates) > 1:
        distinct = {id(each.micro_batches): each.micro_batches for each in candidates}
        times = {key: forecast.times(Load.of(forecast.costs, demand, each)) for key, each in distinct.items()}
        seconds = [forecast.outcome(demand, each, times[id(each.micro_batches)]).seconds for each in candidates]
        order = sorted(range(1, len(candidates)), key=seconds.__getitem__)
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
    chain = 1 + max(len(chunk.reads) for chunk in chunks)
    has_one_row = sum(not chunk.is_read for chunk in chunks) == 1
    for share in shares:
        late = [bool(each.rows) and int((i + 1) * share) > int(i * share) for i, each in enumerate(chunks)]
        marked = tuple(replace(each, late_head=is_late) for each, is_late in zip(chunks, late, strict=True))
        yield from (Layout(marked, lookahead) for lookahead in ([0] if has_one_row else [0, chain - 1]))
