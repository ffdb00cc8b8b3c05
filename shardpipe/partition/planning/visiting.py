"""The memory and time of a call on stages whose blocks visit, and the layout that suits it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.schedule import Kind, breadth_first
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.planning.candidates import fixed_layout, layouts
from shardpipe.partition.planning.costs import Costs, Load, Mode
from shardpipe.partition.planning.forecast import Budgets, Forecast
from shardpipe.partition.planning.memory import MARGIN
from shardpipe.partition.planning.simulator import Outcome, Times
from shardpipe.partition.weights.offloaded import HOST

PINNED_BYTES = 2**27  # For each stage's uploads.
BYTES_PER_SECOND = {"cpu": 16e9, "disk": 2e9}  # Nominal: PCIe 4 x16 behind a copy on the host, and an NVMe disk.
_MOST_LOSS = 1.05  # A layout that is so much slower than the best so far ends the search for waves.


class Store(NamedTuple):
    """Where visiting blocks wait."""

    kind: str
    host_budget: float


class VisitingForecast(Forecast):
    """Its memories and clocks are by virtual stage, and what it tells is by stage."""

    def __init__(
        self, costs: Costs, mode: Mode, placement: Placement, budgets: Budgets, optimizer: str | None, store: Store
    ) -> None:
        super().__init__(costs, mode, placement, budgets, optimizer)
        self._placement, self._store, self.can_lend = placement, store, False
        self._stages = [virtual_stage.stage for virtual_stage in placement.virtual_stages]
        self._owners = np.eye(len(self.devices))[self._stages]  # [virtual stage, stage]
        self._uploads = np.array(
            [
                sum(costs.waiting_bytes[i] for i in virtual_stage.blocks if i in placement.visiting)
                for virtual_stage in placement.virtual_stages
            ]
        )
        self.visiting_bytes = self._uploads @ self._owners
        self._room = np.sort(self._uploads[:, None] * self._owners, 0)[-1 - placement.prefetches :].sum(0)
        self.weight_bytes = self.weight_bytes @ self._owners - self.visiting_bytes
        self._trained_bytes = self._trained_bytes @ self._owners

    def peak_bytes(self, demand: Demand, layout: Layout, is_training: bool = True) -> np.ndarray:
        return self._peaks(demand, layout, is_training)[0]

    def host_bytes(self, demand: Demand, layout: Layout) -> int:
        """Beside what stages on the CPU hold."""
        return int(self._peaks(demand, layout, True)[1])

    def excess_bytes(self, demand: Demand, layout: Layout, is_training: bool = True) -> dict[torch.device, int]:
        peaks, host = self._peaks(demand, layout, is_training)
        over = host - self._store.host_budget if layout.parks else 0
        return self._excess(peaks) | ({HOST: int(over)} if over >= 1 else {})

    def _peaks(self, demand: Demand, layout: Layout, is_training: bool) -> tuple[np.ndarray, float]:
        load, copies = Load.of(self.costs, demand, layout.micro_batches), (1 + self._optimizer_copies) * is_training
        passed = load.terms @ self.costs.any_trace.passed
        # Each is [virtual stage, micro-batch].
        held, parked, running = np.stack([each.virtual_stage_bytes(load) for each in self._memories], 1) * MARGIN
        parked *= layout.parks * np.array([[self.devices[stage] != HOST] for stage in self._stages])
        held, running = held - parked, running + 3 * parked  # Its own, and two on their way to the host.
        wave = layout.wave or len(passed)
        # Each micro-batch of a wave has one hidden state, or its gradient, between two virtual stages.
        travelling = max(passed[start : start + wave].sum() for start in range(0, len(passed), wave))
        # Ids and labels are on the host until their wave. If all rows counted, they would leave large calls no room.
        rows = len(demand.tree) * wave / len(passed)
        peaks, host = [], self.visiting_bytes.sum() * (self._store.kind == "cpu")
        for stage, program in enumerate(breadth_first(self._stages, layout.micro_batches, layout.wave)):
            at = tuple(np.array([(virtual_stage, action.micro_batch) for virtual_stage, action in program]).T)
            signs = np.array([1 if action.kind == Kind.FORWARD else -1 for _, action in program])
            level = (held[at] * signs).cumsum() + held[at] * (signs < 0) + running[at]
            own = [memory for memory, owner in zip(self._memories, self._stages, strict=True) if owner == stage]
            fixed = max(memory.fixed_bytes(demand, rows) for memory in own) + self.costs.table_bytes * (len(own) - 1)
            fixed += sum(memory.state_bytes(load, copies).item() for memory in own) - self.visiting_bytes[stage]
            peaks.append(level.max() + travelling + fixed + self._room[stage])
            host += (parked[at] * signs).cumsum().max()
            host += min(PINNED_BYTES, 2 * self._room[stage]) * (self.devices[stage] != HOST)
        return np.array(peaks), host

    def marked(self, demand: Demand, layout: Layout) -> Layout:
        return layout

    def hiding_tokens(self) -> np.ndarray:
        """For each stage, the tokens whose forward takes as long as its weights take to arrive."""
        seconds = np.concatenate([clock.token_seconds(Kind.FORWARD) for clock in self._clocks]) @ self._owners
        return np.ceil(self.visiting_bytes / BYTES_PER_SECOND[self._store.kind] / seconds)

    def outcome(self, demand: Demand, layout: Layout, times: Times | None = None) -> Outcome:
        times = times or self.times(Load.of(self.costs, demand, layout.micro_batches))
        wave, virtual_stages = layout.wave or len(layout.micro_batches), list(range(len(self._stages)))
        seconds = sum(
            self._one_way(times.total[way, start : start + wave], order)
            for start in range(0, len(layout.micro_batches), wave)
            for way, order in enumerate([virtual_stages, virtual_stages[::-1]][: 1 + demand.backward])
        )
        seconds = max(seconds, times.host.sum() * self._is_one_process)
        return Outcome(seconds, tuple((times.device.sum((0, 1)) @ self._owners / seconds).tolist()))

    def _one_way(self, seconds: np.ndarray, order: list[int]) -> float:
        """`seconds` is [micro-batch, virtual stage]. A virtual stage's weights set out when its stage starts on the visitor before."""
        free, setting_out, first, last = np.zeros(len(self._stages)), np.zeros(len(self.devices)), 0.0, 0.0
        uploads = self._uploads / BYTES_PER_SECOND[self._store.kind]
        for virtual_stage in order:
            stage, own = self._stages[virtual_stage], seconds[:, virtual_stage]
            start = max(free[virtual_stage], first, setting_out[stage] + uploads[virtual_stage])
            first, last = start + own[0], max(start + own.sum(), last + own[-1])
            free[self._sharing[virtual_stage] > 0] = last
            if uploads[virtual_stage]:
                setting_out[stage] = start if self._placement.prefetches else last
        return last


class Way(NamedTuple):
    """Of holding a micro-batch from its forward to its backward."""

    recompute: bool
    parks: bool


def ways(demand: Demand, recompute: bool, may_park: bool) -> list[Way]:
    """Each holds less than the one before. One connected graph is recomputed only if the user asks."""
    found = [Way(recompute, False)]
    if demand.backward and (recompute or not demand.keeps_graph):
        found += [Way(True, False), Way(True, may_park)]
    return list(dict.fromkeys(found))


def in_one_wave(forecast: Forecast, demand: Demand, way: Way, rows: int | None) -> Layout | None:
    """The fastest layout that fits. `forecast` is for `way`, and `rows` is the user's `micro_batch_size`."""
    fits = _fitting(forecast, demand)
    if not fits(_in_way(fixed_layout(demand, rows or 1), way)) and (rows or len(demand.tree) > 1):
        return None  # Unless one row's chunks hold less, nothing does.
    return next(filter(fits, _candidates(forecast, demand, way, rows)), None)


def in_waves(forecast: Forecast, demand: Demand, way: Way, rows: int | None) -> tuple[Layout, bool]:
    """The fastest that fits, or else the smallest layout; and whether it fits.

    Smaller micro-batches need less room to run, which leaves more for a wave. They are tried for as long as that gains.
    """
    fits, best, least_seconds = _fitting(forecast, demand), None, math.inf
    for layout in _candidates(forecast, demand, way, rows):
        if fits(replace(layout, wave=1)):
            widest = _with_widest_wave(layout, fits)
            seconds = forecast.outcome(demand, widest).seconds
            if seconds > _MOST_LOSS * least_seconds:
                break
            if seconds < least_seconds:
                best, least_seconds = widest, seconds
    return best or replace(layout, wave=1), best is not None


def _with_widest_wave(layout: Layout, fits: Callable[[Layout], bool]) -> Layout:
    """A wave of 1 is known to fit. It is doubled first, so that the number of trials does not grow with the batch."""
    count, wave = len(layout.micro_batches), 1
    while 2 * wave <= count and fits(replace(layout, wave=2 * wave)):
        wave *= 2
    wider = range(wave + 1, min(2 * wave, count + 1))
    return replace(layout, wave=wave + bisect_left(wider, True, key=lambda each: not fits(replace(layout, wave=each))))


def _fitting(forecast: Forecast, demand: Demand) -> Callable[[Layout], bool]:
    is_training = forecast.can_train()
    return lambda layout: not forecast.excess_bytes(demand, layout, is_training)


def _candidates(forecast: Forecast, demand: Demand, way: Way, rows: int | None) -> Iterator[Layout]:
    return (_in_way(each, way) for each in ([fixed_layout(demand, rows)] if rows else layouts(forecast, demand)))


def _in_way(layout: Layout, way: Way) -> Layout:
    return replace(layout, lookahead=0, recompute=way.recompute, parks=way.parks)
