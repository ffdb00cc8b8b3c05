"""The exact search for the cuts that make the slowest stage fastest."""

import heapq
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

_Device = TypeVar("_Device", bound=Hashable)


def best_cuts(
    seconds: np.ndarray, memory: np.ndarray, devices: Sequence[_Device], budgets: Mapping[_Device, float]
) -> tuple[range, ...] | None:
    """The blocks of each stage, or None if nothing fits. Stages on one device share its budget.

    Both tables are [stage, start, stop], for the stage that runs `range(start, stop)`; infinite seconds rule that out.
    The search is best-first. Its bound gives each stage a whole budget, so it goes straight to the answer unless
    stages compete for one.
    """
    stages = len(devices)
    limits = np.array([budgets[device] for device in devices])[:, None, None]
    seconds = np.where((memory <= limits) & np.triu(np.ones(seconds.shape[1:], bool), 1), seconds, math.inf)
    slowest, squares, least_memory = _bounds(seconds, memory)
    room = tuple((device, budgets[device]) for device in dict.fromkeys(devices))
    # The bound on the slowest stage, two tie-breakers, the cuts so far, their sum of squares, and the memory left.
    queue: list[tuple[float, int, float, tuple[int, ...], float, tuple[tuple[_Device, float], ...]]]
    queue = [(slowest[0, 0], 0, 0.0, (0,), 0.0, room)]
    seen = set()
    while queue:
        bound, _, _, cuts, spent, room = heapq.heappop(queue)
        stage, start = len(cuts) - 1, cuts[-1]
        if stage == stages:
            return tuple(map(range, cuts, cuts[1:]))
        if (stage, start, room) in seen or least_memory[stage, start] > sum(size for _, size in room):
            continue
        seen.add((stage, start, room))
        bounds = np.maximum(np.maximum(seconds[stage, start], slowest[stage + 1]), bound)
        fits = (bounds < math.inf) & (memory[stage, start] <= dict(room)[devices[stage]])
        for stop in np.flatnonzero(fits).tolist():
            used = {devices[stage]: memory[stage, start, stop]}
            left = tuple(
                (device, size - used.get(device, 0)) for device, size in room if device in devices[stage + 1 :]
            )
            total = spent + seconds[stage, start, stop] ** 2
            heapq.heappush(queue, (bounds[stop], -stage, total + squares[stage + 1, stop], (*cuts, stop), total, left))
    return None


def _bounds(seconds: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """For the stages from each one on, starting at each block: the least slowest time, sum of squares and memory."""
    result = np.full((3, len(seconds) + 1, seconds.shape[-1]), math.inf)
    result[:, -1, -1] = 0
    slowest, squares, least_memory = result
    for stage in reversed(range(len(seconds))):
        slowest[stage] = np.maximum(seconds[stage], slowest[stage + 1]).min(1)
        squares[stage] = (seconds[stage] ** 2 + squares[stage + 1]).min(1)
        least_memory[stage] = (
            np.where(seconds[stage] < math.inf, memory[stage], math.inf) + least_memory[stage + 1]
        ).min(1)
    return result
