"""The memory of `generate`: its cache, and the most that a stage holds beside it.

A stage computes the contexts and keeps what they leave, moves that into the cache, and then takes one token a line at a
time. Its peak is the highest of the three.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.partition.layout.cache_layout import CacheLayout
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.schedule import Program, schedule_for
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.planning.attention import Kernels
from shardpipe.partition.planning.candidates import best_layout, fixed_layout
from shardpipe.partition.planning.costs import Costs, Mode, Options, Workload
from shardpipe.partition.planning.forecast import Forecast
from shardpipe.partition.planning.generation_trace import trace_generation
from shardpipe.partition.planning.memory import Memory, in_transit_bytes
from shardpipe.partition.planning.meter import TERMS, terms_of
from shardpipe.partition.planning.plan import OPTIMIZER_COPIES, Step
from shardpipe.partition.planning.tracing import MASKED, in_form
from shardpipe.partition.planning.waves import ActivationPolicy, in_one_wave, in_waves

_LOOP_BYTES = 44  # For each logit: the loop's copy, the last step's scores, and what `top_p` sorts and sums, in fp32.
_MOVED_COPIES = 2  # Of one block's state, while its keys and then its values are joined and sorted into the cache.


class Figures(NamedTuple):
    """In bytes, for each option or for each stage."""

    cache: np.ndarray
    peak: np.ndarray


class Generation:
    """`generate` on the rows of a step. If only some of them are laid out, the figures are scaled up from those."""

    def __init__(self, anatomy: Anatomy, costs: Costs, step: Step, lines: Tree, contexts: Demand) -> None:
        """`lines` has a leaf for each row that is laid out. `contexts` is the call that computes the distinct ones."""
        self.demand, self.mode = contexts, Mode.of(costs, contexts, recompute=False)
        self._costs, self._step = costs, step
        self._scale, self._keys = step.batch_size / len(lines), max(lines.lengths) + step.new_tokens - 1
        self._has_cache = step.new_tokens > 1  # The last new token is never computed.
        self._trace = cache(partial(trace_generation, anatomy))
        layout = CacheLayout.of(lines)
        size = in_form(costs.any_trace.keys_values[0], MASKED)
        by_line = size @ terms_of(1, 0, 0)
        self._by_token = size @ terms_of(1, 1, 1) - by_line
        own = step.batch_size * (by_line + self._by_token * layout.own_width)
        # [part], before the first step and after the last.
        self._filled = own + self._by_token * layout.held.shape[1] * self._scale
        self._grown = self._filled + self._by_token * step.batch_size * (step.new_tokens - 1)
        self._own = own + self._grown - self._filled

    def layout(self, forecast: Forecast, placement: Placement, rows: int | None) -> Layout:
        """The contexts' micro-batches, as the engine chooses them. `rows` is the user's `micro_batch_size`."""
        demand, policy = self.demand, ActivationPolicy(recompute=False, parks=False)
        if placement.offloaded:
            return in_one_wave(forecast, demand, policy, rows) or in_waves(forecast, demand, policy, rows)[0]
        return fixed_layout(demand, rows) if rows else best_layout(forecast, demand)[0]

    def placed(self, placement: Placement, layout: Layout) -> Figures:
        """For each stage."""
        owners = [each.stage for each in placement.virtual_stages]
        programs = schedule_for(owners, layout, is_offloaded=bool(placement.offloaded)).programs
        workload, in_transit = Workload.of(self._costs, self.demand, layout.micro_batches), 0.0
        if len(owners) > len(placement.devices):
            in_transit = in_transit_bytes(self._costs, workload, programs[0])
        stages = (Options.placed(self._costs, self.mode, placement, stage) for stage in range(len(programs)))
        figures = [
            self._figures(options, workload, program, layout, layout, placement.prefetches, in_transit)
            for options, program in zip(stages, programs, strict=True)
        ]
        return Figures(*map(np.concatenate, zip(*figures, strict=True)))

    def peaks_of(
        self, devices: Sequence[torch.device], ranges: Sequence[Sequence[range]], layout: Layout, start: Layout
    ) -> list[np.ndarray]:
        """For each stage, with each of its `ranges`. `start` has enough of `layout` to fill the pipeline."""
        programs = schedule_for(range(len(devices)), start, is_offloaded=False).programs
        workload = Workload.of(self._costs, self.demand, start.micro_batches)
        stages = (Options(self._costs, self.mode, devices, i, [[x] for x in own]) for i, own in enumerate(ranges))
        return [
            self._figures(options, workload, program, start, layout).peak
            for options, program in zip(stages, programs, strict=True)
        ]

    def _figures(
        self,
        options: Options,
        workload: Workload,
        program: Program,
        start: Layout,
        layout: Layout,
        prefetches: bool = True,
        in_transit: float = 0.0,
    ) -> Figures:
        """`workload` and `program` are for `start`."""
        gpu = self._costs.machine.gpu(options.device)
        trace = self._trace(Kernels(gpu.capability) if gpu and options.device.type == "cuda" else Kernels())
        options.trace = replace(options.trace, recomputing=trace.contexts)
        memory, rows, copies = (
            Memory(options, prefetches),
            self._step.batch_size,
            1 + OPTIMIZER_COPIES[self._step.optimizer],
        )
        if self._has_cache:  # What later micro-batches read is among what all of them keep.
            workload = replace(workload, is_read=np.zeros_like(workload.is_read))
        computing = memory.peaks(workload, program, start, copies, rows).device + in_transit
        resting, (logits, in_loop) = memory.resting_bytes(workload, copies, rows), self._logits_bytes(options)
        computing += logits  # A micro-batch's, before they join the contexts' logits, which stay to the end.
        if not self._has_cache:
            return Figures(np.zeros_like(resting), np.maximum(computing, resting + in_loop) + logits)

        def total(by_part: np.ndarray) -> np.ndarray:
            return options.total(by_part @ options.owns)

        def largest(by_part: np.ndarray) -> np.ndarray:
            return options.split((by_part[:, None] * options.owns).max(0)).max(0)

        left = sum(terms_of(*each.shape, each.keys) for each in layout.micro_batches) * self._scale
        size, buffers, _ = options.trace.keys_values
        kept = np.max([in_form(buffers, form) @ left for form in range(buffers.shape[1] // TERMS)], 0)
        moved = np.maximum(in_form(size, MASKED) @ left, self._filled)
        filling = total(np.maximum(kept, self._filled)) + _MOVED_COPIES * largest(moved)
        # A block's own state is copied when it grows or lines end. What they share is too, unless read in place.
        copied = self._own if trace.in_place else np.maximum(self._own, self._by_token * rows * self._keys)
        running = (trace.step @ terms_of(rows, 1, self._keys)).max() + largest(copied)
        stepping = total(self._grown) + running + 2 * logits + in_loop
        peak = np.maximum(computing + total(kept), resting + np.maximum(filling, stepping)) + logits
        return Figures(total(self._grown), peak)

    def _logits_bytes(self, options: Options) -> tuple[np.ndarray, float]:
        """One copy at the head; and all that transformers' loop holds, on the first stage or on every rank."""
        costs = self._costs
        entries = self._step.batch_size * (costs.head.vocab if costs.head else 0)
        runs_loop = options.is_first_stage or not costs.machine.is_one_process
        at_head = options.total(options.is_last) * entries * costs.dtype.itemsize
        return at_head, entries * _LOOP_BYTES * runs_loop
