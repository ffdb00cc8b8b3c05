"""Runs a schedule: each stage's forwards and backwards in order, passing tensors over links."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from typing import Protocol, cast

import torch
from torch import Tensor

from shardpipe.engine.runtime.frames import Execution
from shardpipe.engine.runtime.gradients import Gradients, inlet, outlet
from shardpipe.engine.runtime.transfer import arrive, mark_ready
from shardpipe.engine.runtime.workers import Cancelled
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS, Layout
from shardpipe.partition.layout.schedule import Action, Kind, Program

Message = tuple[Tensor | None, ...]
Roots = list[tuple[Tensor, Tensor]]  # Where a backward starts, with the gradient there.


class StageWork(Protocol):
    """What a job's micro-batches compute."""

    execution: Execution
    layout: Layout
    virtual_stage_count: int  # It may end before the model does.
    gradients: Gradients | None  # Set when each stage runs its own backward.

    def forward(self, virtual_stage: int, micro_batch: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The first virtual stage gets no inputs, and takes them from the batch."""

    def finish(self, stage: int, micro_batch: int, outputs: tuple[Tensor, ...]) -> Roots:
        """Keep the results that follow from the last stage's outputs. The first stage does so for a lent head."""

    def release(self, virtual_stage: int, micro_batch: int) -> Roots:
        """Drop what later micro-batches read from this one. Returns it, with the gradient that they gave it."""


class Link(Protocol):
    """Carries messages one way between two stages, in order."""

    def send(self, message: Message) -> None:
        """Does not wait for the receiver."""

    def receive(self) -> Message:
        """The tensors on the receiver's device; each needs a gradient if the one sent did."""


class ThreadLink:
    def __init__(self, source: torch.device, target: torch.device) -> None:
        self._source, self._target = source, target
        self._queue: SimpleQueue[tuple[Message, torch.Event | None] | None] = SimpleQueue()

    def send(self, message: Message) -> None:
        self._queue.put((message, mark_ready(self._source) if message and self._source != self._target else None))

    def receive(self) -> Message:
        item = self._queue.get()
        if item is None:
            raise Cancelled
        message, ready = item
        # Moved in the receiver's thread: autograd orders work by a per-thread count, and else backward is serial.
        return tuple(
            None if x is None else arrive(x, self._target, ready if x.device == self._source else None) for x in message
        )

    def cancel(self) -> None:
        self._queue.put(None)


@dataclass(frozen=True)
class Links:
    """A virtual stage's links, or None where it has no such peer."""

    inputs: Link | None
    outputs: Link | None
    output_gradients: Link | None
    input_gradients: Link | None
    to_other_end: Link | None = None  # These two join the first stage and the last, for lent heads.
    from_other_end: Link | None = None


Working = Callable[[int, Action], AbstractContextManager[object]]


def run_program(
    job: StageWork,
    owners: Mapping[int, int],
    links: Mapping[int, Links],
    program: Program,
    working: Working,
    explain: Callable[[Exception, int], None],
) -> None:
    """One thread's part in a job. `owners` has the stage of each virtual stage that `program` is on.

    `explain` is told of an error, and of the stage that raised it.
    """
    counts = Counter(owners.values())
    # Each saved tensor that autograd frees takes the GIL from the other stages' threads.
    frees_late = job.layout.is_host_bound and not job.execution.recompute and len(counts) == 1
    runs = {
        i: _VirtualStageRun(job, stage, i, links[i], working, drops_outputs=counts[stage] > 1, frees_late=frees_late)
        for i, stage in owners.items()
    }
    try:
        for virtual_stage, action in program:
            if job.execution.cancelled.is_set():
                raise Cancelled
            try:
                _METHODS[action.kind](runs[virtual_stage], action)
            except Exception as error:
                explain(error, owners[virtual_stage])
                raise
    finally:
        for run in runs.values():
            run.clear()


class _VirtualStageRun:
    """Every backward sends a message, if only an empty one, so none runs further ahead than its schedule says."""

    def __init__(
        self,
        job: StageWork,
        stage: int,
        virtual_stage: int,
        links: Links,
        working: Working,
        *,
        drops_outputs: bool,
        frees_late: bool,
    ) -> None:
        self._job, self._stage, self._virtual_stage = job, stage, virtual_stage
        self._links, self._working, self._frees_late = links, working, frees_late
        self._drops_outputs = drops_outputs  # Or its stage would hold those of every virtual stage and micro-batch.
        self._outputs: dict[int, tuple[Tensor, ...]] = {}
        self._roots: dict[int, Roots] = {}
        self._input_gradients: dict[int, list[Tensor | None]] = {}
        self._lent: dict[int, Message | None] = {}  # In the order of lending, with the answer once it is here.

    def clear(self) -> None:
        for held in (self._outputs, self._roots, self._input_gradients, self._lent):
            held.clear()

    def forward(self, action: Action) -> None:
        job, links, i = self._job, self._links, action.micro_batch
        micro_batch, trains = job.layout.micro_batches[i], job.gradients is not None
        onward = links.outputs or (links.to_other_end if micro_batch.lent_head else None)
        inputs = () if links.inputs is None else links.inputs.receive()
        with self._working(self._stage, action):
            inputs, self._input_gradients[i] = self._cut_off(inputs)
            if job.execution.aliases is not None and self._virtual_stage == 0 and i % MOST_HALF_PRECISION_TERMS == 0:
                torch.clear_autocast_cache()  # Its copy of a weight would sum all their gradients in half precision.
            outputs = job.forward(self._virtual_stage, i, inputs)
            if onward is None and not (trains and micro_batch.late_head):
                self._roots[i] = job.finish(self._stage, i, outputs)
            elif trains:
                self._outputs[i] = tuple(map(outlet, outputs)) if onward and self._drops_outputs else outputs
        if onward is not None:
            onward.send(outputs)
            if links.outputs is None:
                self._lent[i] = None

    def backward(self, action: Action) -> None:
        job, links, i = self._job, self._links, action.micro_batch
        grads = self._output_gradients(i)
        if job.gradients is None:
            job.release(self._virtual_stage, i)
        else:
            with self._working(self._stage, action):
                self._go_back(self._starts(i, grads) + job.release(self._virtual_stage, i))
        input_gradients = tuple(self._input_gradients.pop(i))
        if links.input_gradients is not None:
            links.input_gradients.send(input_gradients)

    def borrowed_head(self, action: Action) -> None:
        links = self._links
        assert links.from_other_end is not None and links.to_other_end is not None
        outputs = links.from_other_end.receive()
        with self._working(self._stage, action):
            outputs, grads = self._cut_off(outputs)
            self._go_back(self._job.finish(self._stage, action.micro_batch, outputs))
        links.to_other_end.send(tuple(grads))

    def _cut_off(self, received: Message) -> tuple[tuple[Tensor, ...], list[Tensor | None]]:
        """The tensors cut from the sender's graph, and the list in which backward will leave their gradients."""
        tensors = cast(tuple[Tensor, ...], received)  # Only a message of gradients has gaps.
        if self._job.gradients is None:
            return tensors, []
        grads: list[Tensor | None] = [None] * len(tensors)
        cut = (inlet(x, partial(grads.__setitem__, k)) if x.requires_grad else x for k, x in enumerate(tensors))
        return tuple(cut), grads

    def _output_gradients(self, i: int) -> Message | None:
        """None if this stage runs the head itself."""
        links = self._links
        if links.output_gradients is not None:
            return links.output_gradients.receive()
        while self._lent.get(i, ()) is None:  # Chunks go back in another order than they were lent in.
            assert links.from_other_end is not None
            oldest = next(j for j, answer in self._lent.items() if answer is None)
            self._lent[oldest] = links.from_other_end.receive()
        return self._lent.pop(i, None)

    def _starts(self, i: int, grads: Message | None) -> Roots:
        if grads is not None:
            return [(x, grad) for x, grad in zip(self._outputs.pop(i), grads, strict=True) if grad is not None]
        return self._roots.pop(i) if i in self._roots else self._job.finish(self._stage, i, self._outputs.pop(i))

    def _go_back(self, roots: Roots) -> None:
        job, roots = self._job, [(x, grad) for x, grad in roots if x.requires_grad]
        if roots and job.gradients is not None:  # There are none before the first stage that has something to train.
            has_user_code = job.execution.has_user_code
            job.gradients.backward(roots, self._stage, has_user_code=has_user_code, frees_late=self._frees_late)


_METHODS = {
    Kind.FORWARD: _VirtualStageRun.forward,
    Kind.BACKWARD: _VirtualStageRun.backward,
    Kind.LENT_HEAD: _VirtualStageRun.borrowed_head,
}


def thread_links(devices: Sequence[torch.device]) -> tuple[list[Links], Callable[[], None]]:
    """Links for virtual stages in one process, and the function that wakes all who wait on them."""
    forward = [ThreadLink(a, b) for a, b in pairwise(devices)]
    backward = [ThreadLink(b, a) for a, b in pairwise(devices)]
    to_last, to_first = ThreadLink(devices[0], devices[-1]), ThreadLink(devices[-1], devices[0])

    def cancel() -> None:
        for link in (*forward, *backward, to_last, to_first):
            link.cancel()

    ends = zip([None, *forward], [*forward, None], [*backward, None], [None, *backward], strict=True)
    links = [Links(*each) for each in ends]
    if len(links) > 1:
        links[0] = replace(links[0], to_other_end=to_last, from_other_end=to_first)
        links[-1] = replace(links[-1], to_other_end=to_first, from_other_end=to_last)
    return links, cancel


def rank_virtual_links(stages: Sequence[int], own: int, device: torch.device, rank: Links) -> dict[int, Links]:
    """For one rank's virtual stages. `stages` has the stage of each.

    From the last stage back to the first, tensors go over the link between the two ends.
    """
    local, _ = thread_links([device] * len(stages))  # A stage never waits for itself.
    result = {}
    for virtual_stage in (virtual_stage for virtual_stage, stage in enumerate(stages) if stage == own):
        links = replace(local[virtual_stage], to_other_end=rank.to_other_end, from_other_end=rank.from_other_end)
        if virtual_stage > 0 and stages[virtual_stage - 1] != own:
            before = rank.inputs or rank.from_other_end
            links = replace(links, inputs=before, input_gradients=before)
        if virtual_stage < len(stages) - 1 and stages[virtual_stage + 1] != own:
            after = rank.outputs or rank.to_other_end
            links = replace(links, outputs=after, output_gradients=after)
        result[virtual_stage] = links
    return result
