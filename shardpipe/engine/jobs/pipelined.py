"""The pipelined path: what each stage computes for each micro-batch of a language model's call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.jobs.positions import Placer
from shardpipe.engine.jobs.stage_inputs import Inputs
from shardpipe.engine.joiner import Gathered, Losses
from shardpipe.engine.observers.early_stop import virtual_stages_until
from shardpipe.engine.observers.hidden_states import Records
from shardpipe.engine.readouts.loss_fn import LossFnCalls
from shardpipe.engine.readouts.readout import distinct
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Frame, Stopped, upload
from shardpipe.engine.runtime.gradients import Gradients, SharedResults, together
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.engine.work import Prepared, Work
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.stage import Stage
from shardpipe.partition.model.stage_cache import StageCache, State


class PipelinedJob:
    def __init__(
        self,
        assembly: Assembly,
        stages: dict[int, Stage],
        prepared: Prepared,
        work: Work,
        layout: Layout,
        gradients: Gradients | None,
    ) -> None:
        call, forest, reader, readout = prepared.call, work.forest, work.reader, work.readout
        self.call, self.layout, self.gradients = call, layout, gradients
        self._assembly, self._stages = assembly, stages
        self._forest, self._reader, self._readout = forest, reader, readout
        self._tokens, batch, images = reader.tokens, reader.tokens.batch, reader.tokens.images
        wiring = assembly.probes.wiring if images is None else images.found.wiring
        self._virtual_stages = virtual_stages_until(assembly, call.stop)
        self.virtual_stage_count = len(self._virtual_stages)
        own = (i for i, virtual_stage in enumerate(self._virtual_stages) if virtual_stage.stage in stages)
        self._stage_models = {
            virtual_stage: assembly.stage_model(virtual_stage, wiring, replays=call.replays) for virtual_stage in own
        }
        self.inputs = Inputs(assembly, self._tokens, gradients)
        self._placer = Placer(assembly, self._tokens, wiring)
        self._slots: dict[int, Slots] = {}
        self._states: dict[tuple[int, int], State] = {}
        self._shared = SharedResults(is_cut=gradients is not None)
        self._frames: dict[int, Frame] = {}
        self._loss_fn = None
        if readout.loss_fn is not None:
            self._loss_fn = LossFnCalls(
                reader, readout, assembly.last_stage, forest.lengths, prepared.options.micro_batch_size
            )
        lends = any(each.lent_head for each in layout.micro_batches)
        ends = {stage: assembly.devices[stage] for stage in (assembly.last_stage, *[0] * lends)}  # Where heads run.
        self._losses = {stage: Losses(batch.shape[: 1 if readout.loss_fn else 2], each) for stage, each in ends.items()}
        self._loss_gradients = {stage: moved(readout.loss_gradient, device) for stage, device in ends.items()}
        for device in ends.values():
            reader.head.prepare(device)
        self.logits = Gathered(batch.shape[0], len(batch.kept))
        self.records = Records(readout.records, self._tokens)
        self._head_input = Site(assembly.anatomy.head or "", is_input=True)

    def forward(self, virtual_stage: int, index: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        micro_batch, stage = self.layout.micro_batches[index], self._virtual_stages[virtual_stage].stage
        if index not in self._slots:
            self._slots[index] = Slots.of(self._forest, micro_batch)
        slots = self._slots[index]
        frame = self._frame(stage, slots, micro_batch)
        states = (self._states[virtual_stage, source] for source in micro_batch.reads)
        earlier = [{entry: self.call.use(x) for entry, x in state.items()} for state in states]
        stage_cache = self._assembly.stage_cache(
            micro_batch.start, earlier, micro_batch.shape[0], keep=micro_batch.is_read
        )
        try:
            result = self._run_virtual_stage(virtual_stage, slots, frame, inputs, stage_cache)
        finally:
            own = {} if stage_cache is None else stage_cache.take()  # Or a recomputed block would hold them in a cycle.
        if micro_batch.is_read:
            share = self._sharing(virtual_stage, index)
            self._states[virtual_stage, index] = {entry: share(x) for entry, x in own.items()}
        is_last = virtual_stage == self.virtual_stage_count - 1
        if frame.records is not None:
            frame.records.update({self._head_input: result[0]} if is_last else {})
            self.records.add(slots, frame.records)
        if is_last and slots.mixes_rows:
            self.call.check_finite(result[0])
        if is_last and not micro_batch.lent_head:
            self._frames[index] = frame
        return together(*result) if self.gradients is None else result

    def _run_virtual_stage(
        self, virtual_stage: int, slots: Slots, frame: Frame, inputs: tuple[Tensor, ...], stage_cache: StageCache | None
    ) -> tuple[Tensor, ...]:
        stage = self._virtual_stages[virtual_stage].stage
        pack, placing = self._placer.place(slots, self._assembly.devices[stage])
        try:
            if not inputs:
                inputs, placing = (self.inputs.embed(slots, frame),), placing | self.inputs.images(slots)
            with frame.entered():
                result = self._stages[stage](
                    *inputs,
                    stage_model=self._stage_models[virtual_stage],
                    stage_cache=stage_cache,
                    pack=pack,
                    **placing,
                )
        except Stopped as stop:
            result = stop.value
        return (result,) if isinstance(result, Tensor) else result

    def finish(self, stage: int, index: int, outputs: tuple[Tensor, ...]) -> Roots:
        micro_batch, slots = self.layout.micro_batches[index], self._slots[index]
        frame = Frame(self.call, stage) if micro_batch.lent_head else self._frames.pop(index)
        if not self._readout.needs_head:
            return []
        gradient = self._loss_gradients[stage]
        # A capture needs each micro-batch's gradient, even one of zeros. Otherwise a shared prefix without results of its own
        # needs its last block's backward only as far as the state that it leaves.
        is_needed = not micro_batch.is_read or frame.rows is not None
        with frame.entered():
            states = self._reader.head.states(outputs[0])
        with Frame(self.call, stage).entered():
            if self._loss_fn is not None:
                self._run_loss_fn(self._loss_fn, stage, index, states)
                total = states[:0].sum() if frame.rows is not None else None
            else:
                self._add_logits(slots, states, is_needed)
                total = self._add_losses(stage, slots, states, is_needed)
        return [] if total is None or gradient is None else [(total, gradient.to(total.dtype))]

    def release(self, virtual_stage: int, index: int) -> Roots:
        self._states.pop((virtual_stage, index), None)
        if virtual_stage == min(self._stage_models):  # Its backward is the last in this process.
            del self._slots[index]
        if virtual_stage == len(self._virtual_stages) - 1 and self._loss_fn is not None:
            self._loss_fn.release(index)
        return self._shared.release((virtual_stage, index))

    def losses(self) -> Tensor:
        """By token or by row, on the last stage's device."""
        own, *lent = (losses.whole() for losses in self._losses.values())
        return own + arrive(lent[0], own.device) if lent else own

    def are_mixed_rows_finite(self) -> bool:
        """A mask does not keep one row's NaN from the others in its line. With such lines, this waits for devices."""
        call, embeds = self.call, self.inputs.embeds
        if embeds is not None and self.gradients is not None and any(x.is_pack for x in self.layout.micro_batches):
            call.check_finite(embeds.grad)
        checks = call.finite_checks
        by_device = ([x for x in checks if x.device == device] for device in {x.device for x in checks})
        return all(bool(torch.stack(sums).isfinite().all()) for sums in by_device)

    def _sharing(self, virtual_stage: int, index: int) -> Callable[[Tensor], Tensor]:
        readers = self.layout.micro_batches[index].held_until - index
        return partial(self._shared.share, (virtual_stage, index), readers)

    def _frame(self, stage: int, slots: Slots, micro_batch: MicroBatch) -> Frame:
        call, is_pack, shape = self.call, slots.ends is not None, micro_batch.shape
        keys, stop = None, call.stop
        if call.seeds is not None:
            positions = torch.from_numpy(slots.positions) if is_pack else None
            keys = call.dropout_keys(slots.source_rows.ravel(), shape[1], positions, is_pack=is_pack)
        if stop is not None and micro_batch.is_read:  # Its last block must leave a whole state.
            stop = stop._replace(after=None)
        frame = Frame(
            call, stage, dropout=keys, is_pack=is_pack, stop=stop, records={} if self._readout.records else None
        )
        if not call.taps or (columns := slots.of_rows(self._tokens.columns, -1)).max() < 0:
            return frame
        width = self._tokens.batch.shape[1]
        return replace(frame, rows=slots.rows, columns=columns, caller_width=width, slots=slots.table, shape=shape)

    def _add_logits(self, slots: Slots, states: Tensor, is_needed: bool) -> None:
        if not self._readout.logits:
            return
        wanted = self._reader.wanted_logits(slots)
        if not (is_needed or len(wanted.slots)):
            return
        firsts, repeats = distinct(wanted.slots)
        logits = self._reader.head.logits(states.index_select(0, upload(wanted.slots[firsts], states.device)))
        self.logits.add(wanted.rows * len(self._tokens.batch.kept) + wanted.columns, logits, repeats)

    def _add_losses(self, stage: int, slots: Slots, states: Tensor, is_needed: bool) -> Tensor | None:
        if self._readout.labels is None:
            return None
        wanted = self._reader.wanted_losses(slots)
        if not (is_needed or len(wanted.slots)):
            return None
        total, losses = self._reader.losses(stage, states, wanted, summed=self._readout.loss_gradient is not None)
        self._losses[stage].add(wanted.rows * self._tokens.batch.shape[1] + wanted.columns, losses)
        return total

    def _run_loss_fn(self, calls: LossFnCalls, stage: int, index: int, states: Tensor) -> None:
        gradient = self._loss_gradients[stage]
        share = self._sharing(len(self._virtual_stages) - 1, index)
        for rows, losses in calls.losses(index, self._slots[index], states, share):
            self._losses[stage].add(rows, losses.detach())
            if self.gradients is not None and losses.requires_grad:
                assert gradient is not None
                self.gradients.backward([(losses.sum(), gradient.to(losses.dtype))], stage, has_user_code=True)
            del losses  # Its graph holds this call's logits.
