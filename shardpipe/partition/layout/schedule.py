"""The order in which each stage runs its forwards and backwards, as data for the executor and the simulator.

A micro-batch goes forward through the *virtual stages*, and back. Each is some consecutive blocks, and a stage may own
several. `planning/simulator.py` draws schedules in time.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from shardpipe.partition.layout.micro_batch import Layout, MicroBatch


class Kind(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    LENT_HEAD = "H"  # Its forward and backward in one.
    LOAD = "L"  # Starts to copy a virtual stage's offloaded weights to its device. The stage goes on meanwhile.


class Action(NamedTuple):
    kind: Kind
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.micro_batch}"


Task = tuple[int, Action]  # An action, after the virtual stage that it is on.
Program = Sequence[Task]  # What a stage does, in order.


class Span(NamedTuple):
    action: Action
    start: float
    stop: float


@dataclass(frozen=True)
class Schedule:
    """The actions of each kind come in one order on every virtual stage, so messages need no tags.

    The lent head is one more virtual stage: it comes after the last, has no blocks, and is on the first stage. Only
    micro-batches that lend their head pass it.
    """

    owners: tuple[int, ...]  # The stage of each virtual stage that has blocks.
    programs: tuple[Program, ...]  # For each stage.

    @property
    def stages(self) -> tuple[tuple[Action, ...], ...]:
        """Each stage's actions, without their virtual stages."""
        return tuple(tuple(action for _, action in program) for program in self.programs)

    @cached_property
    def _lent_heads(self) -> dict[int, Task]:
        return {task[1].micro_batch: task for task in self.programs[0] if task[0] == len(self.owners)}

    def awaited(self, virtual_stage: int, action: Action) -> Task | None:
        """The task whose message a forward, a backward or a lent head needs."""
        if action.kind == "F":
            return (virtual_stage - 1, action) if virtual_stage > 0 else None
        if action.kind == "H":
            return virtual_stage - 1, action._replace(kind=Kind.FORWARD)
        if virtual_stage < len(self.owners) - 1:
            return virtual_stage + 1, action
        return self._lent_heads.get(action.micro_batch)


def schedule_for(owners: Sequence[int], layout: Layout, *, is_offloaded: bool) -> Schedule:
    """What is forecast, and what a thread for each stage runs. `owners` has the stage of each virtual stage."""
    if len(owners) == max(owners) + 1:
        return one_f_one_b(len(owners), layout.micro_batches, layout.lookahead)
    if is_offloaded:
        return breadth_first(owners, layout.micro_batches, layout.wave)
    return interleaved(owners, layout.micro_batches)


def programs_for(owners: Sequence[int], layout: Layout, *, is_offloaded: bool) -> list[Program]:
    """Each stage's part of `schedule_for`, for the executor, which runs a lent head on the first virtual stage."""
    programs = schedule_for(owners, layout, is_offloaded=is_offloaded).programs
    return [[(virtual_stage % len(owners), action) for virtual_stage, action in program] for program in programs]


def depth_first(virtual_stages: int, micro_batches: Sequence[MicroBatch]) -> Program:
    """For one thread that runs all stages: each micro-batch passes them all before the next one starts."""
    program: list[Task] = []
    for _, action in one_f_one_b(1, [each._replace(lent_head=False) for each in micro_batches]).programs[0]:
        is_forward = action.kind == Kind.FORWARD
        program += [(i, action) for i in range(virtual_stages)][:: 1 if is_forward else -1]
        if is_forward and micro_batches[action.micro_batch].lent_head:
            program.append((0, action._replace(kind=Kind.LENT_HEAD)))
    return program


def one_f_one_b(stages: int, micro_batches: int | Sequence[MicroBatch], lookahead: int = 0) -> Schedule:
    """Each backward as early as it can be, so that a stage holds one micro-batch more than the next stage does.

    A micro-batch that later ones need, for its keys and values or a group's loss, runs its backward after theirs.
    """
    if isinstance(micro_batches, int):
        micro_batches = [MicroBatch((), 0, 1, (1, 1))] * micro_batches
    forwards, backwards = _forwards_and_backwards(micro_batches)
    lent = {i for i, each in enumerate(micro_batches) if each.lent_head}
    slack = stages // 2 if lent else 0  # Forwards that the last stage runs while it waits for a lent head.
    programs = []
    for stage in range(stages):
        ahead = slack + (stages - 1 - stage + lookahead if stage < stages - 1 else 0)
        actions: list[Action] = []
        started = 0
        for last_needed, backward in backwards:
            actions += [*forwards[started : last_needed + 1 + ahead], backward]
            started = last_needed + 1 + ahead
        programs.append([(stage, action) for action in actions])
    return Schedule(tuple(range(stages)), (_with_lent_heads(programs, lent) if lent else programs[0], *programs[1:]))


def interleaved(owners: Sequence[int], micro_batches: Sequence[MicroBatch]) -> Schedule:
    """Megatron's interleaved 1F1B, for virtual stages that are dealt out to the stages in rounds.

    A group of as many micro-batches as there are stages passes a round of virtual stages, and then the next round.
    The pipeline fills as soon as one round has work, so with v rounds its bubble is a v-th as long. All stages run
    their forwards in one order, and their backwards in one. Each runs two forwards further ahead than the next.
    """
    forwards, backwards = _forwards_and_backwards(micro_batches)
    stages, count = max(owners) + 1, len(micro_batches)
    rounds = range(-(-len(owners) // stages))
    edges = [*range(0, max(count - stages, 0) + 1, stages), count]  # The last group takes the rest too.
    onward: list[Task] = []  # Here a task has its round for its virtual stage.
    back: list[tuple[int, Task]] = []  # Each after the number of forwards that the last stage runs before it.
    waiting = deque(backwards)
    for first, stop in pairwise(edges):
        own = []
        while waiting and waiting[0][0] < stop:
            own.append(waiting.popleft())
        for turn in rounds:
            before = len(onward) + (len(rounds) - 1 + turn) * (stop - first) + 1 - first
            back += [(before + last_needed, (rounds[-1 - turn], action)) for last_needed, action in own]
        onward += [(each, action) for each in rounds for action in forwards[first:stop]]
    programs = []
    for stage in range(stages):
        tasks: list[Task] = []
        started = 0
        for before, task in back:
            ahead = max(before + 2 * (stages - 1 - stage), started)
            tasks += [*onward[started:ahead], task]
            started = ahead
        placed = ((each * stages + stage, action) for each, action in tasks)
        programs.append([task for task in placed if task[0] < len(owners)])  # A call may stop within a round.
    return Schedule(tuple(owners), tuple(programs))


def breadth_first(owners: Sequence[int], micro_batches: Sequence[MicroBatch], wave: int = 0) -> Schedule:
    """All micro-batches of a wave pass one virtual stage before any passes the next, so its weights are loaded once.

    The last virtual stage runs each backward as soon as it can. With `wave=0`, all micro-batches are one wave.
    """
    (forwards, backwards), last = _forwards_and_backwards(micro_batches), len(owners) - 1
    after: list[list[Action]] = [[] for _ in forwards]  # The backwards that each forward makes possible.
    for last_needed, backward in backwards:
        after[last_needed].append(backward)
    programs: list[list[Task]] = [[] for _ in range(max(owners) + 1)]
    size = wave or len(forwards)
    for start in range(0, len(forwards), size):
        onward = forwards[start : start + size]
        back = [action for forward in onward for action in after[forward.micro_batch]]
        both = [action for forward in onward for action in (forward, *after[forward.micro_batch])]
        passes = [*((i, onward) for i in range(last)), (last, both), *((i, back) for i in reversed(range(last)))]
        for virtual_stage, actions in passes:
            programs[owners[virtual_stage]] += [(virtual_stage, action) for action in actions]
    return Schedule(tuple(owners), tuple(programs))


def _forwards_and_backwards(micro_batches: Sequence[MicroBatch]) -> tuple[list[Action], list[tuple[int, Action]]]:
    """Both in the order that they run in. Before each backward is the last micro-batch whose forward it needs."""
    holds = [max(i, each.held_until) for i, each in enumerate(micro_batches)]
    order = sorted(range(len(holds)), key=lambda i: (holds[i], -i))
    return [Action(Kind.FORWARD, i) for i in range(len(holds))], [(holds[i], Action(Kind.BACKWARD, i)) for i in order]


def _with_lent_heads(programs: Sequence[Program], lent: set[int]) -> Program:
    """The first stage's program, with the heads that are lent to it.

    Each goes just before the next backward that the last stage runs after lending it. The first stage would wait for
    that backward's gradient anyway, so the head adds no wait.
    """
    heads: dict[Action, list[Task]] = {}
    pending: list[Task] = []
    for _, action in programs[-1]:
        if action.kind == Kind.BACKWARD:
            heads[action], pending = pending, []
        elif action.micro_batch in lent:
            pending.append((len(programs), Action(Kind.LENT_HEAD, action.micro_batch)))
    return [each for task in programs[0] for each in (*heads.get(task[1], ()), task)]


def load_window(order: Sequence[int], current: int, prefetches: bool) -> tuple[list[int], list[int]]:
    """Which offloaded weights a stage loads as it reaches `current`, and which it keeps if it has them already.

    `order` lists the stage's offloaded blocks, or their virtual stages, in the direction of travel. At its end there
    is nothing to prefetch, so the one before is kept: it is the next on the way back.
    """
    place = order.index(current)
    if not prefetches:
        return [current], [current]
    loaded = list(order[place : place + 2])
    return loaded, loaded if len(loaded) == 2 else list(order[-2:])


def with_loads(schedule: Schedule, offloaded: Collection[int], in_graph: Collection[int], prefetches: bool) -> Schedule:
    """`schedule` with the loads that each stage's prefetcher makes as it runs it.

    The virtual stages in `offloaded` need a load for their forwards, and those in `in_graph` for their backwards too.
    """

    def tasks(stage: int) -> Iterator[Task]:
        order = [i for i, owner in enumerate(schedule.owners) if owner == stage and i in offloaded]
        present: set[int] = set()
        latest = None
        for virtual_stage, action in schedule.programs[stage]:
            if latest != (virtual_stage, action.kind):
                latest, is_forward = (virtual_stage, action.kind), action.kind == "F"
                if virtual_stage in (offloaded if is_forward else in_graph):
                    loaded, kept = load_window(order if is_forward else order[::-1], virtual_stage, prefetches)
                    yield from ((i, Action(Kind.LOAD, action.micro_batch)) for i in loaded if i not in present)
                    present = present.intersection(kept).union(loaded)
            yield virtual_stage, action

    return replace(schedule, programs=tuple(list(tasks(stage)) for stage in range(len(schedule.programs))))
