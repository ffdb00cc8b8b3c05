"""How long stages take, and how well a schedule keeps them busy."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.partition.layout.schedule import Action, Kind, Schedule
from shardpipe.partition.planning.costs import Load, Options
from shardpipe.partition.planning.machine import is_gpu
from shardpipe.partition.planning.meter import OPS, TERMS, TOKENS


class Speed(NamedTuple):
    """What a device does in a second."""

    flops: float
    made_bytes: float  # Of results. Their inputs are read in that time too.
    read_bytes: float  # Of the weights in a product, which every micro-batch pays for again.
    most_tokens: int  # In a micro-batch. More would save the device little, and memory must not grow with the batch.
    is_queued: bool  # The host runs ahead of the device, so the slower of the two sets the pace.


# A core's figures fit GPT-2's blocks and head in fp32 on an AMD EPYC. They stand for every CPU.
CORE = Speed(flops=72e9, made_bytes=15e9, read_bytes=5e9, most_tokens=256, is_queued=False)
_GPU_TOKENS = 4096
_MADE_SHARE = 0.35  # Of a GPU's memory traffic: an op reads about two values for each that it writes.
_CORES = 2
_OP_SECONDS = 5e-6  # Of host time: about 1 ms for a block's forward and backward.
_ACTION_SECONDS = 2e-4  # Of host time, in the engine and in the model's code around its blocks.
_READ_OPS = (2, 6, 0)  # In a block, by kind of action, to join one earlier micro-batch's keys and values to its own.


def speed_of(options: Options) -> Speed:
    if options.device.type == "cpu":
        share = _CORES / options.devices.count(options.device)
        return CORE._replace(flops=CORE.flops * share)
    gpu = options.costs.machine.gpu(options.device)
    if gpu is None:
        return CORE
    flops = gpu.flops(options.mode.autocast_dtype or options.costs.dtype)
    return Speed(flops, _MADE_SHARE * gpu.memory_bytes, gpu.memory_bytes, _GPU_TOKENS, is_queued=True)


class Times(NamedTuple):
    """In seconds. Each is [kind of action (F, B or H), micro-batch, option or stage]."""

    total: np.ndarray  # If nothing else runs.
    host: np.ndarray
    device: np.ndarray  # On a CPU this includes the host's time.


class Clock:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.speed = speed_of(options)
        forward, backward = options.trace.work.transpose(0, 1, 3, 2)  # Each is [kind, term, part].
        again = forward[..., 1:-1] @ options.in_graph[1:-1] * options.mode.recompute
        work = np.stack([forward @ options.owns, backward @ options.in_graph + again, 0 * again])
        self._device = np.einsum("pkto,k->pto", work[:, :OPS], 1 / np.array(self.speed[:OPS]))
        self._host = work[:, OPS] * _OP_SECONDS
        self._host[:2, [0, TERMS]] += _ACTION_SECONDS
        has_state = options.trace.keys_values[0].any(1)
        readers = np.stack([has_state @ options.owns, *[has_state @ options.in_graph] * 2])  # [kind, option]
        self._read = readers[:, None] * np.array(_READ_OPS)[:, None, None] * _OP_SECONDS

    def times(self, load: Load) -> Times:
        device, host = load.terms @ self._device, load.terms @ self._host + load.reads[:, None] * self._read
        if self._options.head is not None:
            device += (self._head_seconds(load) * self._options.runs_head(load))[..., None]
        if not self.speed.is_queued:
            device += host
        return Times(np.maximum(device, host), host, device)

    def token_seconds(self, kind: Kind | None = None) -> np.ndarray:
        """For each option, the device's time for one more token: in one kind of action, or forward and back."""
        seconds = self._device[:, TOKENS]
        return seconds.sum(0) if kind is None else seconds[list(Kind).index(kind)]

    def host_seconds(self) -> np.ndarray:
        """For each option, the host's time for a micro-batch of any size."""
        return self._host[:, 0].sum(0)

    def _head_seconds(self, load: Load) -> np.ndarray:
        head, tokens, speed = self._options.head, load.head_tokens, self.speed
        assert head is not None
        size = head.vocab * head.width
        product = (
            2 * tokens * size / speed.flops
            + np.minimum(tokens, 1) * size * self._options.costs.dtype.itemsize / speed.read_bytes
        )
        forward = product + 2 * tokens * head.vocab * 4 / speed.made_bytes
        backward = product * (1 + head.is_trained) * load.demand.backward
        if load.demand.has_logits or not head.is_fused:
            return np.stack([forward, backward, 0 * forward])
        # The fused loss makes its gradients together with the loss.
        return (forward + backward) * np.stack([1 - load.late_head - load.lent_head, load.late_head, load.lent_head])


class Outcome(NamedTuple):
    seconds: float
    busy: tuple[float, ...]  # Each stage's share of that time.


def simulate(schedule: Schedule, times: Times, devices: Sequence[torch.device], is_one_process: bool = True) -> Outcome:
    """Run a schedule on paper. It can end no sooner than an accelerator's stages, or the host, have done their work."""
    work = times.device.sum((0, 1))
    end = _last_stop(schedule, times, [is_gpu(device) for device in devices], is_one_process)
    end = max(end, (work @ sharing(devices)).max(), times.host.sum() * is_one_process)
    return Outcome(float(end), tuple((work / end).tolist()))


def _last_stop(schedule: Schedule, times: Times, is_queued: Sequence[bool], is_one_process: bool) -> float:
    """The host queues one action at a time, for the stage that has waited longest, and the GPUs follow it.

    host    F0 F0 F1 F1 ..        An action can be queued as soon as the one that it awaits has been.
    GPU 0   F0-------F1-------    It starts when that one has stopped, and cannot stop before it is all queued.
    GPU 1            F0-------F1-------

    A CPU stage computes with the lock released, and takes it only for moments, so it waits for no turn.
    """
    host, device = (dict(zip("FBH", each.tolist(), strict=True)) for each in (times.host, times.device))
    count = len(schedule.stages)
    lent = {action.micro_batch for action in schedule.stages[0] if action.kind == "H"}
    done: dict[tuple[int, Action] | None, tuple[float, float]] = {None: (0.0, 0.0)}  # When it was queued, and stopped.
    waiting: dict[tuple[int, Action] | None, int] = {}  # The stage whose next action needs this one.
    ready: list[tuple[float, int, float]] = []  # When the host can begin a stage's next action, and when its device.
    counts, latest, host_free = [0] * count, [(0.0, 0.0)] * count, [0.0] * count

    def offer(stage: int) -> None:
        awaited = schedule.awaited(stage, schedule.stages[stage][counts[stage]], lent)
        if awaited not in done:
            waiting[awaited] = stage
            return
        queued, stopped = map(max, done[awaited], latest[stage])
        heapq.heappush(ready, (queued if is_queued[stage] else stopped, stage, stopped))

    for stage in range(count):
        offer(stage)
    while ready:
        begin, stage, start = heapq.heappop(ready)
        action = schedule.stages[stage][counts[stage]]
        kind, i = action.kind, action.micro_batch
        queued = stop = start + device[kind][i][stage]
        if is_queued[stage]:
            process = 0 if is_one_process else stage
            begin = max(begin, host_free[process])
            queued = host_free[process] = begin + host[kind][i][stage]
            stop = max(stop, queued, begin + device[kind][i][stage])
        done[stage, action] = latest[stage] = queued, stop
        counts[stage] += 1
        if (stage, action) in waiting:
            offer(waiting.pop((stage, action)))
        if counts[stage] < len(schedule.stages[stage]):
            offer(stage)
    if waiting:
        raise ValueError(f"the schedule deadlocks after {counts} actions on the stages.")
    return max(stop for _, stop in latest)


def sharing(devices: Sequence[torch.device]) -> np.ndarray:
    """[stage, stage]: which cannot run at the same time. CPU stages have cores of their own."""
    pairs = list(enumerate(devices))
    return np.array([[i == j or (one == other and one.type != "cpu") for j, other in pairs] for i, one in pairs], float)
