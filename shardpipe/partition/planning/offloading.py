"""A step whose model may be offloaded: dealing the blocks out, and choosing those that stay resident."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.model.placement import Placement, as_blocks
from shardpipe.partition.planning.costs import Options
from shardpipe.partition.planning.forecast import Forecast, Store
from shardpipe.partition.planning.plan import Plan, Step
from shardpipe.partition.planning.problem import LEAST_STEP, Problem
from shardpipe.partition.planning.timing import LOADED_BYTES_PER_SECOND, Clock
from shardpipe.partition.planning.units import format_bytes
from shardpipe.partition.planning.waves import ActivationPolicy, activation_policies, in_one_wave, in_waves
from shardpipe.partition.weights.offloaded import HOST

_LEAST_OFFLOADED = 2  # Blocks, on a stage that has any. To offload only one would save no memory.


@dataclass(frozen=True, kw_only=True)
class OffloadProblem(Problem):
    store: Store

    def solve(self, *, labels_unknown: bool = False) -> Plan | None:
        """Nothing is offloaded if all fits, and prefetching is given up last.

        With `labels_unknown` the step is only a guess. Then None is returned if a smaller step could prefetch.
        """
        resident = super().solve(labels_unknown=labels_unknown)
        if resident or not self._all_offloaded(True).offloaded:
            return resident
        plan = self._offloaded_plan(prefetches=True, is_guess=labels_unknown)
        if plan is None and not (labels_unknown and self.with_step(LEAST_STEP)._offloaded_plan(True, is_guess=True)):
            plan = self._offloaded_plan(prefetches=False, is_guess=labels_unknown)
        return plan

    def forecast(self, placement: Placement) -> Forecast:
        return self._forecast(placement, self.recompute) if placement.offloaded else super().forecast(placement)

    def is_described_by(self, plan: Plan) -> bool:
        return plan.offload in (None, self.store.kind) and super().is_described_by(plan)

    def least_excess(self) -> dict[torch.device, int]:
        placement, policy = self._all_offloaded(False), self._policies[-1]
        if not placement.offloaded:
            return super().least_excess()
        layout = replace(self._smallest, recompute=policy.recompute, parks=policy.parks, wave=1)
        return self._excess_bytes(self._forecast(placement, policy.recompute), placement, layout)

    def _forecast(self, placement: Placement, recompute: bool) -> Forecast:
        mode = self._mode._replace(recompute=recompute)
        return Forecast(self.costs, mode, placement, self.budgets, self.step.optimizer, self.store)

    @property
    def _store(self) -> Store:
        return self.store

    @property
    def _policies(self) -> list[ActivationPolicy]:
        return activation_policies(self.demand, self.recompute, any(device != HOST for device in self.devices))

    @cached_property
    def _dealt(self) -> tuple[Sequence[int], ...]:
        """In rounds, so that the stages work on neighbouring blocks at once. Faster ones get more in each round."""
        count, stages = self.costs.blocks, range(len(self.devices))
        clocks = (Clock(Options(self.costs, self._mode, self.devices, stage, [[range(count)]])) for stage in stages)
        seconds, shares = np.array([clock.token_seconds().sum() for clock in clocks]), np.ones(len(stages), int)
        while shares.sum() < count:
            shares[((shares + 1) * seconds).argmin()] += 1
        rounds = shares.min()
        sizes = np.diff(np.arange(rounds + 1)[:, None] * shares // rounds, axis=0)  # [round, stage]
        owners = np.tile(stages, rounds).repeat(sizes.ravel())
        return tuple(as_blocks(np.flatnonzero(owners == stage).tolist()) for stage in stages)

    def _all_offloaded(self, prefetches: bool) -> Placement:
        blocks, offloaded = self.blocks or self._dealt, set()
        for device, own in zip(self.devices, blocks, strict=True):
            able = [i for i in own if self.costs.offloadable_bytes[i]]
            if len(able) >= _LEAST_OFFLOADED and (device != HOST or self.store.kind == "disk"):
                offloaded.update(able)
        return Placement(self.devices, blocks, frozenset(offloaded), prefetches)

    def _offloaded_plan(self, prefetches: bool, is_guess: bool) -> Plan | None:
        placement, demand, rows = self._all_offloaded(prefetches), self.demand, self.micro_batch_size
        forecasts = {policy: self._forecast(placement, policy.recompute) for policy in self._policies}
        fitting = [layout for policy, each in forecasts.items() if (layout := in_one_wave(each, demand, policy, rows))]
        if not fitting and not is_guess:
            layout, fits = in_waves(forecasts[self._policies[-1]], demand, self._policies[-1], rows)
            fitting = [layout] * fits
        if self.generation is not None:
            fitting = [
                x for x in fitting if not self._excess_bytes(self._forecast(placement, x.recompute), placement, x)
            ]
        # If the guess had to be shorter than a usual step, real calls will need all the room that is left.
        is_tight = is_guess and self.step.seq_len < min(Step.seq_len, self.anatomy.max_positions or Step.seq_len)
        plans = [
            self._described(placement if is_tight else self._most_resident(placement, each), each) for each in fitting
        ]
        return min(plans, key=lambda each: each[0], default=(0, None))[1]

    def _most_resident(self, placement: Placement, layout: Layout) -> Placement:
        """Makes as many blocks resident as fit, spread evenly, so that each load has as much compute to hide it."""
        peaks = self._peak_bytes(self._forecast(placement, layout.recompute), placement, layout)
        able = [[i for i in blocks if i in placement.offloaded] for blocks in placement.blocks]
        spare = {
            device: budget - peaks[[d == device for d in self.devices]].sum() for device, budget in self.budgets.items()
        }
        counts = []
        for device, own in zip(self.devices, able, strict=True):
            size = np.mean(self.costs.offloadable_bytes[own]) if own else 1
            counts.append(
                max(min(int(spare[device] / Counter(self.devices)[device] / size), len(own) - _LEAST_OFFLOADED), 0)
            )
        while any(counts):
            offloaded = frozenset(i for own, count in zip(able, counts, strict=True) for i in _spread(own, count))
            fewer = replace(placement, offloaded=offloaded)
            excess = self._excess_bytes(self._forecast(fewer, layout.recompute), fewer, layout)
            if not excess:
                return fewer
            over = [count > 0 and device in excess for device, count in zip(self.devices, counts, strict=True)]
            counts = [max(count - (is_over or not any(over)), 0) for count, is_over in zip(counts, over, strict=True)]
        return placement

    def _described(self, placement: Placement, layout: Layout) -> tuple[float, Plan]:
        forecast, kind = self._forecast(placement, layout.recompute), self.store.kind
        seconds, plan = self._plan_of(forecast, placement, layout)
        figures = zip(plan.stages, forecast.offloaded_bytes.tolist(), forecast.hiding_tokens().tolist(), strict=True)
        stages = tuple(
            replace(
                stage,
                visiting=tuple(i for i in stage.blocks if i in placement.offloaded),
                visiting_bytes=int(size),
                hiding_tokens=int(tokens),
            )
            for stage, size, tokens in figures
        )
        return seconds, replace(
            plan,
            stages=stages,
            notes=(*self._notes(placement, layout), *plan.notes),
            offload=kind,
            prefetches=placement.prefetches,
            host_bytes=forecast.host_bytes(self.demand, layout),
            host_budget_bytes=None if np.isinf(self.store.host_budget) else int(self.store.host_budget),
        )

    def _notes(self, placement: Placement, layout: Layout) -> Iterator[str]:
        speed = LOADED_BYTES_PER_SECOND[self.store.kind]
        yield f"Assumed for loading offloaded weights: {speed / 1e9:.0f} GB/s to each stage."
        if layout.parks:
            yield "Blocks run again in backward, and their inputs wait on the host until then."
        elif layout.recompute and not self.recompute:
            yield "Blocks run again in backward, which leaves room for more weights."
        if (waves := self._for_all_rows(layout.waves)) > 1:
            most = "at most " * bool(self.demand.more_rows)
            yield f"The step runs in {most}{waves} waves, and each loads the offloaded blocks again."
        if not placement.prefetches:
            more = format_bytes(self.costs.offloadable_bytes.max())
            yield f"There is room to load one block, so no transfer is hidden. That would take {more} more."


def _spread(blocks: Sequence[int], resident: int) -> list[int]:
    """The blocks that stay offloaded if so many are `resident`, at even distances."""
    count = len(blocks) - resident
    return [blocks[i * len(blocks) // count] for i in range(count)]
