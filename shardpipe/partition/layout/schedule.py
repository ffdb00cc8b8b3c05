"""The order in which each stage runs its forwards and backwards, as data.

>>> print(one_f_one_b(stages=2, micro_batches=3))
stage 0  F0 F1 .. B0 F2 B1 .. B2
stage 1  .. F0 B0 F1 B1 F2 B2 ..

The first stage also runs the heads that are lent to it:

>>> print(one_f_one_b(2, [MicroBatch((i,), 0, 8, (1, 8), lent_head=i == 1) for i in range(4)]))
stage 0  F0 F1 F2 H1 B0 F3 B1 .. B2 B3
stage 1  .. F0 F1 B0 F2 B1 F3 B2 B3 ..
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from shardpipe.partition.layout.micro_batch import Layout, MicroBatch


class Kind(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    LENT_HEAD = "H"  # In both directions.


class Action(NamedTuple):
    kind: Kind
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.micro_batch}"


Program = Sequence[tuple[int, Action]]  # What a stage does, in order, and on which virtual stage.


class Span(NamedTuple):
    action: Action
    start: float
    stop: float


@dataclass(frozen=True)
class Schedule:
    """The actions of each kind come in one order on every stage, so messages need no tags."""

    stages: tuple[tuple[Action, ...], ...]

    def timeline(self, duration: Callable[[int, Action], float] = lambda stage, action: 1) -> list[list[Span]]:
        """When each action would run, given `duration(stage, action)`. Raises if the stages would deadlock."""
        spans: list[list[Span]] = [[] for _ in self.stages]
        finished: dict[tuple[int, Action], float] = {}
        lent = {action.micro_batch for action in self.stages[0] if action.kind == Kind.LENT_HEAD}
        while len(finished) < sum(map(len, self.stages)):
            count = len(finished)
            for stage, (actions, done) in enumerate(zip(self.stages, spans, strict=True)):
                while len(done) < len(actions):
                    action = actions[len(done)]
                    awaited = self.awaited(stage, action, lent)
                    ready = 0.0 if awaited is None else finished.get(awaited)
                    if ready is None:
                        break
                    start = max(ready, done[-1].stop if done else 0.0)
                    finished[stage, action] = start + duration(stage, action)
                    done.append(Span(action, start, finished[stage, action]))
            if len(finished) == count:
                raise ValueError(f"the schedule deadlocks after {[len(done) for done in spans]} actions on the stages.")
        return spans

    def awaited(self, stage: int, action: Action, lent: set[int]) -> tuple[int, Action] | None:
        """The stage and action whose message this action needs."""
        last = len(self.stages) - 1
        if action.kind == Kind.FORWARD:
            return (stage - 1, action) if stage > 0 else None
        if action.kind == Kind.LENT_HEAD:
            return last, Action(Kind.FORWARD, action.micro_batch)
        if stage < last:
            return stage + 1, action
        return (0, Action(Kind.LENT_HEAD, action.micro_batch)) if action.micro_batch in lent else None

    def __str__(self) -> str:
        timeline = [{int(span.start): str(span.action) for span in spans} for spans in self.timeline()]
        slots = range(1 + max(max(line) for line in timeline))
        width = max(len(label) for label in timeline[0].values())
        rows = (" ".join(line.get(slot, "..").ljust(width) for slot in slots) for line in timeline)
        return "\n".join(f"stage {stage}  {row}".rstrip() for stage, row in enumerate(rows))


def one_f_one_b(stages: int, micro_batches: int | Sequence[MicroBatch], lookahead: int = 0) -> Schedule:
    """Each backward as early as it can be, so that a stage holds one micro-batch more than the next stage does.

    A micro-batch that later ones need, for its keys and values or a group's loss, runs its backward after theirs.
    """
    if isinstance(micro_batches, int):
        micro_batches = [MicroBatch((), 0, 1, (1, 1))] * micro_batches
    holds, backwards = _going_back(micro_batches)
    lent = {i for i, each in enumerate(micro_batches) if each.lent_head}
    slack = stages // 2 if lent else 0  # Forwards that the last stage runs while it waits for a lent head.
    result = []
    for stage in range(stages):
        ahead = slack + (stages - 1 - stage + lookahead if stage < stages - 1 else 0)
        actions: list[Action] = []
        forwards = 0
        for i in backwards:
            needed = min(holds[i] + 1 + ahead, len(micro_batches))
            actions += [Action(Kind.FORWARD, j) for j in range(forwards, needed)] + [Action(Kind.BACKWARD, i)]
            forwards = max(forwards, needed)
        result.append(tuple(actions))
    return Schedule((_with_heads(result[0], result[-1], lent), *result[1:]))


def breadth_first(stages: Sequence[int], micro_batches: Sequence[MicroBatch], wave: int = 0) -> list[Program]:
    """All of a wave's micro-batches pass one virtual stage before any passes the next. `stages` has each virtual stage's stage.

    >>> (program,) = breadth_first([0, 0], [MicroBatch((), 0, 1, (1, 1))] * 2)
    >>> print(*(f"{action}@{virtual_stage}" for virtual_stage, action in program))
    F0@0 F1@0 F0@1 B0@1 F1@1 B1@1 B0@0 B1@0
    """
    (holds, backwards), count, last = _going_back(micro_batches), len(micro_batches), len(stages) - 1
    after: list[list[Action]] = [[] for _ in micro_batches]  # The backwards that each forward makes possible.
    for i in backwards:
        after[holds[i]].append(Action(Kind.BACKWARD, i))
    programs: list[list[tuple[int, Action]]] = [[] for _ in range(max(stages) + 1)]
    for start in range(0, count, wave or count):
        own = range(start, min(start + (wave or count), count))
        for virtual_stage in range(last):
            programs[stages[virtual_stage]] += [(virtual_stage, Action(Kind.FORWARD, i)) for i in own]
        programs[stages[last]] += [(last, action) for i in own for action in (Action(Kind.FORWARD, i), *after[i])]
        for virtual_stage in reversed(range(last)):
            programs[stages[virtual_stage]] += [(virtual_stage, action) for i in own for action in after[i]]
    return list(programs)


def programs_for(stages: Sequence[int], layout: Layout) -> list[Program]:
    """For each stage. `stages` has each virtual stage's."""
    if len(stages) > max(stages) + 1:
        return breadth_first(stages, layout.micro_batches, layout.wave)
    schedule = one_f_one_b(len(stages), layout.micro_batches, layout.lookahead)
    return [[(stage, action) for action in actions] for stage, actions in enumerate(schedule.stages)]


def _going_back(micro_batches: Sequence[MicroBatch]) -> tuple[list[int], list[int]]:
    """For each micro-batch the last whose forward precedes its backward; and the order of the backwards."""
    holds = [max(i, each.held_until) for i, each in enumerate(micro_batches)]
    return holds, sorted(range(len(micro_batches)), key=lambda i: (holds[i], -i))


def _with_heads(first: Sequence[Action], last: Sequence[Action], lent: set[int]) -> tuple[Action, ...]:
    """Each goes before the first backward that the last stage runs after lending it, and so adds no wait of its own."""
    heads: dict[Action, list[Action]] = {}
    pending: list[Action] = []
    for action in last:
        if action.kind == Kind.BACKWARD:
            heads[action], pending = pending, []
        elif action.micro_batch in lent:
            pending.append(Action(Kind.LENT_HEAD, action.micro_batch))
    return tuple(each for action in first for each in (*heads.get(action, ()), action))
