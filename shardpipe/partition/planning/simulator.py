"""How long stages take, and how well a schedule keeps them busy.

Speeds are nominal, one set for each type of device, so that a call is laid out alike on every machine.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.partition.planning.costs import Load, Options
from shardpipe.partition.planning.meter import OPS, TERMS
from shardpipe.partition.planning.schedule import Schedule


class Speed(NamedTuple):
    """What a device does in a second."""

    flops: float
    made_bytes: float  # Of results. Their inputs are read in that time too.
    read_bytes: float  # Of the weights in a product, which every micro-batch pays for again.
    most_tokens: int  # In a micro-batch. More would save little time, and memory must not grow with the batch.
    is_queued: bool  # The host runs ahead of the device, so the slower of the two sets the pace.


# A core's figures fit GPT-2's blocks and head in fp32 on an AMD EPYC. A GPU's are rough, between an A100 and an H100.
CORE = Speed(flops=72e9, made_bytes=15e9, read_bytes=5e9, most_tokens=256, is_queued=False)
HALF_PRECISION_GPU = Speed(flops=300e12, made_bytes=700e9, read_bytes=2e12, most_tokens=4096, is_queued=True)
FULL_PRECISION_GPU = HALF_PRECISION_GPU._replace(flops=30e12)
_CORES = 2
_OP_SECONDS = 5e-6  # Of host time: about 1 ms for a block's forward and backward.
_ACTION_SECONDS = 2e-4  # Of host time, in the engine and in the model's code around its blocks.


def speed_of(options: Options) -> Speed:
    if options.device.type == "cpu":
        share = _CORES / options.devices.count(options.device)
        return CORE._replace(flops=CORE.flops * share)
    if options.device.type == "vgpu":  # The tests' accelerators, which compute on the host.
        return CORE
    return HALF_PRECISION_GPU if options.mode.autocast or options.costs.dtype.itemsize <= 2 else FULL_PRECISION_GPU


class Times(NamedTuple):
    """In seconds. Each is [kind of action (F, B or H), micro-batch, option or stage]."""

    total: np.ndarray
    host: np.ndarray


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

    def times(self, load: Load) -> Times:
        device, host = load.terms @ self._device, load.terms @ self._host
        if self._options.head is not None:
            device += (self._head_seconds(load) * self._options.runs_head(load))[..., None]
        return Times(np.maximum(device, host) if self.speed.is_queued else device + host, host)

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


def simulate(schedule: Schedule, times: Times, devices: Sequence[torch.device]) -> Outcome:
    """Run a schedule on paper. It can end no sooner than an accelerator's stages, or the host, have done their work."""
    seconds = dict(zip("FBH", times.total.tolist(), strict=True))
    timeline = schedule.timeline(lambda stage, action: seconds[action.kind][action.micro_batch][stage])
    work = times.total.sum((0, 1))
    end = max(max(spans[-1].stop for spans in timeline), (work @ sharing(devices)).max(), times.host.sum())
    return Outcome(float(end), tuple((work / end).tolist()))


def sharing(devices: Sequence[torch.device]) -> np.ndarray:
    """[stage, stage]: which cannot run at the same time. CPU stages have cores of their own."""
    pairs = list(enumerate(devices))
    return np.array([[i == j or (one == other and one.type != "cpu") for j, other in pairs] for i, one in pairs], float)
