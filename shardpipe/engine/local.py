"""Calls on a language model whose stages are all in this process, so that one graph can run through them."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Options, loss_output, take_settings
from shardpipe.engine.direct_reasons import own_loss_reason
from shardpipe.engine.ends import embed
from shardpipe.engine.fast_paths import DirectPathWarning
from shardpipe.engine.generation.generate import generate
from shardpipe.engine.generation.start import Generation
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.interop.adapters import forward_objection, has_own_prompt
from shardpipe.engine.interop.backbones import Arguments, odd_argument, serve_backbones
from shardpipe.engine.jobs.direct import DirectResult, DirectRun
from shardpipe.engine.jobs.pipelined import PipelinedJob
from shardpipe.engine.joiner import LossOutput, call_loss_fn
from shardpipe.engine.language_model import LanguageRunner, RowNotFinite
from shardpipe.engine.preparing import prepare
from shardpipe.engine.readouts.model_output import output_of
from shardpipe.engine.readouts.own_output import (
    in_order,
    model_output,
    split_labels,
    whole_loss,
    with_own_loss,
)
from shardpipe.engine.readouts.readout import Readout
from shardpipe.engine.runtime.clipping import gradient_norms
from shardpipe.engine.runtime.errors import letting_go
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.engine.work import Prepared, Work
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.probing.output_sites import LAST_STATE
from shardpipe.partition.weights.saving import Folder, SaveOptions, save_model


class LocalRunner(LanguageRunner):
    default_options: weakref.WeakMethod[Callable[..., Options]] | None = None  # The ShardedModel's, once there is one.

    def _new_assembly(self, anatomy: Anatomy) -> Assembly:
        serve_backbones(self.model, anatomy, self._serve)
        return Assembly(self.model, anatomy, self.placement, self.prefetchers, self.controls)

    def forward(self, inputs: dict[str, object], options: Options) -> ModelOutput:
        return self._keeping_rows_apart(partial(self._forward, inputs), replace(options, returns_output=True))

    def generate(self, asked: Generation) -> Tensor | ModelOutput:
        return generate(self, asked)

    def embed(self, ids: Tensor, output_device: torch.device | None) -> Tensor:
        return embed(self, ids, output_device)

    def gradient_norms(self, order: float) -> list[Tensor]:
        return gradient_norms(self.model.parameters(), order, self.devices[0])

    def save(self, folder: Folder, options: SaveOptions) -> None:
        save_model(self.model, folder, **options)

    def _serve(self, module: nn.Module, backbone: str | None, arguments: Callable[[], Arguments]) -> ModelOutput | None:
        """A call of a backbone, or of the wrapped model itself, which runs on its own unless it is watched."""
        options = None if self.default_options is None else self.default_options()
        if options is None or ((self.is_nested or backbone is None) and not self.controls.observers()):
            return None
        is_inner = backbone is None and module is not self.model
        if is_inner and (has_own_prompt(self.model) or forward_objection(self.model)):
            return None  # `model(...)` would do the part of PEFT's wrapper as well.
        inputs = arguments()
        if odd := odd_argument(inputs):
            reason = f"`{odd}` is in a form that only the model's own forward reads"
            if self.controls.observers():
                raise ValueError(f"`capture` and `intervene` cannot follow this call, because {reason}.")
            self.fall_back(reason, is_expected=bool(inputs.get("use_cache") or cache_in(inputs) is not None))
            return None
        own = replace(options(**take_settings(inputs)), backbone=backbone)
        with letting_go():
            return self.run(lambda: self.forward(dict(inputs), own))

    def _forward(self, inputs: dict[str, object], options: Options) -> ModelOutput:
        with self.calling() as turn, prepare(self, inputs, options, turn, None) as prepared:
            return output_of(self, inputs, prepared)

    def rerun(self, inputs: dict[str, object], options: Options) -> DirectResult:
        with self.calling(options.observers) as turn, prepare(self, inputs, options, turn, None) as prepared:
            return self.direct_result(prepared, split_labels(prepared.batch, options.return_logits)[1])

    def _losses(self, inputs: dict[str, object], options: Options, *, backward: bool) -> LossOutput:
        with (
            self.calling() as turn,
            self.all_or_nothing(turn.is_nested) if backward else nullcontext() as gradients,
            torch.set_grad_enabled(backward),
            prepare(self, inputs, options, turn, gradients) as prepared,
        ):
            readout = self._loss_readout(prepared, backward)
            if prepared.is_direct:
                return self._direct_losses(prepared, readout, gradients)
            job = self.pipelined(prepared, readout, gradients)
            return loss_output(job.losses(), prepared.counts, prepared.divisor, prepared.output_device)

    def pipelined(self, prepared: Prepared, readout: Readout, gradients: Gradients | None) -> PipelinedJob:
        work = Work.of(self.assembly, prepared, readout, self.fast_paths)
        job = self._job(prepared, work, *self._layout(prepared, work), gradients)
        self.execute(job)
        if not job.are_mixed_rows_finite():
            raise RowNotFinite(prepared.call.seeds)
        return job

    def fall_back(self, reason: str, *, is_expected: bool) -> None:
        if not is_expected:
            self.warn_once(f"this call runs its stages one after another, because {reason}.", DirectPathWarning)

    def direct_result(self, prepared: Prepared, labels: np.ndarray | None) -> DirectResult:
        run, groups = self.direct_run(prepared)
        with self.explained():
            return run.run(groups, labels)

    def direct_run(self, prepared: Prepared) -> tuple[DirectRun, list[np.ndarray] | None]:
        assembly, batch, options = self.assembly, prepared.batch, prepared.options
        if own_loss_reason(self.model, assembly, batch, options):
            batch = with_own_loss(batch, options.num_items_in_batch, assembly.probes.takes_shifted_labels)
        if options.backbone is None:
            run = DirectRun(assembly, self.direct_model, prepared.call, batch, "logits")
        else:
            run = DirectRun(assembly, assembly.anatomy.module(options.backbone), prepared.call, batch, LAST_STATE)
        if self.state.row_statistic:
            return run, run.single_rows(self.state.row_statistic)
        groups = run.groups()
        if groups is not None:
            self.warn_once("rows of different lengths run apart, because this model's results change with padding.")
        return run, groups

    def _direct_losses(self, prepared: Prepared, readout: Readout, gradients: Gradients | None) -> LossOutput:
        output, logits, losses = self.direct_result(prepared, readout.labels)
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
