"""Choosing the layout of a call whose model is offloaded.

Each wave loads every offloaded block again, so one wave is best. If its activations do not fit they are recomputed,
then parked on the host, and only then is the call run in several waves.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.planning.candidates import fixed_layout, layouts
from shardpipe.partition.planning.costs import Workload
from shardpipe.partition.planning.forecast import Forecast

_MOST_SLOWDOWN = 1.05  # A layout that is so much slower than the best so far ends the search for waves.


class ActivationPolicy(NamedTuple):
    """How a micro-batch's activations are held from its forward to its backward."""

    recompute: bool
    parks: bool

    def applied(self, layout: Layout) -> Layout:
        return replace(layout, recompute=self.recompute, parks=self.parks)


def activation_policies(demand: Demand, recompute: bool, may_park: bool) -> list[ActivationPolicy]:
    """Each holds less than the one before. One connected graph is recomputed only if the user asks."""
    found = [ActivationPolicy(recompute, False)]
    if demand.backward and (recompute or not demand.keeps_graph):
        found += [ActivationPolicy(True, False), ActivationPolicy(True, may_park)]
    return list(dict.fromkeys(found))


def in_one_wave(forecast: Forecast, demand: Demand, policy: ActivationPolicy, rows: int | None) -> Layout | None:
    """The fastest layout that fits. `forecast` is for `policy`, and `rows` is the user's `micro_batch_size`."""
    fits = _fitting(forecast, demand)
    if not fits(policy.applied(fixed_layout(demand, rows or 1))) and (rows or len(demand.tree) > 1):
        return None  # No layout holds less than this one, except one that cuts a single row into chunks.
    return next(filter(fits, _candidates(forecast, demand, policy, rows)), None)


def in_waves(forecast: Forecast, demand: Demand, policy: ActivationPolicy, rows: int | None) -> tuple[Layout, bool]:
    """The fastest that fits, or else the smallest layout; and whether it fits."""
    seconds, layout = _fastest_in_waves(forecast, demand, _candidates(forecast, demand, policy, rows))
    labels = Workload.of(forecast.costs, demand, layout.micro_batches).most_head_tokens
    if labels.max() > max(each.slots for each in layout.micro_batches):
        # A shared prefix's last position predicts a label for each branch after it. So its head takes more of a wave's
        # room, the more rows there are, unless the prefix ends one position early and the rows compute that again.
        tree = replace(demand.tree, forks=tuple(max(fork - 1, 0) for fork in demand.tree.forks))
        other = _fastest_in_waves(forecast, demand, _candidates(forecast, replace(demand, tree=tree), policy, rows))
        seconds, layout = min(other, (seconds, layout), key=lambda each: each[0])
    return layout, seconds < math.inf


def _fastest_in_waves(forecast: Forecast, demand: Demand, candidates: Iterator[Layout]) -> tuple[float, Layout]:
    """The least time and its layout, or infinity and the last candidate if none fits.

    Smaller micro-batches need less room to run, which leaves more for a wave. They are tried while that gains.
    """
    fits, best, least_seconds = _fitting(forecast, demand), None, math.inf
    for layout in candidates:
        if fits(replace(layout, wave=1)):
            widest = _with_widest_wave(layout, fits)
            seconds = forecast.outcome(demand, widest).seconds
            if seconds > _MOST_SLOWDOWN * least_seconds:
                break
            if seconds < least_seconds:
                best, least_seconds = widest, seconds
    return least_seconds, best or replace(layout, wave=1)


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


def _candidates(forecast: Forecast, demand: Demand, policy: ActivationPolicy, rows: int | None) -> Iterator[Layout]:
    return map(policy.applied, [fixed_layout(demand, rows)] if rows else layouts(forecast, demand))
