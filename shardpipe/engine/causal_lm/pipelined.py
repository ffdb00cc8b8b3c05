"""The pipelined path: what each stage computes for each micro-batch of a language model's call."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardpipe.engine.causal_lm.assembly import Assembly
from shardpipe.engine.causal_lm.batch import IGNORED, Batch
from shardpipe.engine.causal_lm.head import Head
from shardpipe.engine.causal_lm.inputs import Inputs
from shardpipe.engine.outputs import Logits, Losses, LossFunction, call_loss_fn
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Call, Frame, upload
from shardpipe.engine.runtime.gates import moved
from shardpipe.engine.runtime.gradients import Gradients, scaffold
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.packing import packed_inputs
from shardpipe.partition.past import KeysValues, joined
from shardpipe.partition.planning.layout import Layout, MicroBatch
from shardpipe.partition.stage import Stage

_MOST_HALF_PRECISION_TERMS = 32  # A bf16 sum of 128 micro-batches' gradients is 1% off, and of 512 over 15%.


@dataclass(frozen=True)
class Goal:
    """What the last stage makes."""

    labels: np.ndarray | None = None  # Token losses for these.
    logits: bool = False
    loss_fn: LossFunction | None = None
    loss_gradient: Tensor | None = None  # Set if backward follows at once.


class PipelinedJob:
    def __init__(
        self,
        assembly: Assembly,
        stages: dict[int, Stage],
        call: Call,
        batch: Batch,
        layout: Layout,
        head: Head,
        goal: Goal,
        gradients: Gradients | None,
    ) -> None:
        self.call, self.layout, self.gradients = call, layout, gradients
        self._assembly, self._stages, self._batch, self._head, self._goal = assembly, stages, batch, head, goal
        self._shells = {stage: assembly.shell(stage, replays=call.replays) for stage in stages}
        self.inputs = Inputs(assembly, batch, gradients)
        self._keys_values: dict[tuple[int, int], KeysValues] = {}
        self._hidden: dict[int, Tensor] = {}
        self._shared: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}  # Each tensor, and the leaf that is read.
        self._sums: dict[int, Tensor] = {}  # By the id of such a leaf.
        self._frames: dict[int, Frame] = {}
        lends = any(piece.lent_head for piece in layout.micro_batches)
        ends = {stage: assembly.devices[stage] for stage in (assembly.last_stage, *[0] * lends)}  # Where heads run.
        self._losses = {stage: Losses(batch.shape[: 1 if goal.loss_fn else 2], each) for stage, each in ends.items()}
        self._loss_gradients = {stage: moved(goal.loss_gradient, device) for stage, device in ends.items()}
        for device in ends.values():
            head.prepare(device)
        self.logits = Logits(batch.shape[0], len(batch.kept))

    def forward(self, stage: int, micro_batch: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        piece = self.layout.micro_batches[micro_batch]
        frame = self._frame(stage, piece)
        x = inputs[0] if inputs else self.inputs.embed(piece, frame)
        earlier = [self._keys_values[stage, source] for source in piece.reads]
        past = self._assembly.past(piece.start, earlier, keep=piece.is_read)
        placing = self._placing(piece, self._assembly.devices[stage])
        try:
            with frame.entered():
                hidden = self._stages[stage](x, shell=self._shells[stage], past=past, **placing)
        finally:
            own = {} if past is None else past.take()  # Or a recomputed block would hold them in a cycle.
        if piece.is_read:
            key = (stage, micro_batch)
            self._keys_values[key] = {i: (self._share(key, k), self._share(key, v)) for i, (k, v) in own.items()}
        if stage == self._assembly.last_stage and not piece.lent_head:
            self._frames[micro_batch] = frame
            if self._goal.loss_fn is not None and piece.is_read and piece.stop > self._batch.prompt_length:
                self._hidden[micro_batch] = self._share((stage, micro_batch), hidden)
        return (hidden,)

    def finish(self, stage: int, micro_batch: int, outputs: tuple[Tensor, ...]) -> Roots:
        piece, goal = self.layout.micro_batches[micro_batch], self._goal
        frame = Frame(self.call, stage) if piece.lent_head else self._frames.pop(micro_batch)
        if goal.loss_fn is not None:
            total = None if piece.is_read else self._custom_loss(goal.loss_fn, piece, outputs[0], frame)
        else:
            with frame.entered():
                total = self._logits_and_losses(stage, piece, outputs[0])
        gradient = self._loss_gradients[stage]
        return [] if total is None or gradient is None else [(total, gradient.to(total.dtype))]

    def losses(self) -> Tensor:
        """By token or by row, on the last stage's device."""
        own, *lent = (losses.whole() for losses in self._losses.values())
        return own + arrive(lent[0], own.device) if lent else own

    def release(self, stage: int, micro_batch: int) -> Roots:
        self._keys_values.pop((stage, micro_batch), None)
        if stage == self._assembly.last_stage:
            self._hidden.pop(micro_batch, None)
        grads = [(x, self._sums.pop(id(leaf), leaf.grad)) for x, leaf in self._shared.pop((stage, micro_batch), ())]
        return [(x, grad.to(x.dtype)) for x, grad in grads if grad is not None]

    def _share(self, key: tuple[int, int], x: Tensor) -> Tensor:
        """Readers run their backward first, into a leaf; the producer's then starts from the sum."""
        if self.gradients is None or not x.requires_grad:
            return x
        leaf = scaffold(x.detach())
        self._shared.setdefault(key, []).append((x, leaf))
        pieces = self.layout.micro_batches
        if x.itemsize < 4 and not pieces[key[1]].rows and len(pieces) > _MOST_HALF_PRECISION_TERMS:
            leaf.register_post_accumulate_grad_hook(partial(_sum_in_fp32, self._sums))
        return leaf

    def _columns(self, piece: MicroBatch, shift: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The caller's rows, and for each position `shift` further on, its column there or -1."""
        batch = self._batch
        rows = np.array(piece.rows) if piece.rows else np.arange(batch.shape[0])
        held = piece.packed[0] + np.array(piece.packed[1:])[:, None] if piece.packed else np.array(piece.shape[1])
        offsets = np.arange(held.max())
        tokens = piece.start + offsets + shift - batch.prompt_length
        is_token = (tokens >= 0) & (tokens < batch.counts[rows, None]) & (offsets < held)
        return rows, np.where(is_token, batch.first[rows, None] + tokens, -1)

    def _frame(self, stage: int, piece: MicroBatch) -> Frame:
        call = self.call
        if not piece.rows or not (call.taps or call.seeds is not None):
            return Frame(call, stage)
        rows, columns = self._columns(piece)
        return Frame(call, stage, rows, columns, self._batch.shape[1], call.dropout_keys(rows, piece.shape[1]))

    def _placing(self, piece: MicroBatch, device: torch.device) -> dict[str, Tensor]:
        """The positions and the mask, where the model's own would be wrong."""
        batch, rows = self._batch, np.array(piece.rows)
        if piece.packed:
            return packed_inputs(self._assembly.anatomy, piece.start, piece.packed, device, arrive)
        if batch.positions is None:
            return {}
        positions = batch.positions[rows, batch.first[rows], None] + np.arange(piece.start, piece.stop)
        return {"position_ids": upload(positions.clip(0, batch.longest - 1), device)}

    def _wanted_logits(self, piece: MicroBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Index into the micro-batch's flat positions, with the row of the micro-batch and the place in `kept`."""
        batch = self._batch
        rows = np.array(piece.rows) if piece.rows else np.arange(batch.shape[0])
        offsets = batch.kept - batch.first[rows, None] + batch.prompt_length - piece.start
        row, place = np.nonzero(batch.real[rows][:, batch.kept] & (offsets >= 0) & (offsets < piece.shape[1]))
        return _slots(piece, row, offsets[row, place]), row, place

    def _logits_and_losses(self, stage: int, piece: MicroBatch, hidden: Tensor) -> Tensor | None:
        head, goal, batch, device = self._head, self._goal, self._batch, hidden.device
        rows, columns = self._columns(piece, shift=1)
        states = head.states(hidden)
        if goal.logits and piece.stop > batch.prompt_length:
            index, row, place = self._wanted_logits(piece)
            self.logits.add(rows[row] * len(batch.kept) + place, head.logits(states, upload(index, device)))
        if goal.labels is None:
            return None
        row, offset = np.nonzero((columns >= 0) & (goal.labels[rows[:, None], columns] != IGNORED))
        if piece.is_read and not len(row):
            return None  # So the last block's backward is needed only as far as its keys and values.
        rows, columns = rows[row], columns[row, offset]
        wanted = np.stack([_slots(piece, row, offset), goal.labels[rows, columns]])
        repeats = None
        # Rows that share a start often share its labels too.
        if (not piece.rows or any(piece.packed[:1])) and goal.loss_gradient is None:
            wanted, repeats = np.unique(wanted, axis=1, return_inverse=True)
        total, losses = head.losses(stage, states, *upload(wanted, device), summed=goal.loss_gradient is not None)
        losses = losses if repeats is None else losses[upload(repeats.ravel(), device)]
        self._losses[stage].add(rows * batch.shape[1] + columns, losses)
        return total

    def _custom_loss(self, loss_fn: LossFunction, piece: MicroBatch, hidden: Tensor, frame: Frame) -> Tensor:
        """`loss_fn` sees whole rows, so it runs with their last chunk."""
        earlier: list[Any] = [self._hidden[source] for source in piece.reads if source in self._hidden]
        if earlier:
            hidden = joined(earlier, hidden, token_axis=1)
            piece = replace(piece, start=piece.stop - hidden.shape[1])
        index, row, place = self._wanted_logits(piece)
        logits = Logits(len(piece.rows), len(self._batch.kept))
        with frame.entered():
            picked = self._head.logits(self._head.states(hidden), upload(index, hidden.device))
        logits.add(row * len(self._batch.kept) + place, picked)
        del picked
        rows = np.array(piece.rows)
        with Frame(self.call, frame.stage).entered():
            losses = call_loss_fn(loss_fn, CausalLMOutputWithPast(logits=logits.whole()), rows, hidden.device)
        self._losses[self._assembly.last_stage].add(rows, losses.detach())
        return losses.sum()


def _slots(piece: MicroBatch, row: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Where position `piece.start + offset` of the micro-batch's `row` is, among its flattened states."""
    if piece.packed:
        return offset + (offset >= piece.packed[0]) * np.cumsum([0, *piece.packed[1:]])[row]
    return offset + row * piece.shape[1] if piece.rows else offset


def _sum_in_fp32(sums: dict[int, Tensor], leaf: Tensor) -> None:
    if leaf.grad is not None:
        sums[id(leaf)] = sums[id(leaf)].add_(leaf.grad) if id(leaf) in sums else leaf.grad.float()
        leaf.grad = None
