"""The pipelined path: what each stage computes for each micro-batch of a language model's call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.past import in_dtype
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.jobs.job import executing
from shardpipe.engine.jobs.phases import Phase, growth
from shardpipe.engine.jobs.positions import Placer
from shardpipe.engine.jobs.stage_inputs import Inputs, brought
from shardpipe.engine.observers.early_stop import EarlyStop, find_stop, virtual_stages_until
from shardpipe.engine.observers.hidden_states import HiddenStates
from shardpipe.engine.observers.observer import observed
from shardpipe.engine.ranks.group import Outcome
from shardpipe.engine.readouts.head import ModelHead
from shardpipe.engine.readouts.readout import Piece, Readout
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Execution, Frame, Stop, Stopped
from shardpipe.engine.runtime.gradients import Gradients, SharedResults, together
from shardpipe.engine.runtime.joiner import Placing, picked
from shardpipe.engine.runtime.runtime import Runtime
from shardpipe.kernels.dropout import DropoutKeys
from shardpipe.partition.decision import Decision
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.model.in_place import gains_in_place, window_in
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.stage import StageModel
from shardpipe.partition.model.stage_cache import Held, StageCache, State


@dataclass(frozen=True)
class PipelinedJob:
    runtime: Runtime
    rows: TokenRows
    tree: Forest
    layout: Layout
    decision: Decision
    phases: Mapping[int, Sequence[Phase]]  # By micro-batch.

    def run(self, readout: Readout[object], gradients: Gradients | None) -> Outcome:
        assembly, batch = self.rows.assembly, self.rows.batch
        stop, hidden = find_stop(assembly, self.rows.call), readout.hidden_states()
        observers = [EarlyStop(assembly, stop), *filter(None, [hidden])]
        with executing(self.runtime, self.rows, assembly.ties, self.layout, gradients, observers) as execution:
            work = PipelinedWork(self, execution, stop, hidden, readout, gradients)
            needs_threads = self.rows.call.method != "generate" or len(self.layout.micro_batches) > 1
            overlaps = needs_threads and self.decision.allows("overlap")
            self.runtime.execute(work, overlaps=overlaps, needs_threads=needs_threads)
            given = [x for x in (batch.prompt, batch.embeds) if x is not None]
            return Outcome(work.are_mixed_rows_finite(), gradients, given, work.inputs.leaves)


class PipelinedWork:
    """The executor calls its `forward`, `finish` and `release`, in the stages' threads."""

    def __init__(
        self,
        job: PipelinedJob,
        execution: Execution,
        stop: Stop | None,
        hidden: HiddenStates | None,
        readout: Readout[object],
        gradients: Gradients | None,
    ) -> None:
        runtime, rows, assembly = job.runtime, job.rows, job.rows.assembly
        self.execution, self.layout, self.gradients = execution, job.layout, gradients
        self._assembly, self._stages, self._rows, self._tree = assembly, runtime.stages, rows, job.tree
        self._stop, self._hidden, self._readout = stop, hidden, readout
        self._virtual_stages = virtual_stages_until(assembly, stop)
        self.virtual_stage_count = len(self._virtual_stages)
        wiring = assembly.probes.wiring if rows.images is None else rows.images.found.wiring
        replays = job.decision.allows("replay")
        own = (i for i, each in enumerate(self._virtual_stages) if each.stage in runtime.local_stages)
        self._stage_models = {i: assembly.stage_model(i, wiring, replays=replays) for i in own}
        self._phases, self._parts_of_stages = job.phases, cache(partial(assembly.stage_model, wiring=wiring))
        self._past: dict[int, Sequence[State]] = {}
        if (past := rows.batch.past) is not None:
            for i in self._stage_models:
                bring = partial(brought, device=assembly.devices[self._virtual_stages[i].stage], gradients=gradients)
                self._past[i] = past.states(assembly.probes.entries[i], bring)
        self._reads_rows = job.decision.facts.watching.parts_rows and job.decision.facts.watching.changes
        self.inputs, self._placer = Inputs(rows, gradients), Placer(rows, wiring)
        self._may_read_in_place, self._window = job.decision.allows("in_place"), window_in(assembly.anatomy)
        self._slots: dict[int, Slots] = {}
        self._frames: dict[int, Frame] = {}
        self._states: dict[tuple[int, int], State] = {}  # By virtual stage and micro-batch.
        self._shared = SharedResults(is_cut=gradients is not None)
        self._head = ModelHead(assembly, execution, job.decision)
        self._head_input = Site(assembly.anatomy.head or "", is_input=True)
        lends = any(each.lent_head for each in self.layout.micro_batches)
        ends = {assembly.last_stage: assembly.devices[-1]} | ({0: assembly.devices[0]} if lends else {})
        for device in ends.values():
            self._head.prepare(device)
        readout.start(ends, runtime.group.weight)

    def forward(self, virtual_stage: int, index: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        micro_batch, stage_model = self.layout.micro_batches[index], self._stage_models[virtual_stage]
        if index not in self._slots:
            self._slots[index] = Slots.of(self._tree, micro_batch)
        slots = self._slots[index]
        frame = self._frame(virtual_stage, slots, micro_batch)
        if index in self._phases:
            result = self._run_phases(virtual_stage, [*self._phases[index], Phase(-1, micro_batch, slots)], inputs)
        else:
            result, own = self._run_blocks(virtual_stage, stage_model, micro_batch, slots, frame, inputs)
            self._keep(virtual_stage, index, own)
        is_last = virtual_stage == self.virtual_stage_count - 1
        if self._hidden is not None and frame.records is not None:
            frame.records.update({self._head_input: result[0]} if is_last else {})
            self._hidden.collect(Placing(slots.rows, slots.start, slots.table), frame.records)
        if is_last and slots.mixes_rows:
            self.execution.check_finite(result[0])
        if is_last and not micro_batch.lent_head:
            self._frames[index] = frame
        return together(*result) if self.gradients is None else result

    def _run_blocks(
        self,
        virtual_stage: int,
        stage_model: StageModel,
        micro_batch: MicroBatch,
        slots: Slots,
        frame: Frame,
        inputs: tuple[Tensor, ...],
    ) -> tuple[tuple[Tensor, ...], State]:
        """The outputs, and the state that the micro-batch leaves."""
        stage, cache = self._virtual_stages[virtual_stage].stage, self._cache(virtual_stage, micro_batch)
        pack, placing = self._placer.place(slots, self._assembly.devices[stage])
        try:
            if not inputs:
                inputs, placing = (self.inputs.embed(slots, frame),), placing | self.inputs.images(slots)
            with frame.entered():
                result = self._stages[stage](*inputs, stage_model=stage_model, stage_cache=cache, pack=pack, **placing)
        except Stopped as stop:
            result = stop.value
        finally:  # Or a recomputed block would hold the state in a cycle.
            own = {**({} if cache is None else cache.take()), **(frame.keeps or {})}
            (frame.keeps or {}).clear()
        return (result,) if isinstance(result, Tensor) else result, own

    def _run_phases(self, virtual_stage: int, phases: list[Phase], inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The last of `phases` is the micro-batch's own form."""
        blocks, anatomy = self._virtual_stages[virtual_stage].blocks, self._assembly.anatomy
        start, phases = blocks.start, [each for each in phases if not 0 <= each.until < 2 * blocks.start]
        for (until, micro_batch, slots), later in zip(phases, [*phases[1:], None], strict=True):
            ends_here = later is not None and until < 2 * blocks.stop
            stop = (until + 1) // 2 if ends_here else blocks.stop
            site = Site(self._assembly.prefix + anatomy.blocks[stop - 1]) if ends_here and until % 2 else None
            if start < stop:
                frame = replace(self._frame(virtual_stage, slots, micro_batch), deferred=site)
                stage_model = self._parts_of_stages(virtual_stage, blocks=range(start, stop))
                inputs, start = self._run_blocks(virtual_stage, stage_model, micro_batch, slots, frame, inputs)[0], stop
            if later is None or not ends_here:
                break
            x = picked(inputs[0].flatten(0, 1), growth(slots, later.slots).ravel()).unflatten(
                0, later.micro_batch.shape
            )
            if site is not None:
                x = observed(
                    self._rows.call.observers, self._frame(virtual_stage, later.slots, later.micro_batch), site, x
                )
            inputs = (x,)
        return inputs

    def _cache(self, virtual_stage: int, micro_batch: MicroBatch) -> StageCache | None:
        assembly, use, past = self._assembly, self.execution.use, self._rows.batch.past_length
        earlier = [
            {entry: in_dtype(entry, use(x), assembly.anatomy.dtype) for entry, x in state.items()}
            for state in self._past.get(virtual_stage, ())
        ]
        earlier += [{entry: use(x) for entry, x in self._states[virtual_stage, i].items()} for i in micro_batch.reads]
        start, device = past + micro_batch.start, assembly.devices[self._virtual_stages[virtual_stage].stage]
        in_place = self._may_read_in_place and not micro_batch.is_pack
        in_place = in_place and gains_in_place(start, past + micro_batch.keys, self._window, device)
        keep = micro_batch.is_read or self._readout.needs.keeps_state
        return assembly.stage_cache(start, earlier, micro_batch.shape[0], keep=keep, in_place=in_place)

    def _keep(self, virtual_stage: int, index: int, own: State) -> None:
        if self._readout.needs.keeps_state:
            state = {entry: x for entry, x in own.items() if entry.held is not Held.OBSERVED}
            self._readout.keep_state(self._tree, virtual_stage, self._slots[index], state)
        if self.layout.micro_batches[index].is_read:
            share = self._sharing(virtual_stage, index)
            self._states[virtual_stage, index] = {entry: share(x) for entry, x in own.items()}

    def finish(self, stage: int, index: int, outputs: tuple[Tensor, ...]) -> Roots:
        micro_batch, slots = self.layout.micro_batches[index], self._slots[index]
        frame = Frame(self.execution, stage) if micro_batch.lent_head else self._frames.pop(index)
        if not self._readout.needs.head:
            return []
        with frame.entered():
            states = self._head.states(outputs[0])
        is_observed = frame.rows is not None
        piece = Piece(
            stage,
            Placing(slots.rows, slots.start, slots.table),
            states,
            self._head,
            partial(self._go_back, stage),
            self._sharing(self.virtual_stage_count - 1, index),
            ended=self._tree.lengths[slots.rows] <= slots.start + slots.table.shape[1],
            is_optional=micro_batch.is_read and not is_observed,
        )
        with Frame(self.execution, stage).entered():
            roots = self._readout.read(piece)
        if is_observed and not roots and self.gradients is not None:  # A capture needs its gradient, even one of zeros.
            return [(nothing := states[:0].sum(), torch.zeros_like(nothing))]
        return roots

    def release(self, virtual_stage: int, index: int) -> Roots:
        self._states.pop((virtual_stage, index), None)
        if virtual_stage == min(self._stage_models):  # Its backward is the last in this process.
            del self._slots[index]
        return self._shared.release((virtual_stage, index))

    def are_mixed_rows_finite(self) -> bool:
        """A mask does not keep one row's NaN from the others in its line. With such lines, this waits for devices."""
        embeds = self.inputs.embeds
        if embeds is not None and self.gradients is not None and any(x.is_pack for x in self.layout.micro_batches):
            self.execution.check_finite(embeds.grad)
        checks = self.execution.finite_checks
        by_device = ([x for x in checks if x.device == device] for device in {x.device for x in checks})
        return all(bool(torch.stack(sums).isfinite().all()) for sums in by_device)

    def _go_back(self, stage: int, roots: Roots) -> None:
        """At once, so that the logits which a `loss_fn` has read do not outlive it."""
        if roots and self.gradients is not None:
            self.gradients.backward(roots, stage, has_user_code=True)

    def _sharing(self, virtual_stage: int, index: int) -> Callable[[Tensor], Tensor]:
        readers = self.layout.micro_batches[index].held_until - index
        return partial(self._shared.share, (virtual_stage, index), readers)

    def _frame(self, virtual_stage: int, slots: Slots, micro_batch: MicroBatch) -> Frame:
        rows, stop, stage = self._rows, self._stop, self._virtual_stages[virtual_stage].stage
        if stop is not None and micro_batch.is_read:  # Its last block must leave a whole state.
            stop = stop._replace(after=None)
        keys, records = self._dropout_keys(slots, micro_batch), None if self._hidden is None else dict[Site, Tensor]()
        frame = Frame(self.execution, stage, dropout=keys, is_pack=micro_batch.is_pack, stop=stop, records=records)
        if not rows.call.observers or (columns := slots.of_rows(rows.columns, -1)).max() < 0:
            return frame
        frame = replace(frame, rows=rows.owners[slots.rows], columns=columns, caller_width=rows.batch.shape[1])
        frame = replace(frame, slots=slots.table, shape=micro_batch.shape, row_tokens=rows.batch.counts)
        if not self._reads_rows:
            return frame
        earlier = [(self._frame_of_earlier(frame, slots, i), self._states[virtual_stage, i]) for i in micro_batch.reads]
        return replace(frame, keeps={} if micro_batch.is_read else None, earlier=earlier)

    def _frame_of_earlier(self, frame: Frame, slots: Slots, index: int) -> Frame:
        """Where the rows of `frame` are in a micro-batch that it reads: a shared prefix, or a chunk of its lines."""
        earlier = self.layout.micro_batches[index]
        (lines, width), own_lines = earlier.shape, slots.table[:, :1] // slots.source_positions.shape[1]
        table = own_lines * width * (lines > 1) + np.arange(width)
        columns = self._rows.columns[slots.rows, earlier.start : earlier.stop]
        return replace(frame, columns=columns, slots=table, shape=earlier.shape)

    def _dropout_keys(self, slots: Slots, micro_batch: MicroBatch) -> DropoutKeys | None:
        """A document gets the masks that it would have in its packed row."""
        if self.execution.seeds is None:
            return None
        rows, positions = self._rows, None
        if micro_batch.is_pack or rows.batch.has_documents:
            positions = torch.from_numpy(slots.positions + rows.skipped[slots.source_rows])
        owners = rows.owners[slots.source_rows.ravel()]
        return self.execution.dropout_keys(owners, micro_batch.shape[1], positions, is_pack=micro_batch.is_pack)
