"""The time and memory of a call, from the schedule that it will run.

    Costs ─> Options ─┬─> Clock:  each action's time ──> the simulator: the call's time, and how busy each stage is
    (model)  (stage)  └─> Memory: each action's bytes ─> each stage's peak, along its program

Both go by virtual stage. So resident, offloaded and lending calls differ only in their schedules.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.schedule import Kind, Schedule, schedule_for, with_loads
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.planning.costs import Costs, Mode, Options, Workload
from shardpipe.partition.planning.memory import Memory, Peaks, in_transit_bytes
from shardpipe.partition.planning.plan import OPTIMIZER_COPIES
from shardpipe.partition.planning.simulator import Outcome, coarsened, sharing, simulate
from shardpipe.partition.planning.timing import LOADED_BYTES_PER_SECOND, Clock, Times
from shardpipe.partition.weights.offloaded import HOST

Budgets = Mapping[torch.device, int]
_HOST_MARGIN, _MOST_TOKENS_TO_HIDE_THE_HOST = 1.5, 16384
_MOST_DEVICE_SHARE = 0.25  # Of the host's time, on each stage of a call that is limited by the host.


class Store(NamedTuple):
    """Where offloaded weights are kept."""

    kind: str  # "cpu" or "disk".
    host_budget: float


class Forecast:
    """For blocks that are already placed. `store` is needed if some of them are offloaded."""

    def __init__(
        self,
        costs: Costs,
        mode: Mode,
        placement: Placement,
        budgets: Budgets,
        optimizer: str | None,
        store: Store | None = None,
    ) -> None:
        self.costs, self.devices, self._budgets, self._store = costs, placement.devices, budgets, store
        self._is_one_process, self._optimizer_copies = costs.machine.is_one_process, OPTIMIZER_COPIES[optimizer]
        self._owners, self._prefetches = [each.stage for each in placement.virtual_stages], placement.prefetches
        self._is_offloaded = bool(placement.offloaded)
        stages = [Options.placed(costs, mode, placement, stage) for stage in range(len(self.devices))]
        self._memories, self._clocks = [Memory(each, self._prefetches) for each in stages], list(map(Clock, stages))
        self._is_queued = np.array([clock.speed.is_queued for clock in self._clocks])
        self._sharing = sharing(self.devices)

        owners = [*self._owners, 0]  # The lent head comes last.
        self._ownership = np.eye(len(stages))[owners]  # [virtual stage, stage]
        self._order = np.argsort(owners, kind="stable").argsort()
        load_bytes = self._by_virtual_stage([each.offloaded.sum(0) for each in stages])
        reloads = self._by_virtual_stage([(each.offloaded * each.in_graph).any(0) for each in stages])
        self._offloaded, self._reloaded = (set(np.flatnonzero(each).tolist()) for each in (load_bytes, reloads))
        self._load_seconds = load_bytes / LOADED_BYTES_PER_SECOND[store.kind] if store else load_bytes

        self.offloaded_bytes = self.by_stage(load_bytes)
        self.weight_bytes = np.concatenate([memory.weight_bytes for memory in self._memories])  # Resident ones.
        self.can_overlap = not self._sharing.all()
        self.can_look_ahead = len(self._owners) == len(self.devices)  # Only plain 1F1B has a `lookahead`.
        self.can_lend = not self._sharing[0, -1] and len(self._owners) == len(self.devices)
        self.most_tokens = self._most_tokens()

    def _by_virtual_stage(self, by_stage: Sequence[np.ndarray]) -> np.ndarray:
        """Joins the stages' arrays, whose last axis has their own virtual stages, in the model's order."""
        return np.concatenate(by_stage, axis=-1).take(self._order, axis=-1)

    def by_stage(self, by_virtual_stage: np.ndarray) -> np.ndarray:
        """The sums along the last axis."""
        return by_virtual_stage @ self._ownership

    # Memory

    def peak_bytes(self, demand: Demand, layout: Layout, is_training: bool = True) -> np.ndarray:
        """Of each stage. In training, a gradient and the optimizer's state are there before the call."""
        return self._peaks(demand, layout, is_training).device

    def host_bytes(self, demand: Demand, layout: Layout) -> int:
        """What offloading takes of the host's memory, beside what stages on the CPU hold."""
        return int(self._host_bytes(self._peaks(demand, layout, True)))

    def excess_bytes(self, demand: Demand, layout: Layout, is_training: bool = True) -> dict[torch.device, int]:
        """For each device that would pass its budget, by how much."""
        peaks = self._peaks(demand, layout, is_training)
        # Only parked activations depend on the layout. The planner checks that the host can hold the weights.
        over = self._host_bytes(peaks) - self._store.host_budget if self._store and layout.parks else 0
        return self._excess(peaks.device) | ({HOST: int(over)} if over >= 1 else {})

    def can_train(self) -> bool:
        trained_bytes = np.concatenate([memory.trained_bytes for memory in self._memories])
        return not self._excess(self.weight_bytes + (2 + self._optimizer_copies) * trained_bytes)

    def _peaks(self, demand: Demand, layout: Layout, is_training: bool) -> Peaks:
        workload, count = Workload.of(self.costs, demand, layout.micro_batches), len(layout.micro_batches)
        copies, rows = (1 + self._optimizer_copies) * is_training, float(len(demand.tree) + demand.more_rows)
        if self._offloaded:  # Ids and labels stay on the host until their wave.
            rows = len(demand.tree) * (layout.wave or count) / count
        programs = schedule_for(self._owners, layout, is_offloaded=self._is_offloaded).programs
        peaks = [each.peaks(workload, programs[i], layout, copies, rows) for i, each in enumerate(self._memories)]
        device, host = map(np.concatenate, zip(*peaks, strict=True))
        if len(self._owners) > len(self.devices):
            device += in_transit_bytes(self.costs, workload, programs[0])
        return Peaks(device, host)

    def _host_bytes(self, peaks: Peaks) -> float:
        is_on_host = self._store is not None and self._store.kind == "cpu"
        return peaks.host.sum() + self.offloaded_bytes.sum() * is_on_host

    def _excess(self, peaks: np.ndarray) -> dict[torch.device, int]:
        excess = {device: -budget for device, budget in self._budgets.items()}
        for device, peak in zip(self.devices, peaks.tolist(), strict=True):
            excess[device] += int(peak)
        return {device: size for device, size in excess.items() if size > 0}

    # Time

    def times(self, workload: Workload) -> Times:
        """By virtual stage, with the lent head last."""
        return Times(*self._by_virtual_stage([np.array(clock.times(workload)) for clock in self._clocks]))

    def schedule(self, layout: Layout) -> Schedule:
        """What the stages will do, loads included."""
        schedule = schedule_for(self._owners, layout, is_offloaded=self._is_offloaded)
        return with_loads(schedule, self._offloaded, self._reloaded, self._prefetches) if self._offloaded else schedule

    def outcome(self, demand: Demand, layout: Layout, times: Times | None = None) -> Outcome:
        """Simulated. `times` are those of the layout's micro-batches, if the caller has them already."""
        times = times or self.times(Workload.of(self.costs, demand, layout.micro_batches))
        if self._offloaded:
            layout, times = coarsened(layout, times, self._owners)
        return simulate(self.schedule(layout), times, self.devices, self._is_one_process, self._load_seconds.tolist())

    def estimate(self, demand: Demand, table: Sequence[Sequence[float]], *, is_chain: bool = False) -> np.ndarray:
        """The time of many equal micro-batches, in closed form, to choose which layouts are worth simulating.

        Each entry of `table` is their count, and then their shape as `Workload.of_shapes` takes it. With `is_chain`
        they are the chunks of one row. Loads are left out, since they take as long for every shape.
        """
        counts = np.array([[count] for count, *_ in table])
        times = self.times(Workload.of_shapes(self.costs, demand, [shape for _, *shape in table]))
        host_pace = times.host.sum((0, 2))[:, None] * self._is_one_process
        pace = np.maximum(self.by_stage(times.total.sum(0)) @ self._sharing, host_pace)[:, self._owners]
        total = times.total[:2, :, :-1]  # No head is lent.
        seconds = total.sum(0)  # [shape, virtual stage]
        # Chunks fill the pipeline, drain it, and then do both again backwards. Forwards alone do so once.
        if is_chain or (not demand.backward and len(self._owners) == len(self.devices)):
            return (seconds.sum(1, keepdims=True) + (counts - 1) * pace).max(1)
        if (rounds := len(self._owners) // len(self.devices)) > 1 and not self._is_offloaded:
            # An interleaved pipeline is full once a micro-batch has passed one round of virtual stages.
            filled = seconds[:, : len(self.devices) - 1].sum(1, keepdims=True) + counts * pace
            return np.maximum(filled, seconds.sum(1, keepdims=True) + (counts - 1) * pace / rounds).max(1)
        # A stage waits for those before it once. While later ones work, it gets on with other micro-batches.
        busy = seconds.cumsum(1) + (counts - 1) * pace
        return np.maximum(busy, seconds.sum(1, keepdims=True) + (counts - 1) * total.min(0)).max(1)

    def work_seconds(self, demand: Demand, micro_batches: Sequence[MicroBatch]) -> float:
        """The sum of all stages' time. A GPU that the host cannot keep up with counts at the host's pace."""
        host, device = self._stage_seconds(demand, micro_batches)
        host_pace = host.sum() if self._is_one_process else host
        return float(np.where(self._is_queued, np.maximum(device, host_pace), device).sum())

    def marked(self, demand: Demand, layout: Layout) -> Layout:
        """`layout`, with `is_host_bound` if its stages could overlap but each spends nearly all its time in Python."""
        if self._offloaded or not self._is_one_process or min(len(self.devices), len(layout.micro_batches)) == 1:
            return layout
        host, device = self._stage_seconds(demand, layout.micro_batches)
        device -= host * ~self._is_queued
        bound = replace(layout, is_host_bound=True)
        is_bound = (device < _MOST_DEVICE_SHARE * host).all() and not self.excess_bytes(demand, bound, self.can_train())
        return bound if is_bound else layout

    def hiding_tokens(self) -> np.ndarray:
        """For each stage, the tokens whose forward takes as long as its offloaded weights take to load."""
        token_seconds = [clock.token_seconds(Kind.FORWARD).sum() for clock in self._clocks]
        return np.ceil(self.by_stage(self._load_seconds) / token_seconds)

    def _stage_seconds(self, demand: Demand, micro_batches: Sequence[MicroBatch]) -> tuple[np.ndarray, np.ndarray]:
        """Of the host and of the device, for each stage."""
        times = self.times(Workload.of(self.costs, demand, micro_batches))
        return self.by_stage(times.host.sum((0, 1))), self.by_stage(times.device.sum((0, 1)))

    def _most_tokens(self) -> int:
        """In a micro-batch. On GPUs it is doubled while the host could not stay well ahead of the slowest stage."""
        tokens = max(clock.speed.most_tokens for clock in self._clocks)
        if not self._is_queued.all():
            return tokens
        hosts = [clock.host_seconds().sum() for clock in self._clocks]
        host_seconds = sum(hosts) if self._is_one_process else max(hosts)
        token_seconds = (self._sharing @ [clock.token_seconds().sum() for clock in self._clocks]).max()
        while tokens < _MOST_TOKENS_TO_HIDE_THE_HOST and tokens * token_seconds < _HOST_MARGIN * host_seconds:
            tokens *= 2
        return tokens
