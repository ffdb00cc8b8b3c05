"""The pipelined path: what each stage computes for each micro-batch of a language model's call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.jobs.job import executing
from shardpipe.engine.jobs.positions import Placer
from shardpipe.engine.jobs.stage_inputs import Inputs
from shardpipe.engine.observers.early_stop import EarlyStop, find_stop, virtual_stages_until
from shardpipe.engine.observers.hidden_states import HiddenStates
from shardpipe.engine.ranks.group import Outcome
from shardpipe.engine.readouts.head import ModelHead
from shardpipe.engine.readouts.readout import Piece, Readout
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Execution, Frame, Stop, Stopped
from shardpipe.engine.runtime.gradients import Gradients, SharedResults, together
from shardpipe.engine.runtime.joiner import Placing
from shardpipe.engine.runtime.runtime import Runtime
from shardpipe.kernels.dropout import DropoutKeys
from shardpipe.partition.decision import Decision
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.model.in_place import gains_in_place, window_in
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.stage_cache import StageCache, State


@dataclass(frozen=True)
class PipelinedJob:
    runtime: Runtime
    rows: TokenRows
    tree: Forest
    layout: Layout
    decision: Decision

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
        micro_batch, stage = self.layout.micro_batches[index], self._virtual_stages[virtual_stage].stage
        if index not in self._slots:
            self._slots[index] = Slots.of(self._tree, micro_batch)
        slots = self._slots[index]
        frame = self._frame(stage, slots, micro_batch)
        states = (self._states[virtual_stage, source] for source in micro_batch.reads)
        earlier = [{entry: self.execution.use(x) for entry, x in state.items()} for state in states]
        start, lines, in_place = micro_batch.start, micro_batch.shape[0], self._reads_in_place(micro_batch, stage)
        is_kept = self._readout.needs.keeps_state
        keep = micro_batch.is_read or is_kept
        cache = self._assembly.stage_cache(start, earlier, lines, keep=keep, in_place=in_place, is_by_layer=is_kept)
        try:
            result = self._run_blocks(virtual_stage, slots, frame, inputs, cache)
        finally:
            own = {} if cache is None else cache.take()  # Or a recomputed block would hold them in a cycle.
        if is_kept:
            self._readout.keep_state(self._tree, virtual_stage, slots, own)
        if micro_batch.is_read:
            share = self._sharing(virtual_stage, index)
            self._states[virtual_stage, index] = {entry: share(x) for entry, x in own.items()}
        is_last = virtual_stage == self.virtual_stage_count - 1
        if self._hidden is not None and frame.records is not None:
            frame.records.update({self._head_input: result[0]} if is_last else {})
            self._hidden.collect(Placing(slots.rows, slots.start, slots.table), frame.records)
        if is_last and slots.mixes_rows:
            self.execution.check_finite(result[0])
        if is_last and not micro_batch.lent_head:
            self._frames[index] = frame
        return together(*result) if self.gradients is None else result

    def _reads_in_place(self, micro_batch: MicroBatch, stage: int) -> bool:
        may = self._may_read_in_place and not micro_batch.is_pack
        return may and gains_in_place(micro_batch.start, micro_batch.keys, self._window, self._assembly.devices[stage])

    def _run_blocks(
        self, virtual_stage: int, slots: Slots, frame: Frame, inputs: tuple[Tensor, ...], cache: StageCache | None
    ) -> tuple[Tensor, ...]:
        stage, stage_model = self._virtual_stages[virtual_stage].stage, self._stage_models[virtual_stage]
        pack, placing = self._placer.place(slots, self._assembly.devices[stage])
        try:
            if not inputs:
                inputs, placing = (self.inputs.embed(slots, frame),), placing | self.inputs.images(slots)
            with frame.entered():
                result = self._stages[stage](*inputs, stage_model=stage_model, stage_cache=cache, pack=pack, **placing)
        except Stopped as stop:
            result = stop.value
        return (result,) if isinstance(result, Tensor) else result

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

    def _frame(self, stage: int, slots: Slots, micro_batch: MicroBatch) -> Frame:
        rows, stop = self._rows, self._stop
        if stop is not None and micro_batch.is_read:  # Its last block must leave a whole state.
            stop = stop._replace(after=None)
        keys, records = self._dropout_keys(slots, micro_batch), None if self._hidden is None else dict[Site, Tensor]()
        frame = Frame(self.execution, stage, dropout=keys, is_pack=micro_batch.is_pack, stop=stop, records=records)
        if not rows.call.observers or (columns := slots.of_rows(rows.columns, -1)).max() < 0:
            return frame
        frame = replace(frame, rows=rows.owners[slots.rows], columns=columns, caller_width=rows.batch.shape[1])
        return replace(frame, slots=slots.table, shape=micro_batch.shape, row_tokens=rows.batch.counts)

    def _dropout_keys(self, slots: Slots, micro_batch: MicroBatch) -> DropoutKeys | None:
        """A document gets the masks that it would have in its packed row."""
        if self.execution.seeds is None:
            return None
        rows, positions = self._rows, None
        if micro_batch.is_pack or rows.batch.has_documents:
            positions = torch.from_numpy(slots.positions + rows.skipped[slots.source_rows])
        owners = rows.owners[slots.source_rows.ravel()]
        return self.execution.dropout_keys(owners, micro_batch.shape[1], positions, is_pack=micro_batch.is_pack)
