"""What calls on every kind of sharded model share: one call at a time, workers, observers, profiles and warnings."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from shardpipe.compat.transforms import active_transform
from shardpipe.engine.fast_paths import FastPaths, SlowPathWarning
from shardpipe.engine.observers.capture import Observers, captures_in
from shardpipe.engine.observers.controls import Controls
from shardpipe.engine.observers.observer import Tap, hooked
from shardpipe.engine.runtime.errors import explain
from shardpipe.engine.runtime.executor import Job, Links, run_stage, thread_links
from shardpipe.engine.runtime.gradients import Gradients, Replicas
from shardpipe.engine.runtime.precise_sums import Aliases
from shardpipe.engine.runtime.profile import Profile
from shardpipe.engine.runtime.report import LOGGER, Decision
from shardpipe.engine.runtime.switches import NeedsTurns, check_unswitched, users_code, watching_switches
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.workers import Workers
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS
from shardpipe.partition.layout.schedule import Action, Kind, programs_for
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.state import ModelState

_TAKES_TURNS: ContextVar[bool] = ContextVar("takes_turns", default=False)  # The call's stages must not overlap.
_Result = TypeVar("_Result")


class Turn(NamedTuple):
    is_nested: bool
    observers: Observers


class Runner:
    gradients_type = Gradients
    state: ModelState

    def __init__(self, model: nn.Module, devices: Sequence[torch.device], fast_paths: FastPaths) -> None:
        self.model, self.devices, self.fast_paths = model, tuple(devices), fast_paths
        self.local_stages: Sequence[int] = range(len(self.devices))  # Those that this process runs.
        self.owning_stages: Sequence[int] = range(len(self.devices))
        self.controls = Controls()
        self.profiles: list[Profile] = []
        self.workers = Workers(self.devices)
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
        if is_nested:
            check_unswitched()
        lock = nullcontext() if is_nested else self._locks.setdefault(os.getpid(), threading.Lock())
        with lock, self.controls.inside_call():
            yield is_nested

    @contextmanager
    def calling(self, observers: Observers | None = None) -> Iterator[Turn]:
        """`turn`, for a call that the open captures, or `watchers`, look into. An error leaves captures empty."""
        observers = self.controls.observers() if observers is None else observers
        with self.turn() as is_nested:
            if is_nested and observers:  # Their hooks go on modules that other stages may be running.
                check_unswitched(writes_state=True)
            captures = captures_in(observers)
            for capture in captures:
                capture.forget()
            try:
                yield Turn(is_nested, observers)
            except BaseException:
                for capture in captures:
                    capture.forget()
                raise

    def run(self, call: Callable[[], _Result]) -> _Result:
        """`call()`, out of the sight of `torch.compile`, which cannot follow threads, probes or a plan."""
        return self._attempt(call, torch.compiler.is_compiling())

    @torch.compiler.disable
    def _attempt(self, call: Callable[[], _Result], is_compiled: bool) -> _Result:
        """`call()`, and again without overlap if users' code in it turns out to need the model to itself."""
        if is_compiled:
            self.warn_once("`torch.compile` cannot reach into a sharded model's call: compile each block instead.")
        if self.is_nested:
            return call()
        with suppress(NeedsTurns):
            return call()
        self.warn_once(
            "this call starts again with its stages taking turns, because a `loss_fn`, tap or hook changes the "
            "model while other stages use it. Compute what needs another adapter or mode before the call, or set "
            "`FastPaths(overlap=False)`."
        )
        token = _TAKES_TURNS.set(True)
        try:
            return call()
        finally:
            _TAKES_TURNS.reset(token)

    def warn_once(self, message: str, category: type[Warning] = SlowPathWarning) -> None:
        if message not in self._warned:
            warnings.warn(message, category, stacklevel=2)
            self._warned.add(message)

    def report(self, decision: Decision) -> None:
        LOGGER.info("%s", decision)
        for profile in self.profiles:
            profile.add(decision)

    def output_device(self, chosen: torch.device | None, given: Tensor) -> torch.device:
        return chosen or (self.devices[0] if given.device.type == "cpu" else given.device)

    @contextmanager
    def taps(self, ties: Ties, rows: int, output_device: torch.device, observers: Observers) -> Iterator[list[Tap]]:
        """For one forward."""
        taps = [Tap(self.modules_at(each.sites), each.begin(rows, output_device)) for each in observers]
        with ExitStack() as stack:
            for tap in taps:
                stack.enter_context(hooked(tap.modules, ties, tap))
            yield taps

    def modules_at(self, sites: Sequence[Site]) -> dict[Site, nn.Module]:
        return {site: self.model.get_submodule(site.module) for site in sites}

    @contextmanager
    def all_or_nothing(self, is_nested: bool) -> Iterator[Gradients]:
        if is_nested:
            raise RuntimeError(
                "`forward_backward` cannot run inside another call of the model: use `model(...)` there."
            )
        if transform := active_transform():
            raise RuntimeError(
                f"`forward_backward` writes to `.grad`, which {transform} cannot follow: use `model(...)`."
            )
        if not torch.is_grad_enabled():
            raise RuntimeError("`forward_backward` was called under `no_grad` or `inference_mode`: use `score` there.")
        with self.gradients_type() as gradients:
            gradients.set_aside(self.model.parameters())
            yield gradients
            if not gradients.has_run:
                raise RuntimeError(
                    "nothing in this call needs a gradient: pass a prompt or `inputs_embeds` that requires one, make "
                    "some weights trainable, or use `score`."
                )

    def execute(self, job: Job, rank_links: Mapping[int, Links] | None = None) -> None:
        owning_stages = self.owning_stages[: job.virtual_stage_count]
        programs, stages = programs_for(owning_stages, job.layout), [i for i in self.local_stages if i in owning_stages]
        if rank_links is None:
            by_virtual_stage, wake = thread_links([self.devices[stage] for stage in owning_stages])
            links: Mapping[int, Links] = dict(enumerate(by_virtual_stage))
        else:  # A rank sees at its next action that it is cancelled, and so needs no waking.
            links, wake = rank_links, lambda: None
        overlaps = self.fast_paths.overlap and not _TAKES_TURNS.get()
        in_turn = () if overlaps else tuple(Kind)
        if overlaps and job.layout.is_host_bound and not job.call.has_user_code:
            in_turn = (Kind.FORWARD,)  # Threads that are all in Python would hand the GIL over at every operation.
        working = partial(_working, tuple(self.profiles), dict.fromkeys(in_turn, threading.Lock()))

        def cancel() -> None:
            job.call.is_cancelled = True
            wake()

        def work(stage: int) -> None:
            own = {
                virtual_stage: ends for virtual_stage, ends in links.items() if owning_stages[virtual_stage] == stage
            }
            try:
                with users_code() if self.state.plain_hooked else nullcontext():
                    run_stage(job, stage, own, programs[stage], working)
            except Exception as error:
                explain(error, self.model, lambda _: self.describe(stage))
                raise

        with ExitStack() as stack:
            for profile in self.profiles:
                stack.enter_context(profile.call())
            if job.call.has_user_code:
                stack.enter_context(watching_switches(self.state, overlaps=overlaps and len(stages) > 1))
            if len(job.layout.micro_batches) > MOST_HALF_PRECISION_TERMS and torch.is_grad_enabled():
                if job.gradients is None:
                    job.call.aliases = Aliases()
                else:
                    stack.enter_context(job.gradients.summed_in_fp32())
            self.workers.run([partial(work, stage) for stage in stages], cancel)

    def replicate(self, tensor: Tensor) -> Replicas:
        return Replicas(tensor, self.devices)

    def describe(self, stage: int | None) -> str | None:
        return None if stage is None else f"stage {stage} ({self.devices[stage]})"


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
