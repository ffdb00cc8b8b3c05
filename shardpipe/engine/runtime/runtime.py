"""What outlasts a call, and what every job runs on: the stages' threads, one call at a time, profiles and warnings."""

import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from shardpipe.engine.fast_paths import FastPaths, SlowPathWarning
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.observers.controls import Controls
from shardpipe.engine.observers.observer import Observers
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.runtime.errors import explain
from shardpipe.engine.runtime.executor import StageWork, Working, run_program
from shardpipe.engine.runtime.profile import Profile
from shardpipe.engine.runtime.report import LOGGER, Report
from shardpipe.engine.runtime.switches import check_unswitched, users_code, watching_switches
from shardpipe.engine.runtime.workers import Workers
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS
from shardpipe.partition.layout.schedule import Action, Kind, Program, depth_first, programs_for
from shardpipe.partition.model.state import ModelState


class Runtime:
    state: ModelState
    is_offloaded = False

    def __init__(
        self, model: nn.Module, devices: Sequence[torch.device], fast_paths: FastPaths, group: RankGroup
    ) -> None:
        self.model, self.devices, self.fast_paths, self.group = model, tuple(devices), fast_paths, group
        self.local_stages = group.local_stages(len(self.devices))
        self.owning_stages: Sequence[int] = range(len(self.devices))  # By virtual stage.
        self.stages: Mapping[int, nn.Module] = {}
        self.controls = Controls()
        self.profiles: list[Profile] = []
        self.workers = Workers([self.devices[stage] for stage in self.local_stages])
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork copies a lock, but not the thread that has it.
        self._warned: set[str] = set()

    @property
    def is_nested(self) -> bool:
        """A hook, an observer or `loss_fn` is calling the model, whose workers are busy with the outer call."""
        return self.controls.depth > 0

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Wait for other threads' calls. Yields whether this call is nested."""
        is_nested = self.is_nested
        if is_nested and self.group.spans_processes:
            raise RuntimeError("across ranks the model cannot be called from inside one of its own calls.")
        if is_nested:
            check_unswitched()
        lock = nullcontext() if is_nested else self._locks.setdefault(os.getpid(), threading.Lock())
        with lock, self.controls.inside_call():
            yield is_nested

    @contextmanager
    def calling(self, observers: Observers) -> Iterator[bool]:
        """`turn`, for a call that `observers` look into. An error leaves captures empty."""
        with self.turn() as is_nested:
            if is_nested and observers:  # Their hooks go on modules that other stages may be running.
                check_unswitched(writes_state=True)
            captures = captures_in(observers)
            for capture in captures:
                capture.forget()
            try:
                yield is_nested
            except BaseException:
                for capture in captures:
                    capture.forget()
                raise

    def execute(self, work: StageWork, *, overlaps: bool, needs_threads: bool = True) -> None:
        """Run the schedule of `work.layout`, with a thread for each of this process's stages.

        Without `needs_threads` the caller's thread runs them all, and so each CPU stage has all the cores.
        """
        owners, execution = self.owning_stages[: work.virtual_stage_count], work.execution
        stages = [stage for stage in self.local_stages if stage in owners]
        # Threads that are all in Python would hand the GIL over at every operation, so their forwards take turns.
        # A GPU's backward still gains from a thread of its own. On the CPU, waking one takes longer than it saves.
        is_host_bound = overlaps and work.layout.is_host_bound and not execution.has_user_code
        in_turn = (Kind.FORWARD,) if is_host_bound else () if overlaps else tuple(Kind)
        is_inline = not needs_threads and not self.group.spans_processes
        if is_inline or (is_host_bound and all(device.type == "cpu" for device in self.devices)):
            threads = [(stages, depth_first(len(owners), work.layout.micro_batches))]
        else:
            programs = programs_for(owners, work.layout, is_offloaded=self.is_offloaded)
            threads = [([stage], programs[stage]) for stage in stages]
        working: Working = partial(_working, tuple(self.profiles), dict.fromkeys(in_turn, threading.Lock()))
        working = partial(_on_own_device, self.devices, working) if is_inline else working

        def cancel() -> None:
            execution.cancelled.set()
            wake()

        def run(own_stages: list[int], program: Program) -> None:
            own = {i: stage for i, stage in enumerate(owners) if stage in own_stages}
            with users_code() if self.state.plain_hooked else nullcontext():
                run_program(work, own, links, program, working, self._explain)

        with ExitStack() as stack:
            links, wake = stack.enter_context(self.group.links(owners, self.devices))
            for profile in self.profiles:
                stack.enter_context(profile.call())
            if execution.has_user_code:
                stack.enter_context(watching_switches(self.state, overlaps=overlaps and len(stages) > 1))
            if work.gradients is not None and len(work.layout.micro_batches) > MOST_HALF_PRECISION_TERMS:
                stack.enter_context(work.gradients.summed_in_fp32())
            if is_inline:
                run(*threads[0])
            else:
                self.workers.run([partial(run, *each) for each in threads], cancel)

    def _explain(self, error: Exception, stage: int) -> None:
        explain(error, self.model, lambda _: self.describe(stage))

    def warn_once(self, message: str, category: type[Warning] = SlowPathWarning) -> None:
        if message not in self._warned:
            warnings.warn(message, category, stacklevel=2)
            self._warned.add(message)

    def report(self, report: Report) -> None:
        LOGGER.info("%s", report)
        for profile in self.profiles:
            profile.add(report)

    def output_device(self, chosen: torch.device | None, given: torch.Tensor) -> torch.device:
        return chosen or (self.devices[0] if given.device.type == "cpu" else given.device)

    def stage_of(self, name: str) -> int | None:
        """The stage that holds the module with this name; None if it spans several."""
        module = self.model.get_submodule(name)
        return next((i for i, stage in self.stages.items() if any(module is part for part in stage.modules())), None)

    def describe(self, stage: int | None) -> str | None:
        return None if stage is None else f"stage {stage} ({self.devices[stage]})"

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Around the model's own forward: an error in it gets a note that names its module and stage."""
        try:
            yield
        except Exception as error:
            explain(error, self.model, lambda name: self.describe(self.stage_of(name)) if name else None)
            raise


def _working(
    profiles: Sequence[Profile], locks: Mapping[Kind, AbstractContextManager[object]], stage: int, action: Action
) -> AbstractContextManager[object]:
    turn = locks.get(action.kind, nullcontext())
    return _profiled(profiles, turn, stage, action) if profiles else turn


@contextmanager
def _profiled(
    profiles: Sequence[Profile], turn: AbstractContextManager[object], stage: int, action: Action
) -> Iterator[None]:
    with turn, ExitStack() as stack:
        for profile in profiles:
            stack.enter_context(profile.span(stage, action))
        yield


@contextmanager
def _on_own_device(devices: Sequence[torch.device], working: Working, stage: int, action: Action) -> Iterator[None]:
    """In the caller's thread. Some kernels run on the current device, whichever their tensors are on."""
    device = devices[stage]
    with (
        nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index),
        working(stage, action),
    ):
        yield
