"""When each action of a schedule would run, and how busy that keeps the stages.

>>> from shardpipe.partition.layout.schedule import breadth_first, interleaved, one_f_one_b, with_loads
>>> print(draw(one_f_one_b(stages=2, micro_batches=3)))
stage 0  F0 F1 .. B0 F2 B1 .. B2
stage 1  .. F0 B0 F1 B1 F2 B2 ..

The first stage also runs the heads that are lent to it:

>>> print(draw(one_f_one_b(2, [MicroBatch((i,), 0, 8, (1, 8), lent_head=i == 1) for i in range(4)])))
stage 0  F0 F1 F2 H1 B0 F3 B1 .. B2 B3
stage 1  .. F0 F1 B0 F2 B1 F3 B2 B3 ..

A stage with three offloaded virtual stages loads the next while it computes with one, and has room for two:

>>> schedule = breadth_first([0, 0, 0], [MicroBatch((i,), 0, 8, (1, 8)) for i in range(2)])
>>> print(draw(with_loads(schedule, offloaded={0, 1, 2}, in_graph={0, 1, 2}, prefetches=True)))
stage 0  ..   F0@0 F1@0 F0@1 F1@1 F0@2 B0@2 F1@2 B1@2 B0@1 B1@1 B0@0 B1@0
loads 0  L@0  L@1  ..   L@2  ..   ..   ..   ..   ..   L@0  ..   ..   ..
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.schedule import Kind, Schedule, Task
from shardpipe.partition.planning.machine import is_gpu
from shardpipe.partition.planning.timing import TIMED_KINDS, Times

Intervals = list[list[tuple[float, float]]]  # For each stage, the start and stop of each task of its program.
_SIMULATED_PASSES = 512  # Of a micro-batch through a virtual stage, beyond which `coarsened` merges micro-batches.


class Outcome(NamedTuple):
    seconds: float
    busy: tuple[float, ...]  # Each stage's share of that time.


def simulate(
    schedule: Schedule,
    times: Times,
    devices: Sequence[torch.device],
    is_one_process: bool = True,
    load_seconds: Sequence[float] = (),
) -> Outcome:
    """`times` and `load_seconds` are by virtual stage.

    The call ends no sooner than an accelerator has done the work of all its stages, or the host that of its process.
    """
    work = np.bincount([*schedule.owners, 0], times.device.sum((0, 1)))
    intervals = timeline(schedule, times, list(map(is_gpu, devices)), is_one_process, load_seconds)
    end = max(*(each[-1][1] for each in intervals), (work @ sharing(devices)).max(), times.host.sum() * is_one_process)
    return Outcome(float(end), tuple((work / end).tolist()))


def timeline(
    schedule: Schedule, times: Times, is_queued: Sequence[bool], is_one_process: bool, load_seconds: Sequence[float]
) -> Intervals:
    """The host queues one action at a time, for the stage that has waited longest, and the GPUs follow it.

    host    F0 F0 F1 F1 ..        An action can be queued as soon as the one that it awaits has been.
    GPU 0   F0-------F1-------    It starts when that one has stopped, and cannot stop before it is all queued.
    GPU 1            F0-------F1-------

    A stage that is not queued is on the CPU. It computes without the GIL, so it does not wait for the host.
    A stage's loads run one at a time beside its compute, from when the action after them has its input. An action is
    queued only once its own weights have arrived. Raises if the stages would deadlock.
    """
    host, device = (dict(zip(TIMED_KINDS, each.tolist(), strict=True)) for each in (times.host, times.device))
    programs, count, load = schedule.programs, len(schedule.programs), Kind.LOAD
    intervals: Intervals = [[] for _ in programs]
    done: dict[Task | None, tuple[float, float]] = {None: (0.0, 0.0)}  # When each was all queued, and when it stopped.
    waiting: dict[Task | None, int] = {}  # The stage whose next action needs this one.
    ready: list[tuple[float, int, float]] = []  # When the host can begin a stage's next action, and when its device.
    latest, host_free, loader_free = [(0.0, 0.0)] * count, [0.0] * count, [0.0] * count
    arrivals = [0.0] * (len(schedule.owners) + 1)  # Of each virtual stage's weights.

    def offer(stage: int) -> None:
        """Put the stage's next action in `ready` if its input has been sent, and start the loads before it."""
        program, own = programs[stage], intervals[stage]
        place = len(own)
        while program[place][1].kind is load:
            place += 1
        virtual_stage, action = program[place]
        awaited = schedule.awaited(virtual_stage, action)
        if awaited not in done:
            waiting[awaited] = stage
            return
        (begin, start), (queued, stopped) = done[awaited], latest[stage]
        start = start if start > stopped else stopped  # Faster than `max`, and this runs for every action.
        while len(own) < place:
            loaded, load_start = program[len(own)][0], max(start, loader_free[stage])
            arrivals[loaded] = loader_free[stage] = load_start + load_seconds[loaded]
            own.append((load_start, arrivals[loaded]))
        begin = begin if begin > queued else queued
        if arrival := arrivals[virtual_stage]:
            begin, start = max(begin, arrival), max(start, arrival)
        heapq.heappush(ready, (begin if is_queued[stage] else start, stage, start))

    for stage in range(count):
        offer(stage)
    while ready:
        begin, stage, start = heapq.heappop(ready)
        virtual_stage, (kind, i) = task = programs[stage][len(intervals[stage])]
        seconds = device[kind][i][virtual_stage]
        queued = stop = start + seconds
        if is_queued[stage]:
            process = 0 if is_one_process else stage
            begin = max(begin, host_free[process])
            queued = host_free[process] = begin + host[kind][i][virtual_stage]
            stop = max(stop, queued, begin + seconds)
        done[task] = latest[stage] = queued, stop
        intervals[stage].append((stop - seconds, stop))
        if task in waiting:
            offer(waiting.pop(task))
        if len(intervals[stage]) < len(programs[stage]):
            offer(stage)
    if waiting:
        raise ValueError(f"the schedule deadlocks after {list(map(len, intervals))} actions on the stages.")
    return intervals


def sharing(devices: Sequence[torch.device]) -> np.ndarray:
    """[stage, stage]: which cannot run at the same time. CPU stages have cores of their own."""
    pairs = list(enumerate(devices))
    return np.array([[i == j or (one == other and one.type != "cpu") for j, other in pairs] for i, one in pairs], float)


def coarsened(layout: Layout, times: Times, owners: Sequence[int]) -> tuple[Layout, Times]:
    """A breadth-first call with neighbouring micro-batches merged, if there are too many to simulate quickly.

    The work and the loads stay the same. Only filling and draining the pipeline take longer, and with many virtual
    stages those are a small part of a wave. A wave keeps two micro-batches for each stage, so that all can be busy.
    """
    count = len(layout.micro_batches)
    wave = layout.wave or count
    kept = max(2 * (max(owners) + 1), _SIMULATED_PASSES // (len(owners) * layout.waves))  # In each wave.
    if kept >= wave:
        return layout, times
    merged_into = np.arange(count) * kept // wave
    starts = np.flatnonzero(np.diff(merged_into, prepend=-1))
    lasts = (layout.micro_batches[stop - 1] for stop in [*starts[1:], count])
    micro_batches = tuple(MicroBatch((), 0, 1, (1, 1), held_until=int(merged_into[x.held_until])) for x in lasts)
    merged_times = Times(*(np.add.reduceat(each, starts, axis=1) for each in times))
    return replace(layout, micro_batches=micro_batches, wave=kept), merged_times


def draw(schedule: Schedule) -> str:
    """A line for each stage, and one for its loads, as if every task took the same time."""
    stages, virtual_stages = len(schedule.programs), len(schedule.owners)
    count = 1 + max(action.micro_batch for _, action in schedule.programs[0])
    ones = np.ones((len(TIMED_KINDS), count, virtual_stages + 1))
    intervals = timeline(schedule, Times(ones, ones, ones), [False] * stages, True, [1.0] * virtual_stages)
    lines: dict[str, dict[int, str]] = {}
    for stage, program in enumerate(schedule.programs):
        lines[f"stage {stage}"] = {}
        for (virtual_stage, action), (start, _) in zip(program, intervals[stage], strict=True):
            name, label = ("loads", str(action.kind)) if action.kind == Kind.LOAD else ("stage", str(action))
            where = f"@{virtual_stage}" if virtual_stages > stages else ""
            lines.setdefault(f"{name} {stage}", {})[int(start)] = label + where
    slots = range(1 + max(max(line) for line in lines.values()))
    width = max(len(label) for line in lines.values() for label in line.values())
    rows = {name: " ".join(line.get(slot, "..").ljust(width) for slot in slots) for name, line in lines.items()}
    return "\n".join(f"{name}  {row}".rstrip() for name, row in rows.items())
