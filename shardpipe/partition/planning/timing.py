"""How long each action takes on a stage."""

from typing import NamedTuple

import numpy as np

from shardpipe.partition.layout.schedule import Kind
from shardpipe.partition.planning.costs import HeadTraits, Options, Workload
from shardpipe.partition.planning.meter import OPS, TERMS, TOKENS
from shardpipe.partition.planning.tracing import IN_PLACE

TIMED_KINDS = (Kind.FORWARD, Kind.BACKWARD, Kind.LENT_HEAD)  # Those whose time depends on the micro-batch.
# Nominal, by where the weights are kept: PCIe 4 x16 behind a copy on the host, and an NVMe disk.
LOADED_BYTES_PER_SECOND = {"cpu": 16e9, "disk": 2e9}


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
    """In seconds. Each is [kind of action, as in `TIMED_KINDS`; micro-batch; virtual stage]."""

    total: np.ndarray  # If nothing else runs.
    host: np.ndarray
    device: np.ndarray  # On a CPU this includes the host's time.


class Clock:
    """The last axis of each result has the columns of `options`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.speed = speed_of(options)
        forward, backward = options.trace.work.transpose(0, 1, 3, 2)  # Each is [kind, term, part].
        recomputed = forward[..., 1:-1] @ options.in_graph[1:-1] * options.mode.recompute
        work = np.stack([forward @ options.owns, backward @ options.in_graph + recomputed, 0 * recomputed])
        self._device = np.einsum("pkto,k->pto", work[:, :OPS], 1 / np.array(self.speed[:OPS]))
        self._host = work[:, OPS] * _OP_SECONDS
        self._host[:2, ::TERMS] += _ACTION_SECONDS * ~options.is_lent_head
        has_state = options.trace.keys_values[0].any(1)
        readers = np.stack([has_state @ options.owns, *[has_state @ options.in_graph] * 2])  # [kind, column]
        self._read = readers[:, None] * np.array(_READ_OPS)[:, None, None] * _OP_SECONDS

    def times(self, workload: Workload) -> Times:
        device = workload.terms @ self._device
        # The kernel that reads in place joins all earlier keys in one go.
        reads = np.where(workload.terms[:, IN_PLACE * TERMS] > 0, (workload.reads > 1) / 2, workload.reads)
        host = workload.terms @ self._host + reads[:, None] * self._read
        if (head := self._options.head_for(workload)) is not None:
            device += self._head_seconds(head, workload)[..., None] * self._options.runs_head(workload)
        if not self.speed.is_queued:
            device += host
        return Times(np.maximum(device, host), host, device)

    def token_seconds(self, kind: Kind | None = None) -> np.ndarray:
        """The device's time for one more token: in one kind of action, or forward and back."""
        seconds = self._device[:, TOKENS]
        return seconds.sum(0) if kind is None else seconds[TIMED_KINDS.index(kind)]

    def host_seconds(self) -> np.ndarray:
        """The host's time for a micro-batch of any size."""
        return self._host[:, 0].sum(0)

    def _head_seconds(self, head: HeadTraits, workload: Workload) -> np.ndarray:
        tokens, speed = workload.head_tokens, self.speed
        size = head.vocab * head.width
        product = (
            2 * tokens * size / speed.flops
            + np.minimum(tokens, 1) * size * self._options.costs.dtype.itemsize / speed.read_bytes
        )
        forward = product + 2 * tokens * head.vocab * 4 / speed.made_bytes
        backward = product * (1 + head.is_trained) * workload.demand.backward
        if workload.demand.has_logits or not head.is_fused:
            return np.stack([forward, backward, 0 * forward])
        # The fused loss makes its gradients together with the loss.
        late, lent = workload.late_head, workload.lent_head
        return (forward + backward) * np.stack([1 - late - lent, late, lent])
