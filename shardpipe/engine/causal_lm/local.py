"""Calls on a language model whose stages are all in this process, so that one graph can run through them."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from shardpipe.engine.causal_lm.assembly import Assembly
from shardpipe.engine.causal_lm.decoding.start import Generation
from shardpipe.engine.causal_lm.direct import DirectResult, DirectRun
from shardpipe.engine.causal_lm.direct_reasons import own_loss_reason
from shardpipe.engine.causal_lm.ends import embed
from shardpipe.engine.causal_lm.generation import generate
from shardpipe.engine.causal_lm.model_output import (
    in_order,
    model_output,
    split_labels,
    token_losses_of,
    whole_loss,
    with_own_loss,
)
from shardpipe.engine.causal_lm.pipelined import PipelinedJob
from shardpipe.engine.causal_lm.readout import Readout
from shardpipe.engine.causal_lm.runner import LanguageRunner, RowNotFinite
from shardpipe.engine.causal_lm.work import Prepared, Work
from shardpipe.engine.fast_paths import DirectPathWarning
from shardpipe.engine.outputs import LossOutput, call_loss_fn
from shardpipe.engine.request import Options, loss_output
from shardpipe.engine.runtime.clipping import gradient_norms
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.gradients import Gradients, together
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.checkpoints.saving import Folder, SaveOptions, save_model


class LocalRunner(LanguageRunner):
    def _new_assembly(self, anatomy: Anatomy) -> Assembly:
        return Assembly(self.model, anatomy, self.placement, self.doors, self._recomputes())

    def forward(self, inputs: dict[str, object], options: Options) -> ModelOutput:
        return self._keeping_rows_apart(partial(self._forward, inputs), options)

    def generate(self, asked: Generation) -> Tensor | ModelOutput:
        return generate(self, asked)

    def embed(self, ids: Tensor, output_device: torch.device | None) -> Tensor:
        return embed(self, ids, output_device)

    def gradient_norms(self, order: float) -> list[Tensor]:
        return gradient_norms(self.model.parameters(), order, self.devices[0])

    def save(self, folder: Folder, options: SaveOptions) -> None:
        save_model(self.model, folder, **options)

    def _forward(self, inputs: dict[str, object], options: Options) -> ModelOutput:
        with self.turn() as is_nested, self._prepared(inputs, options, is_nested, None, needs_loss=False) as prepared:
            batch, device = prepared.batch, prepared.output_device
            has_logits = options.return_logits or batch.labels is None
            from_logits, labels = split_labels(batch, has_logits)
            logits: Tensor | None
            if prepared.is_direct:
                output, logits, losses = self._direct(prepared, labels)
            else:
                job = self._pipelined(prepared, Readout(labels, logits=has_logits), None)
                output, logits = None, job.logits.whole() if has_logits else None
                losses = None if labels is None else job.losses()
            logits, losses = together(logits, losses)
            logits = arrive(logits, device) if has_logits and logits is not None else None
            losses = None if losses is None else arrive(losses, device)
            if from_logits is not None and logits is not None:
                losses = token_losses_of(logits, from_logits, batch) + (0 if losses is None else losses)
            if losses is None:
                return model_output(output, device, None, logits, None)
            row_losses = losses.sum(1)
            loss = whole_loss(self.assembly.anatomy.model, output, row_losses.sum() / prepared.divisor)
            return model_output(output, device, loss, logits, losses, row_losses)

    def _losses(self, inputs: dict[str, object], options: Options, *, backward: bool) -> LossOutput:
        with (
            self.turn() as is_nested,
            self.all_or_nothing(is_nested) if backward else nullcontext() as gradients,
            torch.set_grad_enabled(backward),
            self._prepared(inputs, options, is_nested, gradients, needs_loss=True) as prepared,
        ):
            readout = self._loss_readout(prepared, backward)
            if prepared.is_direct:
                return self._direct_losses(prepared, readout, gradients)
            job = self._pipelined(prepared, readout, gradients)
            return loss_output(job.losses(), prepared.counts, prepared.divisor, prepared.output_device)

    def _pipelined(self, prepared: Prepared, readout: Readout, gradients: Gradients | None) -> PipelinedJob:
        work = Work.of(self.assembly, prepared, readout, self.fast_paths)
        job = self._job(prepared, work, *self._layout(prepared, work), gradients)
        self.execute(job)
        if not job.are_mixed_rows_finite():
            raise RowNotFinite(prepared.call.seeds)
        return job

    def _fall_back(self, reason: str, *, is_expected: bool) -> None:
        if not is_expected:
            self.warn_once(f"this call runs its stages one after another, because {reason}.", DirectPathWarning)

    def _direct(self, prepared: Prepared, labels: np.ndarray | None) -> DirectResult:
        batch, options = prepared.batch, prepared.options
        if own_loss_reason(self.model, self.assembly, batch, options):
            batch = with_own_loss(batch, options.num_items_in_batch)
        run = DirectRun(self.assembly, self.direct_model, prepared.call, batch)
        groups = run.groups()
        if groups is not None:
            self.warn_once("rows of different lengths run apart, because this model's results change with padding.")
        with self.explained():
            return run.run(groups, labels)

    def _direct_losses(self, prepared: Prepared, readout: Readout, gradients: Gradients | None) -> LossOutput:
        output, logits, losses = self._direct(prepared, readout.labels)
        last, divisor = self.devices[-1], prepared.divisor
        if readout.loss_fn is not None:
            rows = np.arange(len(logits)) if readout.groups is None else np.argsort(readout.groups, kind="stable")
            out = in_order(model_output(output, last, None, logits, losses), rows)
            losses = call_loss_fn(readout.loss_fn, out, rows, last)[upload(np.argsort(rows), last)]
        assert losses is not None
        loss = losses.sum() / divisor
        if readout.loss_fn is None:
            loss = whole_loss(self.assembly.anatomy.model, output, loss)
        if gradients is not None and readout.loss_gradient is not None and loss.requires_grad:
            with self.explained():
                gradients.backward_whole([(loss, (readout.loss_gradient * divisor).to(loss.dtype))])
        result = loss_output(losses, prepared.counts, divisor, prepared.output_device)
        return replace(result, loss=arrive(loss.detach(), prepared.output_device).float())
