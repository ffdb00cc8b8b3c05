"""The parts of a step for a causal transformers model, and keeping up with the changes that users make to it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.compat.modes import outside_checkpoint
from shardpipe.compat.peft_models import is_peft
from shardpipe.compat.transforms import outside_transforms
from shardpipe.engine.advice import costly_declines
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Call
from shardpipe.engine.facts import facts_of_language_model, with_trials
from shardpipe.engine.fast_paths import DirectPathWarning, FastPaths
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.classified_rows import ClassifiedRows, as_for_tokens
from shardpipe.engine.inputs.past import Past
from shardpipe.engine.inputs.reading import as_tensors, check_kept_tokens, read_batch
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.interop.adapters import adds_tokens, outer_prefix, outer_prompt
from shardpipe.engine.interop.backbones import Arguments, Serve, serve_backbones
from shardpipe.engine.jobs.direct import DirectJob
from shardpipe.engine.jobs.phases import find_phases, mean_slots
from shardpipe.engine.jobs.pipelined import PipelinedJob
from shardpipe.engine.laying_out import grow_tree, lay_out
from shardpipe.engine.observers.capture import check_captures
from shardpipe.engine.observers.early_stop import find_stop, idle_stages_advice, whole_model_for
from shardpipe.engine.observers.observer import check_where
from shardpipe.engine.prefix import Prefix
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.readout import Needs
from shardpipe.engine.run import Runner
from shardpipe.engine.runtime.prefetcher import Prefetchers
from shardpipe.engine.runtime.report import Report
from shardpipe.engine.runtime.switches import check_unswitched
from shardpipe.partition.decision import Decision, decide
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.model.anatomy import Anatomy, find_anatomy
from shardpipe.partition.model.stage import Stage, StageModel
from shardpipe.partition.model.state import ModelState
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.planning.plan import Plan
from shardpipe.partition.planning.sizing import Sizer
from shardpipe.partition.rules import PIPELINE
from shardpipe.partition.weights.quantized_layers import check_adapters, keep_packed

_PROBINGS_BEFORE_WARNING = 10  # In a row. More than the sets of settings for which an assembly keeps probes.


class LanguageRunner(Runner[TokenRows]):
    stages: dict[int, Stage]
    _sizer: Sizer | None
    serve: "weakref.WeakMethod[Serve] | None" = None  # The ShardedModel's, for calls of the wrapped model's parts.

    def __init__(self, model: nn.Module, anatomy: Anatomy, plan: Plan, fast_paths: FastPaths, group: RankGroup) -> None:
        self.plan, self.placement = plan, group.placed(plan.placement)
        super().__init__(model, self.placement.devices, fast_paths, group)
        self.owning_stages = [virtual_stage.stage for virtual_stage in self.placement.virtual_stages]
        self.is_offloaded = bool(self.placement.offloaded)
        self.prefetchers = Prefetchers(self.placement, self.local_stages)
        self.stages = {i: Stage([], partial(_new_stage_model, weakref.ref(self), i)) for i in range(len(self.devices))}
        self._probings_in_a_row = 0
        adds_tokens(model)
        self._assemble(anatomy)

    def read_rows(self, call: Call) -> TokenRows:
        inputs = as_tensors(dict(call.inputs))
        batch = self._read_batch(call, inputs)
        check_captures(call.observers, whole_model_for=whole_model_for(call, batch), frees_graph=not call.keeps_graph)
        if call.loop is None:
            check_where(call.observers, batch.real)
        given = inputs["input_ids"] if batch.embeds is None else batch.embeds
        assert isinstance(given, Tensor)
        device = self.output_device(call.output_device, given)
        has_dropout = self.assembly.train_mode(self.state.training).dropout
        kind = ClassifiedRows if self.assembly.anatomy.task is Task.CLASSIFIER and call.backbone is None else TokenRows
        return kind(call, self.assembly, batch, device, has_dropout=has_dropout)

    def decide(self, rows: TokenRows, needs: Needs) -> Decision:
        decision = decide(facts_of_language_model(self, rows, needs))
        facts = decision.facts if decision.is_direct else with_trials(decision.facts, rows)
        return decision if facts is decision.facts else decide(facts)

    def grow_tree(self, rows: TokenRows, needs: Needs, decision: Decision) -> Forest:
        return grow_tree(rows, needs, decision)

    def lay_out(self, rows: TokenRows, needs: Needs, tree: Forest, decision: Decision) -> tuple[Layout, Decision]:
        return lay_out(self.sizer, rows, needs, tree, decision, recompute=self.controls.recompute)

    def pipelined_job(
        self, rows: TokenRows, needs: Needs, tree: Forest, layout: Layout, decision: Decision
    ) -> PipelinedJob:
        declined = {name: decision.reasons[name] for name in vars(self.fast_paths) if not decision.allows(name)}
        phases, given = (
            find_phases(rows, tree, layout, decision),
            rows.lengths[tree.leaves >= 0] + rows.batch.past_length,
        )
        computed = mean_slots(layout, phases, len(self.assembly.anatomy.blocks))
        self.report(Report("pipelined", layout, int(given.sum()), computed, declined))
        for message in costly_declines(rows, needs, tree, layout, decision):
            self.warn_once(message)
        if (stop := find_stop(self.assembly, rows.call)) and (advice := idle_stages_advice(self.assembly, stop)):
            self.warn_once(advice)
        return PipelinedJob(self, rows, tree, layout, decision, phases)

    def direct_job(self, rows: TokenRows, decision: Decision) -> DirectJob:
        reason = decision.reasons[PIPELINE]
        if not (rows.call.is_nested or rows.call.is_rerun or rows.batch.uses_cache):
            self.warn_of_direct_path(reason)
        self.report(Report(f"direct path, because {reason}"))
        return DirectJob(self, self.direct_model, rows, decision)

    def warn_of_direct_path(self, reason: str) -> None:
        self.warn_once(f"this call runs its stages one after another, because {reason}.", DirectPathWarning)

    def _read_batch(self, call: Call, inputs: dict[str, object]) -> Batch:
        anatomy = self.assembly.anatomy
        if call.backbone is not None:  # It takes any keyword, and knows nothing of a PEFT model's prompt.
            if inputs.get("prefix") is not None:
                raise TypeError("a backbone takes no `prefix`: pass it to `model(..., output_hidden_states=True)`.")
            return read_batch(replace(anatomy, keywords=anatomy.keywords | set(inputs)), **inputs)
        known = anatomy.keywords | ({"adapter_names"} if is_peft(self.direct_model) else set())
        soft = {
            "prompt_embeds": self.prompt_for(inputs.get("prompt_embeds")),
            "prefix": self.past_for(inputs.get("prefix")),
        }
        inputs = (as_for_tokens(inputs) if anatomy.task is Task.CLASSIFIER else inputs) | soft
        if anatomy.task is Task.BACKBONE and inputs.get("labels") is not None:
            raise TypeError(
                "a backbone has no head, and so no loss for `labels`: pass a `loss_fn` that reads "
                "`out.last_hidden_state`."
            )
        if inputs.get("labels_are_shifted") is None:
            inputs["labels_are_shifted"] = self.assembly.probes.takes_shifted_labels
        batch = read_batch(replace(anatomy, keywords=known), **inputs)
        self.assembly.check_prompt(batch)
        self.assembly.check_past(batch, self.local_stages)
        if call.loss_fn is not None:
            check_kept_tokens(batch)
        return batch

    @contextmanager
    def turn(self) -> Iterator[bool]:
        with super().turn() as is_nested, nullcontext() if is_nested else self.prefetchers.opened():
            yield is_nested

    def _serve(self, module: nn.Module, backbone: str | None, arguments: Callable[[], Arguments]) -> ModelOutput | None:
        serve = self.serve and self.serve()
        return serve and serve(module, backbone, arguments)

    def _assemble(self, anatomy: Anatomy) -> None:
        check_adapters(self.model)
        keep_packed(self.model)
        self._look(None)
        with torch.inference_mode(False), outside_transforms(), outside_checkpoint():
            if not self.group.spans_processes:
                serve_backbones(self.model, anatomy, self._serve)
            self.assembly = self.group.assemble(self.model, anatomy, self.placement, self.prefetchers, self.controls)
        for i, stage in self.stages.items():
            owned = (name for name, owner in self.assembly.stage_of_parts.items() if owner == i)
            stage.parts = nn.ModuleList(map(anatomy.module, owned))
        self.state = self._look(anatomy)
        self._sizer = None

    def _look(self, anatomy: Anatomy | None) -> ModelState:
        for state in map(vars, self.model.modules()):
            if state.get("gradient_checkpointing"):  # It would drop the cache, and do nothing in eval mode.
                state["gradient_checkpointing"] = False
                self.controls.recompute = True
        return ModelState(self.model, anatomy)

    def refresh(self) -> Assembly:
        if self.state.is_current():
            self._probings_in_a_row = 0
            return self.assembly
        seen = self._look(self.assembly.anatomy)
        with torch.inference_mode(False), outside_transforms(), outside_checkpoint():
            is_rebuilt = seen.structure != self.state.structure
            # An offloaded weight that is now trained becomes resident.
            if is_rebuilt or (seen.trained != self.state.trained and self.prefetchers.settle(self.assembly.anatomy)):
                self._assemble(find_anatomy(self.model))
            else:
                self._follow_settings(seen)
        return self.assembly

    def _follow_settings(self, seen: ModelState) -> None:
        probes = self.assembly.probes
        changed = self.assembly.follow(seen.settings)
        is_same = self.assembly.probes is probes
        self._sizer = self._sizer if is_same and seen.trained == self.state.trained else None
        self.state = seen if is_same else self._look(self.assembly.anatomy)  # Other probes bring new block wrappers.
        self._probings_in_a_row = self._probings_in_a_row + 1 if changed else 0
        if self._probings_in_a_row == _PROBINGS_BEFORE_WARNING:
            self.warn_once(
                f"the model is probed again before each call, because `{min(changed)}` keeps changing: "
                "keep that value in a tensor, or outside the model."
            )

    def current(self) -> Assembly:
        """Up to date, unless a call is using it."""
        if self.is_nested:
            check_unswitched()
            return self.assembly
        with self.turn():
            return self.refresh()

    def prompt_for(self, given: object) -> object:
        given = outer_prompt(self.model, given)
        if given is not None and self.assembly.probes.prompt_objection:
            raise ValueError(f"this model cannot take a soft prompt: {self.assembly.probes.prompt_objection}.")
        return given

    def past_for(self, given: object) -> Past | None:
        given = outer_prefix(self.model, given)
        if isinstance(given, Prefix):
            return given._for_call(self.assembly.anatomy)
        if given is not None and not isinstance(given, Past):
            raise TypeError(f"`prefix` is a {type(given).__name__}: pass what `model.prefill(ids)` returns.")
        return given

    @property
    def sizer(self) -> Sizer:
        self._sizer = self._sizer or Sizer(self.assembly.anatomy, self.plan)
        return self._sizer

    @property
    def direct_model(self) -> nn.Module:
        return self.assembly.anatomy.model if adds_tokens(self.model) else self.model


def _new_stage_model(runner: "weakref.ref[LanguageRunner]", stage: int) -> StageModel:
    alive = runner()
    if alive is None:
        raise RuntimeError("this stage's ShardedModel has been dropped: keep a reference to it.")
    if len(alive.owning_stages) > len(alive.devices):
        raise RuntimeError(
            "the stages of an offloaded or interleaved model cannot be called one by one: "
            "call the model, or its blocks."
        )
    return alive.current().stage_model(stage)
