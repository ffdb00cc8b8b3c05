"""Calls on a transformers causal LM: check the batch, choose the path, and put the results together."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardpipe.engine.adapters import adapter_objection, has_own_prompt, own_prompt
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.batch import IGNORED, Batch, read_batch
from shardpipe.engine.demand import find_demand
from shardpipe.engine.direct import DirectResult, DirectRun
from shardpipe.engine.errors import explain
from shardpipe.engine.fast_paths import DirectPathWarning, FastPaths
from shardpipe.engine.frames import Call, upload
from shardpipe.engine.gates import moved
from shardpipe.engine.gradients import Gradients
from shardpipe.engine.head import Head
from shardpipe.engine.outputs import LossOutput, call_loss_fn, cross_entropies
from shardpipe.engine.pipelined import Goal, PipelinedJob
from shardpipe.engine.request import Options, loss_output
from shardpipe.engine.runner import Runner
from shardpipe.engine.survey import Survey, settings, survey
from shardpipe.engine.transfer import arrive
from shardpipe.partition.anatomy import Anatomy, find_anatomy
from shardpipe.partition.plan import Plan
from shardpipe.partition.probes import Randomness
from shardpipe.partition.sizing import Sizer
from shardpipe.partition.stage import Shell, Stage


@dataclass(frozen=True)
class Prepared:
    """A call that has passed its checks."""

    batch: Batch
    call: Call
    options: Options
    output_device: torch.device
    is_direct: bool


class LanguageRunner(Runner):
    def __init__(self, model: nn.Module, anatomy: Anatomy, plan: Plan, fast_paths: FastPaths) -> None:
        super().__init__(model, plan.placement.devices, fast_paths)
        self.plan = plan
        self.stages = {i: Stage([], partial(_new_shell, weakref.ref(self), i)) for i in range(len(self.devices))}
        has_own_prompt(model)
        self._assemble(anatomy)

    def _assemble(self, anatomy: Anatomy) -> None:
        self._look()
        with torch.inference_mode(False):
            self.assembly = Assembly(self.model, anatomy, self.plan.placement)
        for i, stage in self.stages.items():
            owned = (name for name, owner in self.assembly.stage_of_parts.items() if owner == i)
            stage.parts = nn.ModuleList(map(anatomy.module, owned))
        self._weights = list(self.model.parameters())  # The survey knows them by id, which must not be reused.
        self._survey, self._settings = self._look(), self._read_settings()
        self._sizer: Sizer | None = None

    def _read_settings(self) -> list[Any]:
        base = self.assembly.anatomy.model
        return settings(base, base.config, base.config.get_text_config())

    def _look(self) -> Survey:
        seen = survey(self.model)
        for module in seen.checkpointed:  # It would drop the cache, and do nothing in eval mode.
            vars(module)["gradient_checkpointing"] = False
            self.recompute = True
        return seen

    def refresh(self) -> Assembly:
        """Catch up with what the user has changed since the last call. Only with the turn."""
        seen = self._look()
        if seen.structure != self._survey.structure or self._read_settings() != self._settings:
            self._assemble(find_anatomy(self.model))
        else:
            self._sizer = self._sizer if seen.trained == self._survey.trained else None
            self._survey = seen
        return self.assembly

    def current(self) -> Assembly:
        with self.turn() as is_nested:
            return self.assembly if is_nested else self.refresh()

    def prompt_for(self, given: Any) -> Any:
        if has_own_prompt(self.model):
            if given is not None:
                raise ValueError("this PEFT model has a prompt of its own: leave out `prompt_embeds`.")
            given = own_prompt(self.model)
        if given is not None and self.assembly.probes.embeds_objection:
            raise ValueError(f"this model cannot take a soft prompt: {self.assembly.probes.embeds_objection}.")
        return given

    @property
    def direct_model(self) -> nn.Module:
        return self.assembly.anatomy.model if has_own_prompt(self.model) else self.model

    def forward(self, inputs: dict[str, Any], options: Options) -> Any:
        with self.turn() as is_nested, self._prepared(inputs, options, is_nested, None, needs_loss=False) as prepared:
            batch, device = prepared.batch, prepared.output_device
            labels, has_logits = batch.labels, options.return_logits or batch.labels is None
            divisor = 1.0 if labels is None else options.divisor(options.counts(batch.shape[0], labels))
            # The loss comes from the logits that the caller gets, where it can, so that it has a gradient to them.
            from_logits = None
            if labels is not None and has_logits and np.array_equal(batch.kept, np.arange(batch.shape[1])):
                from_logits = np.where(batch.predictors >= 0, labels, IGNORED)
                labels = np.where(batch.predictors >= 0, IGNORED, labels)
                labels = labels if (labels != IGNORED).any() else None
            if prepared.is_direct:
                result = self._direct(prepared, labels)
                output, logits, losses = result.output if result.is_whole else None, result.logits, result.token_losses
            else:
                job = self._pipelined(prepared, Goal(labels, logits=has_logits), None)
                output, logits = None, job.logits.whole() if has_logits else None
                losses = None if labels is None else job.losses.whole()
            logits = arrive(logits, device) if has_logits and logits is not None else None
            row_losses = None if losses is None else arrive(losses, device).sum(1)
            if from_logits is not None and logits is not None:
                row_losses = _row_losses(logits, from_logits, batch) + (0 if row_losses is None else row_losses)
            loss = None if row_losses is None else row_losses.sum() / divisor + self._auxiliary_loss(output, device)
            return _model_output(output, device, loss, logits, row_losses)

    def losses(self, inputs: dict[str, Any], options: Options, *, backward: bool) -> LossOutput:
        with (
            self.turn() as is_nested,
            self.all_or_nothing(is_nested) if backward else nullcontext() as gradients,
            torch.set_grad_enabled(backward),
            self._prepared(inputs, options, is_nested, gradients, needs_loss=True) as prepared,
        ):
            batch, last = prepared.batch, self.devices[-1]
            labels = batch.labels if options.loss_fn is None else None
            counts = options.counts(batch.shape[0], labels)
            divisor = options.divisor(counts)
            gradient = options.loss_gradient(divisor, last, self.assembly.anatomy.dtype) if backward else None
            if not prepared.is_direct:
                job = self._pipelined(prepared, Goal(labels, False, options.loss_fn, gradient), gradients)
                return loss_output(job.losses.whole(), counts, divisor, prepared.output_device)
            result = self._direct(prepared, labels)
            losses, extra = result.token_losses, 0.0 if labels is None else self._auxiliary_loss(result.output, last)
            if options.loss_fn is not None:
                out = _model_output(result.output if result.is_whole else None, last, None, result.logits, None)
                losses = call_loss_fn(options.loss_fn, out, np.arange(batch.shape[0]), last)
            assert losses is not None
            total = losses.sum() + extra * divisor
            if gradients is not None and gradient is not None and total.requires_grad:
                with self.explained():
                    gradients.backward_whole([(total, gradient.to(total.dtype))])
            output = loss_output(losses, counts, divisor, prepared.output_device)
            return replace(output, loss=arrive(total.detach() / divisor, prepared.output_device).float())

    @contextmanager
    def _prepared(
        self,
        inputs: dict[str, Any],
        options: Options,
        is_nested: bool,
        gradients: Gradients | None,
        *,
        needs_loss: bool,
    ) -> Iterator[Prepared]:
        assembly = self.assembly if is_nested else self.refresh()
        batch = read_batch(assembly.anatomy, **inputs | {"prompt_embeds": self.prompt_for(inputs.get("prompt_embeds"))})
        if needs_loss or batch.labels is not None:
            options.divisor(options.counts(batch.shape[0], batch.labels))
        given = inputs["input_ids"] if batch.embeds is None else batch.embeds
        device = self.output_device(options.output_device, given)
        randomness = assembly.randomness(self._survey.training)
        reason = self._direct_reason(batch, options, randomness)
        if reason is not None and not is_nested and not batch.uses_cache:
            self.warn_once(f"this call runs its stages one after another, because {reason}.", DirectPathWarning)
        is_direct = is_nested or reason is not None
        seeds = options.seeds(batch.shape[0], randomness.dropout)
        with nullcontext([]) if is_nested else self.taps(assembly.ties, batch.shape[0], device) as taps:
            call = Call(
                assembly.ties,
                {i: assembly.ties.stand_ins(i, None if is_direct else gradients) for i in self.stages},
                recompute=self.recompute and not batch.uses_cache,
                seeds=seeds,
                replays_generators=is_direct,
                taps=taps,
                has_user_code=bool(taps or options.loss_fn or self._survey.hooked or self._has_stage_hooks()),
            )
            yield Prepared(batch, call, options, device, is_direct)

    def _has_stage_hooks(self) -> bool:
        return any(stage._forward_hooks or stage._forward_pre_hooks for stage in self.stages.values())

    def _direct_reason(self, batch: Batch, options: Options, randomness: Randomness) -> str | None:
        objection = self.assembly.probes.stage_objection or adapter_objection(self.model)
        if objection is not None:
            return f"{type(self.assembly.anatomy.model).__name__} cannot run as stages: {objection}"
        if randomness.other:
            return "the model draws random numbers other than dropout masks in train mode"
        hooked = self._survey.user_hooked
        if hooked and not options.sets_micro_batch_size:
            return (
                "a module has a plain hook, which must see the whole batch at once; use `capture` or `intervene`, "
                "or pass `micro_batch_size` to the call to let hooks fire for each micro-batch"
            )
        if hooked and not hooked <= {module for stage in self.stages.values() for module in stage.modules()}:
            return "a module that spans the stages has a hook"
        return "a cache is used" if batch.uses_cache else batch.irregularity()

    def _pipelined(self, prepared: Prepared, goal: Goal, gradients: Gradients | None) -> PipelinedJob:
        assembly, batch, call, options = self.assembly, prepared.batch, prepared.call, prepared.options
        objection = assembly.probes.sharing_objection
        if objection and batch.prompt is not None and batch.shape[0] > 1 and self.fast_paths.share_prompt:
            self.warn_once(f"the prompt is computed for each row, because this model cannot share it: {objection}.")
        tapped = {module for tap in call.taps for module in tap.modules.values()}
        in_head = set(assembly.anatomy.module(assembly.anatomy.head or "").modules())
        head = Head(assembly, call, self.fast_paths, is_watched=bool(in_head & (tapped | self._survey.hooked)))
        is_watched = bool(tapped or self._survey.user_hooked)
        demand = find_demand(
            assembly, batch, call, goal, self.fast_paths, is_watched=is_watched, runs_whole=head.runs_whole
        )
        self._sizer = self._sizer or Sizer(assembly.anatomy, self.plan)
        layout = self._sizer.layout(demand, micro_batch_size=options.micro_batch_size, recompute=call.recompute)
        job = PipelinedJob(assembly, self.stages, call, batch, layout, head, goal, gradients)
        self.execute(job)
        return job

    def _direct(self, prepared: Prepared, labels: np.ndarray | None) -> DirectResult:
        run = DirectRun(self.assembly, self.direct_model, prepared.call, prepared.batch)
        groups = run.groups()
        if groups is not None:
            self.warn_once("rows of different lengths run apart, because this model's results change with padding.")
        with self.explained():
            return run.run(groups, labels)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            explain(error, self.model, lambda name: self.describe(self.stage_of(name)) if name else None)
            raise

    def stage_of(self, name: str) -> int | None:
        module = self.model.get_submodule(name)
        return next((i for i, stage in self.stages.items() if any(module is part for part in stage.modules())), None)

    def _auxiliary_loss(self, output: Any, device: torch.device) -> Tensor | float:
        """A mixture of experts' balancing loss, which transformers adds when router logits are asked for."""
        auxiliary = getattr(output, "aux_loss", None)
        if not isinstance(auxiliary, Tensor):
            return 0.0
        base = self.assembly.anatomy.model
        for holder in (base, base.config.get_text_config()):
            for name in ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"):
                if hasattr(holder, name):
                    return getattr(holder, name) * arrive(auxiliary, device)
        raise ValueError(
            "the weight of this model's auxiliary loss is unknown: leave out `labels` and add it yourself."
        )


def _new_shell(runner: "weakref.ref[LanguageRunner]", stage: int) -> Shell:
    alive = runner()
    if alive is None:
        raise RuntimeError("this stage's ShardedModel has been dropped: keep a reference to it.")
    return alive.current().shell(stage)


def _row_losses(logits: Tensor, labels: np.ndarray, batch: Batch) -> Tensor:
    row, column = np.nonzero(labels != IGNORED)
    width = batch.shape[1]
    wanted = np.stack([row * width + batch.predictors[row, column], labels[row, column], row * width + column])
    sources, targets, places = upload(wanted, logits.device)
    losses = cross_entropies(logits.flatten(0, 1).index_select(0, sources), targets)
    return losses.new_zeros(labels.size).index_copy(0, places, losses).view(labels.shape).sum(1)


def _model_output(own: Any, device: torch.device, loss: Any, logits: Any, row_losses: Any) -> Any:
    """`row_losses` is an attribute and not an item, since tools take every item but the loss for a prediction."""
    extras = {} if own is None else {name: moved(value, device) for name, value in own.items()}
    output = (CausalLMOutputWithPast if own is None else type(own))(**extras | {"loss": loss, "logits": logits})
    output.row_losses = row_losses
    return output
