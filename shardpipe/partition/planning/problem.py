"""One step of one model on given devices, and the best plan for it."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Self

import numpy as np
import torch

from shardpipe.partition.decision import Decision, decide
from shardpipe.partition.facts import Facts
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.schedule import schedule_for
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.masks import takes_masks
from shardpipe.partition.model.placement import Placement, dealt
from shardpipe.partition.model.stage_cache import least_width
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.planning.candidates import best_layout, fixed_layout, layouts
from shardpipe.partition.planning.costs import Costs, Mode, Options, Workload
from shardpipe.partition.planning.cuts import best_cuts
from shardpipe.partition.planning.forecast import Forecast, Store
from shardpipe.partition.planning.generating import Figures, Generation
from shardpipe.partition.planning.machine import Machine, is_gpu
from shardpipe.partition.planning.memory import Memory
from shardpipe.partition.planning.notes import caveats
from shardpipe.partition.planning.plan import OPTIMIZER_COPIES, Plan, StagePlan, Step
from shardpipe.partition.planning.timing import Clock
from shardpipe.partition.rules import PADDING, PIPELINE

LEAST_STEP = Step(batch_size=1, seq_len=4)
_WEIGHED_MICRO_BATCHES = 128  # A pipeline is in its steady state long before.
# Of a larger batch, rows are laid out until they have so many tokens of their own, within these bounds.
_LAID_OUT_TOKENS, _LEAST_LAID_OUT_ROWS, _MOST_LAID_OUT_ROWS = 2**17, 1024, 8192
# Each round of virtual stages sends every hidden state once more, which the simulator does not count.
_MOST_CHOSEN_ROUNDS, _ROUND_MARGIN = 4, 1.04
# If the labels are unknown: the weight of time lost in a call with few labels, against that lost in one with all. The
# former tend to share a prefix, and so are short. But if the head can be lent, the latter win their time back.
_LIGHT_SHARE, _LIGHT_SHARE_IF_LENDABLE = 0.5, 2.0


@dataclass(frozen=True)
class Problem:
    anatomy: Anatomy
    devices: tuple[torch.device, ...]
    blocks: tuple[range, ...] | None  # If the user chose them.
    budgets: dict[torch.device, int]
    step: Step
    recompute: bool
    micro_batch_size: int | None
    machine: Machine
    notes: tuple[str, ...] = ()
    virtual_stages: int | None = 1  # For each stage. With None, as many as simulate clearly fastest.
    may_train: bool = True  # If not, the step must have new tokens, and is `generate` alone.

    def __post_init__(self) -> None:
        if self.step.new_tokens and self.anatomy.task is not Task.LM:
            raise ValueError(
                f"this model is a {self.anatomy.task.noun}, which cannot generate: leave out `new_tokens`."
            )

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.anatomy, self.devices, self.machine)

    def with_step(self, step: Step, notes: tuple[str, ...] = ()) -> Self:
        changed = replace(self, step=step, notes=notes)
        vars(changed)["costs"] = self.costs
        return changed

    @cached_property
    def _rows(self) -> int:
        """Those that are laid out. More would repeat the same micro-batches, and only make planning slower."""
        step = self.step
        own_tokens = max(step.seq_len - step.prefix_len, 1)
        rows = min(max(_LAID_OUT_TOKENS // own_tokens, _LEAST_LAID_OUT_ROWS), _MOST_LAID_OUT_ROWS)
        rows = max(rows, 2 * len(self.devices) * (self.micro_batch_size or 0))  # Enough to fill the pipeline.
        return min(rows, step.batch_size)

    def _for_all_rows(self, count: int) -> int:
        return math.ceil(count * self.step.batch_size / self._rows)

    @cached_property
    def generation(self) -> Generation | None:
        step = self.step
        if not step.new_tokens:
            return None
        decision, head, length = (
            self._decision(embeds_need_gradient=False),
            self.costs.head,
            step.prompt_length + step.seq_len,
        )
        lines = self._tree(decision, length, length)
        forks = tuple(fork for fork in lines.forks if fork < length)  # Repeated rows are one leaf.
        may_pad = decision.allows(PADDING) and all(each.is_by_token for each in self.costs.any_trace.held)
        contexts = replace(
            self._demand(Tree((length,) * len(forks), forks), decision, may_pad),
            has_logits=head is not None and not head.is_fused,
            backward=False,
            inputs_need_gradient=False,
        )
        return Generation(self.anatomy, self.costs, step, lines, contexts)

    @cached_property
    def demand(self) -> Demand:
        """What the engine will ask of the sizer for this step. If it only generates, for the contexts."""
        step, anatomy, costs = self.step, self.anatomy, self.costs
        if self.generation is not None and not self.may_train:
            return self.generation.demand
        is_to_inputs = not step.prompt_length and not costs.weights[1].any()
        embeds_bytes = step.batch_size * step.seq_len * anatomy.width * anatomy.dtype.itemsize
        labels = max(step.seq_len - (step.prompt_length == 0), 1)
        decision = self._decision(embeds_need_gradient=is_to_inputs)
        may_pad = decision.allows(PADDING)
        length = step.prompt_length + max(step.seq_len - may_pad, 1)  # The last token predicts none.
        count = min(step.labels_per_row or labels, labels)
        return replace(
            self._demand(self._tree(decision, length, length - 1), decision, may_pad),
            label_counts=(count,) * self._rows,
            label_starts=(max(length - count, 0),) * self._rows,
            inputs_need_gradient=is_to_inputs or step.prompt_length > 0,
            input_bytes=embeds_bytes * is_to_inputs,
            input_gradient_bytes=embeds_bytes * is_to_inputs,
            may_lend=decision.allows("lend_head"),
        )

    def _tree(self, decision: Decision, length: int, most_common: int) -> Tree:
        step = self.step
        prompt = step.prompt_length if decision.allows("share_prompt") else 0
        common = min(prompt + (step.prefix_len if decision.allows("share_prefix") else 0), most_common)
        forks = (common if row % (step.group_size or step.batch_size) else prompt for row in range(1, self._rows))
        return Tree((length,) * self._rows, (0, *forks))

    def _demand(self, tree: Tree, decision: Decision, may_pad: bool) -> Demand:
        """What does not depend on the kind of call."""
        step, anatomy = self.step, self.anatomy
        return Demand(
            tree=tree,
            has_prompt=step.prompt_length > 0,
            may_chunk=decision.allows("token_chunks"),
            in_place=decision.allows("in_place"),
            may_pad=may_pad,
            least_width=decision.facts.least_width,
            pack_limit=sys.maxsize if decision.allows("pack") else 0,
            more_rows=step.batch_size - self._rows,
            round_up_to=anatomy.padding_limit
            if may_pad and any(device.type != "cpu" for device in self.devices)
            else 0,
        )

    def _decision(self, *, embeds_need_gradient: bool) -> Decision:
        """No probe can run without weights, so a trace of the blocks and the config say what the model can share."""
        trace, anatomy = self.costs.any_trace, self.anatomy
        is_by_token = all(each.is_by_token for each in trace.held)
        takes_packs = is_by_token and takes_masks(anatomy) and "position_ids" in anatomy.keywords
        facts = Facts(
            anatomy=anatomy,
            sharing_objection=None if trace.takes_cache else "its blocks take no cache",
            pack_objection=None if takes_packs else "its blocks take no mask or positions, or keep a state",
            least_width=least_width(trace.held),
            micro_batch_size=self.micro_batch_size,
            row_count=self.step.batch_size,
            longest=self.step.prompt_length + self.step.seq_len,
            embeds_need_gradient=embeds_need_gradient,
        )
        return decide(facts)

    def forecast(self, placement: Placement) -> Forecast:
        return Forecast(self.costs, self._mode, placement, self.budgets, self.step.optimizer)

    def generation_figures(self, placement: Placement) -> Figures:
        """For each stage, with the micro-batches that the engine will choose for the contexts."""
        if (generation := self.generation) is None:
            return Figures(*np.zeros((2, len(self.devices))))
        forecast = Forecast(self.costs, generation.mode, placement, self.budgets, self.step.optimizer, self._store)
        return generation.placed(placement, generation.layout(forecast, placement, self.micro_batch_size))

    def _peak_bytes(self, forecast: Forecast, placement: Placement, layout: Layout) -> np.ndarray:
        generating = self.generation_figures(placement).peak
        return np.maximum(generating, forecast.peak_bytes(self.demand, layout)) if self.may_train else generating

    def _excess_bytes(self, forecast: Forecast, placement: Placement, layout: Layout) -> dict[torch.device, int]:
        """For each device that would pass its budget in either call, by how much."""
        excess = forecast.excess_bytes(self.demand, layout)
        if self.generation is not None:
            peaks = self._peak_bytes(forecast, placement, layout).astype(int)
            for device, budget in self.budgets.items():
                if (over := int(peaks[[each == device for each in self.devices]].sum()) - budget) > 0:
                    excess[device] = max(over, excess.get(device, 0))
        return excess

    def is_described_by(self, plan: Plan) -> bool:
        """Whether the plan's figures are for these weights, settings and devices."""
        weights = self.forecast(plan.placement).weight_bytes.tolist()
        settings = self.budgets, self.recompute, self.micro_batch_size, self.virtual_stages
        has_our_weights = weights == [stage.weight_bytes for stage in plan.stages]
        # A plan from a file does not say which GPUs it was made for.
        has_our_gpus = plan.machine == self.machine if plan.machine else not any(map(is_gpu, self.devices))
        its_settings = plan.budgets, plan.recompute, plan.micro_batch_size, plan.virtual_stages
        return has_our_weights and has_our_gpus and settings == its_settings

    def solve(self, *, labels_unknown: bool = False) -> Plan | None:
        """None if nothing fits."""
        most = 1 if len(self.devices) == 1 else min(self.costs.blocks // len(self.devices), _MOST_CHOSEN_ROUNDS)
        choices = [self.virtual_stages] if self.virtual_stages else range(1, most + 1)
        solved = [(rounds, found) for rounds in choices if (found := self._solve(rounds, labels_unknown))]
        return min(solved, key=lambda each: each[1][0] * _ROUND_MARGIN ** each[0])[1][1] if solved else None

    def _solve(self, rounds: int, labels_unknown: bool) -> tuple[float, Plan] | None:
        """The faster of two plans, since cuts and layout depend on each other: for the fastest and smallest layout.

        Interleaved stages get as many blocks as they would in one piece, and at least one for each round.
        """
        found = {self.blocks}
        if self.blocks is None:
            choices = product((self._smallest, self._fastest()), self._generation_tables)
            found = {self._cut(layout, floor, labels_unknown, rounds) for layout, floor in choices}
        cuts = sorted(filter(None, found), key=str)
        plans = [self._plan(dealt([len(each) for each in blocks], rounds)) for blocks in cuts]
        return min(filter(None, plans), key=lambda each: each[0], default=None)

    def least_excess(self) -> dict[torch.device, int]:
        """How far the devices are over their budgets, with the cuts that come nearest."""
        memory = np.maximum(self._memory(self._smallest), self._generation_tables[0])
        shares = np.array([self.budgets[device] / Counter(self.devices)[device] for device in self.devices])
        blocks = self.blocks or self._unbounded_cut(memory / shares[:, None, None])
        placement = Placement(self.devices, blocks)
        return self._excess_bytes(self.forecast(placement), placement, self._smallest)

    @property
    def _store(self) -> Store | None:
        return None

    @property
    def _mode(self) -> Mode:
        return Mode.of(self.costs, self.demand, self.recompute)

    @cached_property
    def _smallest(self) -> Layout:
        return fixed_layout(self.demand, self.micro_batch_size or 1)

    def _fastest(self) -> Layout:
        if self.micro_batch_size is not None:
            return self._smallest
        blocks = self._unbounded_cut(self._seconds(self._smallest, self.demand))
        return next(layouts(self.forecast(Placement(self.devices, blocks)), self.demand))

    def _plan(self, blocks: tuple[Sequence[int], ...]) -> tuple[float, Plan] | None:
        placement = Placement(self.devices, blocks)
        forecast, demand = self.forecast(placement), self.demand
        layout = self._smallest if self.micro_batch_size else best_layout(forecast, demand)[0]
        if self._excess_bytes(forecast, placement, layout):
            return None
        return self._plan_of(forecast, placement, forecast.marked(demand, layout))

    def _plan_of(self, forecast: Forecast, placement: Placement, layout: Layout) -> tuple[float, Plan]:
        """The step's simulated time, and the plan."""
        demand, blocks = self.demand, placement.blocks
        weights, caches = forecast.weight_bytes, self.generation_figures(placement).cache
        peaks = self._peak_bytes(forecast, placement, layout)
        seconds, busy = forecast.outcome(demand, layout)
        stages = tuple(
            StagePlan(
                device,
                blocks[i],
                int(weights[i]),
                int(peaks[i]),
                self.budgets[device],
                round(busy[i], 3),
                cache_bytes=int(caches[i]),
            )
            for i, device in enumerate(self.devices)
        )
        name, dtype = type(self.anatomy.model).__name__, str(self.anatomy.dtype).removeprefix("torch.")
        settings = self._for_all_rows(len(layout.micro_batches)), self.recompute, self.micro_batch_size
        why_direct = self._decision(embeds_need_gradient=False).reasons.get(PIPELINE)
        notes = self.notes + self.machine.assumptions(self.devices)
        notes += tuple(caveats(self.anatomy, self.costs.any_trace, self.step, demand, why_direct))
        return seconds, Plan(stages, name, dtype, self.step, *settings, notes, self.machine)

    def _cut(self, layout: Layout, floor: np.ndarray, labels_unknown: bool, least: int) -> tuple[range, ...] | None:
        """`floor` is a table of the memory that is needed whatever `layout` takes."""
        seconds = self._seconds(layout, self.demand)
        if labels_unknown:  # Lose least against both the best cuts for all labels, and the best for few.
            few = tuple(count // 16 for count in self.demand.label_counts)
            light = self._seconds(layout, replace(self.demand, label_counts=few))
            share = _LIGHT_SHARE_IF_LENDABLE if self.demand.may_lend else _LIGHT_SHARE
            seconds = np.maximum(seconds, self._slowest(seconds) + share * (light - self._slowest(light)))
        seconds = np.where(np.triu(np.ones(seconds.shape[1:], bool), least), seconds, math.inf)
        return best_cuts(seconds, np.maximum(self._memory(layout), floor), self.devices, self.budgets)

    def _unbounded_cut(self, table: np.ndarray) -> tuple[range, ...]:
        blocks = best_cuts(table, np.zeros_like(table), self.devices, self.budgets)
        assert blocks is not None
        return blocks

    def _slowest(self, seconds: np.ndarray) -> float:
        return max(seconds[i, blocks.start, blocks.stop] for i, blocks in enumerate(self._unbounded_cut(seconds)))

    @cached_property
    def _options(self) -> list[tuple[list[range], Options, Clock, Memory]]:
        """For each stage, the ranges that leave a block for every other stage."""
        count, stages, result = self.costs.blocks, len(self.devices), []
        for stage in range(stages):
            ranges = [range(*ends) for ends in combinations(range(stage, count - stages + stage + 2), 2)]
            ranges = [r for r in ranges if (stage > 0 or r.start == 0) and (stage < stages - 1 or r.stop == count)]
            options = Options(self.costs, self._mode, self.devices, stage, [[blocks] for blocks in ranges])
            result.append((ranges, options, Clock(options), Memory(options)))
        return result

    def _table(self, values: list[np.ndarray]) -> np.ndarray:
        table = np.full((len(self.devices), self.costs.blocks + 1, self.costs.blocks + 1), math.inf)
        for stage, (ranges, *_) in enumerate(self._options):
            table[stage, [blocks.start for blocks in ranges], [blocks.stop for blocks in ranges]] = values[stage]
        return table

    def _seconds(self, layout: Layout, demand: Demand) -> np.ndarray:
        workload = Workload.of(self.costs, demand, _weighed(layout).micro_batches)
        return self._table([each.total(clock.times(workload).total.sum((0, 1))) for _, each, clock, _ in self._options])

    def _memory(self, layout: Layout) -> np.ndarray:
        layout, demand = _weighed(layout), self.demand
        workload = Workload.of(self.costs, demand, layout.micro_batches)
        copies, rows = 1 + OPTIMIZER_COPIES[self.step.optimizer], len(demand.tree) + demand.more_rows
        schedule = schedule_for(range(len(self.devices)), layout, is_offloaded=False)
        stages = zip(self._options, schedule.programs, strict=True)
        return self._table([memory.peaks(workload, own, layout, copies, rows).device for (*_, memory), own in stages])

    @cached_property
    def _generation_tables(self) -> list[np.ndarray]:
        """The peaks of `generate`, with the contexts' fastest layout and with their smallest."""
        if (generation := self.generation) is None:
            return [np.zeros(())]
        found = [fixed_layout(generation.demand, self.micro_batch_size or 1)]
        if self.micro_batch_size is None:
            placement = Placement(self.devices, self._unbounded_cut(self._seconds(self._smallest, self.demand)))
            forecast = Forecast(self.costs, generation.mode, placement, self.budgets, self.step.optimizer)
            found.insert(0, next(layouts(forecast, generation.demand)))
        ranges = [ranges for ranges, *_ in self._options]
        return [self._table(generation.peaks_of(self.devices, ranges, each, _weighed(each))) for each in found]


def _weighed(layout: Layout) -> Layout:
    """The start of `layout`, which is enough to compare cuts by."""
    last = _WEIGHED_MICRO_BATCHES - 1
    start = (each._replace(held_until=min(each.held_until, last)) for each in layout.micro_batches[: last + 1])
    return replace(layout, micro_batches=tuple(start))
