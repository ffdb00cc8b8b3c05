"""Calls on a transformers causal LM, in one process or across ranks: what all of them share."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from shardpipe.compat.modes import outside_checkpoint
from shardpipe.compat.transforms import outside_transforms
from shardpipe.engine.advice import costly_declines
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Options
from shardpipe.engine.decision import Declines
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.interop.adapters import has_own_prompt, outer_prompt
from shardpipe.engine.jobs.pipelined import PipelinedJob
from shardpipe.engine.joiner import LossOutput
from shardpipe.engine.observers.early_stop import idle_stages_advice
from shardpipe.engine.readouts.readout import Readout
from shardpipe.engine.run import Runner
from shardpipe.engine.runtime.errors import explain
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.prefetcher import Prefetchers
from shardpipe.engine.runtime.report import Decision
from shardpipe.engine.work import Prepared, Work
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.model.anatomy import Anatomy, find_anatomy
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.stage import Stage, StageModel
from shardpipe.partition.model.state import ModelState
from shardpipe.partition.planning.plan import Plan
from shardpipe.partition.planning.sizing import Sizer
from shardpipe.partition.weights.quantized_layers import check_adapters, keep_packed

_PROBINGS_BEFORE_WARNING = 10  # In a row. More than the sets of settings for which an assembly keeps probes.
_Result = TypeVar("_Result")


class RowNotFinite(Exception):  # Not an error: it makes the call start again with its rows apart.
    def __init__(self, seeds: Tensor | None) -> None:
        self.seeds = seeds


class LanguageRunner(Runner, ABC):
    def __init__(
        self,
        model: nn.Module,
        anatomy: Anatomy,
        plan: Plan,
        fast_paths: FastPaths,
        placement: Placement | None = None,
        only_stage: int | None = None,
    ) -> None:
        """A rank has a `placement` with its own device for the plan's, and runs `only_stage`."""
        self.plan, self.placement = plan, placement or plan.placement
        super().__init__(model, self.placement.devices, fast_paths)
        self.local_stages = self.local_stages if only_stage is None else (only_stage,)
        self.owning_stages = [virtual_stage.stage for virtual_stage in self.placement.virtual_stages]
        self.prefetchers = Prefetchers(self.placement, self.local_stages)
        self.stages = {i: Stage([], partial(_new_stage_model, weakref.ref(self), i)) for i in range(len(self.devices))}
        self._probings_in_a_row = 0
        has_own_prompt(model)
        self._assemble(anatomy)

    @abstractmethod
    def _new_assembly(self, anatomy: Anatomy) -> Assembly: ...

    @abstractmethod
    def _losses(self, inputs: dict[str, object], options: Options, *, backward: bool) -> LossOutput:
        """One attempt, which may raise `RowNotFinite`."""

    @abstractmethod
    def fall_back(self, reason: str, *, is_expected: bool) -> None:
        """Told that a call needs the direct path, before anything has run."""

    @contextmanager
    def turn(self) -> Iterator[bool]:
        with super().turn() as is_nested, nullcontext() if is_nested else self.prefetchers.opened():
            yield is_nested

    def _assemble(self, anatomy: Anatomy) -> None:
        check_adapters(self.model)
        keep_packed(self.model)
        self._look()
        with torch.inference_mode(False), outside_transforms(), outside_checkpoint():
            self.assembly = self._new_assembly(anatomy)
        for i, stage in self.stages.items():
            owned = (name for name, owner in self.assembly.stage_of_parts.items() if owner == i)
            stage.parts = nn.ModuleList(map(anatomy.module, owned))
        self.state = self._look()
        self._sizer: Sizer | None = None

    def _look(self) -> ModelState:
        for state in map(vars, self.model.modules()):
            if state.get("gradient_checkpointing"):  # It would drop the cache, and do nothing in eval mode.
                state["gradient_checkpointing"] = False
                self.controls.recompute = True
        return ModelState(self.model)

    def refresh(self) -> Assembly:
        """Catch up with what the user has changed since the last call. The caller must be inside `turn()`."""
        if self.state.is_current():
            self._probings_in_a_row = 0
            return self.assembly
        seen = self._look()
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
        changed = self.assembly.follow_settings()
        is_same = self.assembly.probes is probes
        self._sizer = self._sizer if is_same and seen.trained == self.state.trained else None
        self.state = seen if is_same else self._look()  # Other probes come with new gates.
        self._probings_in_a_row = self._probings_in_a_row + 1 if changed else 0
        if self._probings_in_a_row == _PROBINGS_BEFORE_WARNING:
            self.warn_once(
                f"the model is probed again before each call, because `{min(changed)}` keeps changing: "
                "keep that value in a tensor, or outside the model."
            )

    def current(self) -> Assembly:
        with self.turn() as is_nested:
            return self.assembly if is_nested else self.refresh()

    def prompt_for(self, given: object) -> object:
        given = outer_prompt(self.model, given)
        if given is not None and self.assembly.probes.prompt_objection:
            raise ValueError(f"this model cannot take a soft prompt: {self.assembly.probes.prompt_objection}.")
        return given

    @property
    def direct_model(self) -> nn.Module:
        return self.assembly.anatomy.model if has_own_prompt(self.model) else self.model

    def losses(self, inputs: dict[str, object], options: Options, *, backward: bool) -> LossOutput:
        return self._keeping_rows_apart(partial(self._losses, inputs, backward=backward), options)

    def _keeping_rows_apart(self, attempt: Callable[[Options], _Result], options: Options) -> _Result:
        try:
            return attempt(options)
        except RowNotFinite as stop:
            options = replace(options, is_repeat=True, row_seeds=stop.seeds)
        self.warn_once("a row is not finite, so this call runs again with its rows apart, or it would spoil others.")
        return attempt(options)

    def _loss_readout(self, prepared: Prepared, backward: bool) -> Readout:
        options, dtype = prepared.options, self.assembly.anatomy.dtype
        gradient = options.loss_gradient(prepared.divisor, self.devices[-1], dtype) if backward else None
        return Readout(prepared.batch.labels, False, options.loss_fn, prepared.groups, gradient)

    def _layout(self, prepared: Prepared, work: Work) -> tuple[Layout, Declines]:
        self._sizer = self._sizer or Sizer(self.assembly.anatomy, self.plan)
        return work.laid_out(self.assembly, self._sizer, prepared)

    def _job(
        self, prepared: Prepared, work: Work, layout: Layout, declines: Declines, gradients: Gradients | None
    ) -> PipelinedJob:
        given = int(work.reader.tokens.lengths[work.forest.leaves >= 0].sum())
        self.report(Decision("pipelined", layout, given, layout.slots, declines))
        for message in costly_declines(declines, work.reader, work.forest, layout, len(self.devices)):
            self.warn_once(message)
        call = prepared.call
        if advice := call.stop and idle_stages_advice(self.assembly, call.stop):
            self.warn_once(advice)
        call.recompute, call.parks = call.recompute or layout.recompute, layout.parks
        call.replays = "replay" not in declines and not self.state.hooked
        call.row_tokens = prepared.batch.counts
        stages = {i: self.stages[i] for i in self.local_stages}
        return PipelinedJob(self.assembly, stages, prepared, work, layout, gradients)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            explain(error, self.model, lambda name: self.describe(self.stage_of(name)) if name else None)
            raise

    def full_names(self, names: Sequence[str]) -> list[str]:
        """Names under the transformers model, as they are under a PEFT wrapper."""
        prefix = self._prefix()
        return [prefix + name for name in names]

    def own_sites(self, sites: Sequence[Site]) -> list[Site]:
        """The other way round."""
        prefix = self._prefix()
        return [site._replace(module=site.module.removeprefix(prefix)) for site in sites]

    def _prefix(self) -> str:
        base = self.assembly.anatomy.model
        return next(name and f"{name}." for name, module in self.model.named_modules() if module is base)

    def stage_of(self, name: str) -> int | None:
        module = self.model.get_submodule(name)
        return next((i for i, stage in self.stages.items() if any(module is part for part in stage.modules())), None)


def _new_stage_model(runner: "weakref.ref[LanguageRunner]", stage: int) -> StageModel:
    alive = runner()
    if alive is None:
        raise RuntimeError("this stage's ShardedModel has been dropped: keep a reference to it.")
    if len(alive.owning_stages) > len(alive.devices):
        raise RuntimeError(
            "the stages of an offloaded model cannot be called one by one: call the model, or its blocks."
        )
    return alive.current().stage_model(stage)
