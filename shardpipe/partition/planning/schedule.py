"""The order in which each stage runs its forwards and backwards, as data.

>>> print(one_f_one_b(stages=2, micro_batches=3))
stage 0  F0 F1 .. B0 F2 B1 .. B2
stage 1  .. F0 B0 F1 B1 F2 B2 ..
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardpipe.partition.planning.layout import MicroBatch


class Action(NamedTuple):
    kind: str  # "F" or "B"
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.micro_batch}"


class Span(NamedTuple):
    action: Action
    start: float
    stop: float


@dataclass(frozen=True)
class Schedule:
    """Every stage runs the forwards in one order and the backwards in one order, so messages need no tags."""

    stages: tuple[tuple[Action, ...], ...]

    def timeline(self, duration: Callable[[int, Action], float] = lambda stage, action: 1) -> list[list[Span]]:
        """When each action would run, given `duration(stage, action)`. Raises if the stages would deadlock."""
        spans: list[list[Span]] = [[] for _ in self.stages]
        finished: dict[tuple[int, Action], float] = {}
        while len(finished) < sum(map(len, self.stages)):
            count = len(finished)
            for stage, (actions, done) in enumerate(zip(self.stages, spans, strict=True)):
                while len(done) < len(actions):
                    action = actions[len(done)]
                    sender = stage - 1 if action.kind == "F" else stage + 1
                    ready = finished.get((sender, action)) if 0 <= sender < len(spans) else 0.0
                    if ready is None:
                        break
                    start = max(ready, done[-1].stop if done else 0.0)
                    finished[stage, action] = start + duration(stage, action)
                    done.append(Span(action, start, finished[stage, action]))
            if len(finished) == count:
                raise ValueError(f"the schedule deadlocks after {[len(done) for done in spans]} actions on the stages.")
        return spans

    def __str__(self) -> str:
        timeline = [{int(span.start): str(span.action) for span in spans} for spans in self.timeline()]
        slots = range(1 + max(max(line) for line in timeline))
        width = max(len(label) for label in timeline[0].values())
        rows = (" ".join(line.get(slot, "..").ljust(width) for slot in slots) for line in timeline)
        return "\n".join(f"stage {stage}  {row}".rstrip() for stage, row in enumerate(rows))


def one_f_one_b(stages: int, micro_batches: int | Sequence[MicroBatch], lookahead: int = 0) -> Schedule:
    """Each backward as early as it can be, so that a stage holds one micro-batch more than the next stage does.

    A micro-batch whose keys and values others read runs its backward after theirs.
    """
    reads = [()] * micro_batches if isinstance(micro_batches, int) else [each.reads for each in micro_batches]
    last_reader = list(range(len(reads)))
    for reader, sources in enumerate(reads):
        for source in sources:
            last_reader[source] = reader
    backwards = sorted(range(len(reads)), key=lambda i: (last_reader[i], -i))
    result = []
    for stage in range(stages):
        ahead = stages - 1 - stage + lookahead if stage < stages - 1 else 0
        actions: list[Action] = []
        forwards = 0
        for i in backwards:
            needed = min(last_reader[i] + 1 + ahead, len(reads))
            actions += [Action("F", j) for j in range(forwards, needed)] + [Action("B", i)]
            forwards = max(forwards, needed)
        result.append(tuple(actions))
    return Schedule(tuple(result))
