"""The memory and time of a call on stages that are already placed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.schedule import one_f_one_b
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.planning.costs import Costs, Load, Mode, Options
from shardpipe.partition.planning.memory import Memory
from shardpipe.partition.planning.plan import OPTIMIZER_COPIES
from shardpipe.partition.planning.simulator import Clock, Outcome, Times, sharing, simulate

Budgets = Mapping[torch.device, int]
_HOST_MARGIN, _MOST_TOKENS_TO_HIDE_THE_HOST = 1.5, 16384
_MOST_DEVICE_SHARE = 0.25  # Of the host's time, on each stage of a call that is limited by the host.


class Forecast:
    def __init__(self, costs: Costs, mode: Mode, placement: Placement, budgets: Budgets, optimizer: str | None) -> None:
        self.costs, self.devices, self._budgets = costs, placement.devices, budgets
        stages = [Options(costs, mode, self.devices, i, [blocks]) for i, blocks in placement.virtual_stages]
        self._memories, self._clocks = list(map(Memory, stages)), list(map(Clock, stages))
        owners = [virtual_stage.stage for virtual_stage in placement.virtual_stages]
        self._sharing = sharing(self.devices)[np.ix_(owners, owners)]
        self.can_overlap = not self._sharing.all()
        self.can_lend = not self._sharing[0, -1]
        self._is_one_process = costs.machine.is_one_process
        self.most_tokens = self._most_tokens()
        self.weight_bytes = np.concatenate([memory.weight_bytes for memory in self._memories])
        self._trained_bytes = np.concatenate([memory.trained_bytes for memory in self._memories])
        self._optimizer_copies = OPTIMIZER_COPIES[optimizer]

    def _most_tokens(self) -> int:
        """In a micro-batch. On GPUs it is doubled while the host could not stay well ahead of the slowest stage."""
        tokens = max(clock.speed.most_tokens for clock in self._clocks)
        if not all(clock.speed.is_queued for clock in self._clocks):
            return tokens
        hosts = np.concatenate([clock.host_seconds() for clock in self._clocks])
        host_seconds = hosts.sum() if self._is_one_process else hosts.max()
        token_seconds = (self._sharing @ np.concatenate([clock.token_seconds() for clock in self._clocks])).max()
        while tokens < _MOST_TOKENS_TO_HIDE_THE_HOST and tokens * token_seconds < _HOST_MARGIN * host_seconds:
            tokens *= 2
        return tokens

    def peak_bytes(self, demand: Demand, layout: Layout, is_training: bool = True) -> np.ndarray:
        """Of each stage. In training, a gradient and the optimizer's state are there before the call."""
        load = Load.of(self.costs, demand, layout.micro_batches)
        schedule = one_f_one_b(len(self.devices), layout.micro_batches, layout.lookahead)
        copies = (1 + self._optimizer_copies) * is_training
        stages = zip(self._memories, schedule.stages, strict=True)
        return np.concatenate([each.peak_bytes(load, own, copies, layout.is_host_bound) for each, own in stages])

    def excess_bytes(self, demand: Demand, layout: Layout, is_training: bool = True) -> dict[torch.device, int]:
        """For each device that would pass its budget, by how much."""
        return self._excess(self.peak_bytes(demand, layout, is_training))

    def _excess(self, peaks: np.ndarray) -> dict[torch.device, int]:
        excess = {device: -budget for device, budget in self._budgets.items()}
        for device, peak in zip(self.devices, peaks.tolist(), strict=True):
            excess[device] += int(peak)
        return {device: size for device, size in excess.items() if size > 0}

    def can_train(self) -> bool:
        return not self._excess(self.weight_bytes + (2 + self._optimizer_copies) * self._trained_bytes)

    def times(self, load: Load) -> Times:
        stages = [clock.times(load) for clock in self._clocks]
        return Times(*(np.concatenate(each, axis=2) for each in zip(*stages, strict=True)))

    def marked(self, demand: Demand, layout: Layout) -> Layout:
        """`layout`, marked if its stages could overlap but each spends nearly all its time in Python."""
        if not self._is_one_process or min(len(self.devices), len(layout.micro_batches)) == 1:
            return layout
        times = self.times(Load.of(self.costs, demand, layout.micro_batches))
        host, device = times.host.sum((0, 1)), times.device.sum((0, 1))
        device -= host * [not clock.speed.is_queued for clock in self._clocks]
        bound = replace(layout, is_host_bound=True)
        is_bound = (device < _MOST_DEVICE_SHARE * host).all() and not self.excess_bytes(demand, bound, self.can_train())
        return bound if is_bound else layout

    def work_seconds(self, demand: Demand, micro_batches: Sequence[MicroBatch]) -> float:
        """Of all stages, with the host's time for each micro-batch."""
        times = self.times(Load.of(self.costs, demand, micro_batches))
        host, device = times.host.sum((0, 1)), times.device.sum((0, 1))
        host_pace = host.sum() if self._is_one_process else host
        is_queued = [clock.speed.is_queued for clock in self._clocks]
        return float(np.where(is_queued, np.maximum(device, host_pace), device).sum())

    def outcome(self, demand: Demand, layout: Layout, times: Times | None = None) -> Outcome:
        times = times or self.times(Load.of(self.costs, demand, layout.micro_batches))
        schedule = one_f_one_b(len(self.devices), layout.micro_batches, layout.lookahead)
        return simulate(schedule, times, self.devices, self._is_one_process)

    def estimate(self, demand: Demand, table: Sequence[Sequence[float]], *, is_chain: bool = False) -> np.ndarray:
        """Without simulating, for each count and shape as in `Load.of_shapes`: the time of so many micro-batches."""
        counts = np.array([[count] for count, *_ in table])
        times = self.times(Load.of_shapes(self.costs, demand, [shape for _, *shape in table]))
        stages = times.total.sum(0)
        pace = np.maximum(stages @ self._sharing, times.host.sum((0, 2))[:, None] * self._is_one_process)
        if is_chain:  # Chunks fill the pipeline, drain it, and then do both again backwards.
            return (stages.sum(1, keepdims=True) + (counts - 1) * pace).max(1)
        # A stage waits for those before it once. While later ones work, it gets on with other micro-batches.
        busy = stages.cumsum(1) + (counts - 1) * pace
        return np.maximum(busy, stages.sum(1, keepdims=True) + (counts - 1) * times.total[:2].min(0)).max(1)
