"""The way of every call: Call, Rows, Decision, Tree, Layout, Job, Readout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from shardpipe.compat.transforms import active_transform
from shardpipe.engine.call import Call
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.jobs.job import Job
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.readouts.readout import Needs, Readout
from shardpipe.engine.runtime.errors import letting_go
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.restart import Restart
from shardpipe.engine.runtime.runtime import Runtime
from shardpipe.partition.decision import Decision
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest

_Rows = TypeVar("_Rows", bound=Rows)
_Result = TypeVar("_Result")


class Runner(Runtime, ABC, Generic[_Rows]):
    """A language model and hand-built stages fill in the abstract parts. `group` is the processes that take part."""

    def step(self, call: Call, make_readout: Callable[[_Rows], Readout[_Result]], grads: Gradients | None) -> _Result:
        rows = self.read_rows(call)
        readout = make_readout(rows)
        rows, decision = self.group.agree(rows, self.decide(rows, readout.needs))
        if decision.is_direct:
            job = self.direct_job(rows, decision)
        else:
            tree = self.group.own_part(self.grow_tree(rows, readout.needs, decision))
            layout, decision = self.group.choose(self.lay_out, rows, readout.needs, tree, decision)
            job = self.pipelined_job(rows, readout.needs, tree, layout, decision)
        self.group.add_up(rows, job.run(readout, grads))
        return readout.result(self.group)

    @abstractmethod
    def refresh(self) -> object:
        """Catch up with what the user has changed in the model. The caller must be inside `turn()`."""

    @abstractmethod
    def read_rows(self, call: Call) -> _Rows:
        """Check the call's inputs, and read them to the host."""

    @abstractmethod
    def decide(self, rows: _Rows, needs: Needs) -> Decision:
        """Gather the facts, and apply the rules."""

    @abstractmethod
    def grow_tree(self, rows: _Rows, needs: Needs, decision: Decision) -> Forest:
        """The tokens that must be computed, with each that rows may share once."""

    @abstractmethod
    def lay_out(self, rows: _Rows, needs: Needs, tree: Forest, decision: Decision) -> tuple[Layout, Decision]:
        """Cut the tree into micro-batches. A trial at their size may rule out more."""

    @abstractmethod
    def pipelined_job(self, rows: _Rows, needs: Needs, tree: Forest, layout: Layout, decision: Decision) -> Job:
        """What runs the micro-batches, with a thread for each stage."""

    @abstractmethod
    def direct_job(self, rows: _Rows, decision: Decision) -> Job:
        """What runs the whole batch through one stage after another."""

    def run(self, call: Call, make_readout: Callable[[_Rows], Readout[_Result]]) -> _Result:
        """One call, out of the sight of `torch.compile`, which cannot follow threads, probes or a plan."""
        return self._run(call, make_readout, torch.compiler.is_compiling())

    @torch.compiler.disable
    def _run(self, call: Call, make_readout: Callable[[_Rows], Readout[_Result]], is_compiled: bool) -> _Result:
        if is_compiled:
            self.warn_once("`torch.compile` cannot reach into a sharded model's call: compile each block instead.")
        observers = call.observers if call.is_rerun else self.controls.observers()
        with letting_go(), self.calling(observers) as is_nested:
            return self.run_within(replace(call, observers=observers, is_nested=is_nested), make_readout)

    def run_within(self, call: Call, make_readout: Callable[[_Rows], Readout[_Result]]) -> _Result:
        """`run`, inside `calling`. A step that turns out to need a slower way leaves no trace, and starts again."""
        while True:
            try:
                with self.group.stepping():
                    if not call.is_nested:
                        self.refresh()
                    with self._gradients(call) as gradients:
                        return self.step(call, make_readout, gradients)
            except Restart as restart:
                if call.is_nested:  # It is the outer call that must start again.
                    raise
                if restart.refusal and self.group.spans_processes:
                    raise ValueError(restart.refusal) from restart.__cause__
                call, warning = replace(call, **restart.changes), restart.warning
            for capture in captures_in(call.observers):
                capture.forget_step()
            self.warn_once(warning)

    @contextmanager
    def _gradients(self, call: Call) -> Iterator[Gradients | None]:
        """Around a step. In `forward_backward`, new gradients reach `.grad` only if it succeeds."""
        if call.method != "forward_backward":
            with nullcontext() if call.keeps_graph else torch.no_grad():
                yield None
            return
        _check_backward(call)
        with self.group.gradients_type() as gradients:
            gradients.set_aside(self.model.parameters())
            yield gradients
            selects_nothing = any(each.where is not None and not each.where.any() for each in call.observers)
            if not gradients.has_run and not selects_nothing:
                raise RuntimeError(
                    "nothing in this call needs a gradient: pass a prompt or `inputs_embeds` that requires one, make "
                    "some weights trainable, or use `score`."
                )


def _check_backward(call: Call) -> None:
    if call.is_nested:
        raise RuntimeError("`forward_backward` cannot run inside another call of the model: use `model(...)` there.")
    if transform := active_transform():
        raise RuntimeError(f"`forward_backward` writes to `.grad`, which {transform} cannot follow: use `model(...)`.")
    if not torch.is_grad_enabled():
        raise RuntimeError("`forward_backward` was called under `no_grad` or `inference_mode`: use `score` there.")
