"""Runs a schedule: each stage's forwards and backwards in order, passing tensors over links."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, Protocol

import torch
from torch import Tensor

from shardpipe.engine.runtime.frames import Call
from shardpipe.engine.runtime.gradients import Gradients, inlet
from shardpipe.engine.runtime.transfer import arrive, mark_ready
from shardpipe.engine.runtime.workers import Cancelled
from shardpipe.partition.planning.layout import Layout
from shardpipe.partition.planning.schedule import Action

Message = tuple[Tensor | None, ...]


class Job(Protocol):
    """What the micro-batches of one call compute."""

    call: Call
    layout: Layout
    gradients: Gradients | None  # Set when each stage runs its own backward.

    def forward(self, stage: int, micro_batch: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The first stage gets no inputs, and takes them from the batch."""

    def finish(self, micro_batch: int, outputs: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor]]:
        """Keep the last stage's results. Returns where backward starts, with the gradient there."""

    def release(self, stage: int, micro_batch: int) -> list[tuple[Tensor, Tensor]]:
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
    """A stage's links: None at the ends of the pipeline."""

    inputs: Link | None
    outputs: Link | None
    output_gradients: Link | None
    input_gradients: Link | None


class StageRun:
    """One stage's part in one call.

    Every backward sends a message, if only an empty one, so a stage never runs further ahead than its schedule says.
    """

    def __init__(
        self, job: Job, stage: int, links: Links, working: Callable[[int, Action], AbstractContextManager[Any]]
    ) -> None:
        self._job, self._stage, self._links, self._working = job, stage, links, working
        self._outputs: dict[int, tuple[Tensor, ...]] = {}
        self._roots: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._input_gradients: dict[int, list[Tensor | None]] = {}

    def run(self, actions: Sequence[Action]) -> None:
        try:
            for action in actions:
                if self._job.call.is_cancelled:
                    raise Cancelled
                (self._forward if action.kind == "F" else self._backward)(action)
        finally:
            for held in (self._outputs, self._roots, self._input_gradients):
                held.clear()

    def _forward(self, action: Action) -> None:
        job, links, i = self._job, self._links, action.micro_batch
        inputs: Any = () if links.inputs is None else links.inputs.receive()
        trains = job.gradients is not None
        with self._working(self._stage, action):
            if trains:
                grads = self._input_gradients[i] = [None] * len(inputs)
                inputs = tuple(
                    inlet(x, partial(grads.__setitem__, k)) if x.requires_grad else x for k, x in enumerate(inputs)
                )
            outputs = job.forward(self._stage, i, inputs)
            if links.outputs is None and not (trains and job.layout.micro_batches[i].late_head):
                self._roots[i] = job.finish(i, outputs)
            elif trains:
                self._outputs[i] = outputs
        if links.outputs is not None:
            links.outputs.send(outputs)

    def _backward(self, action: Action) -> None:
        job, links, i = self._job, self._links, action.micro_batch
        grads = () if links.output_gradients is None else links.output_gradients.receive()
        if job.gradients is None:
            job.release(self._stage, i)
        else:
            with self._working(self._stage, action):
                roots = [(x, grad) for x, grad in self._starts(i, grads) if x.requires_grad]
                if roots:  # None on the stages before the first that has something to train.
                    job.gradients.backward(roots, self._stage, has_user_code=job.call.has_user_code)
        if links.input_gradients is not None:
            links.input_gradients.send(tuple(self._input_gradients.pop(i, ())))

    def _starts(self, i: int, grads: Message) -> list[tuple[Tensor, Tensor]]:
        if self._links.outputs is not None:
            roots = [(x, grad) for x, grad in zip(self._outputs.pop(i), grads, strict=True) if grad is not None]
        elif i in self._roots:
            roots = self._roots.pop(i)
        else:
            roots = self._job.finish(i, self._outputs.pop(i))
        return roots + self._job.release(self._stage, i)


def thread_links(devices: Sequence[torch.device]) -> tuple[list[Links], Callable[[], None]]:
    """Links for stages in one process, and the function that wakes all who wait on them."""
    forward = [ThreadLink(a, b) for a, b in pairwise(devices)]
    backward = [ThreadLink(b, a) for a, b in pairwise(devices)]

    def cancel() -> None:
        for link in (*forward, *backward):
            link.cancel()

    ends = zip([None, *forward], [*forward, None], [*backward, None], [None, *backward], strict=True)
    return [Links(*each) for each in ends], cancel
