"""The executor's sends and receives cannot deadlock under NCCL's rules. No tensor or process is involved.

NCCL has no tags. On each rank, a group's operations run one at a time, in the order posted; a send and a receive
finish only together; and a stage goes on from a send at once, but from a receive only when it has finished.
"""

import random
from collections import defaultdict, deque
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from shardpipe.engine.runtime.executor import Links, StageRun
from shardpipe.partition.planning.layout import Demand, Layout, group_rows, lay_out
from shardpipe.partition.planning.schedule import one_f_one_b


def posted_by(stage, stages, layout):
    """(operation, peer, action) in the order that the real executor posts them."""
    posted, actions = [], one_f_one_b(stages, layout.micro_batches, layout.lookahead).stages[stage]

    def link(peer):
        if not 0 <= peer < stages:
            return None
        return SimpleNamespace(
            send=lambda _: posted.append(("send", peer, action)),
            receive=lambda: posted.append(("receive", peer, action)) or (),
        )

    def nothing(*_):
        return []

    job = SimpleNamespace(call=SimpleNamespace(is_cancelled=False), layout=layout, gradients=None)
    job.forward = job.finish = job.release = nothing
    before, after = link(stage - 1), link(stage + 1)
    run = StageRun(job, stage, Links(before, after, after, before), lambda *_: nullcontext())
    for action in actions:
        run.run([action])
    return deque(posted)


def finishes(stages, layout, group_of):
    programs = [posted_by(stage, stages, layout) for stage in range(stages)]
    queues, is_waiting = defaultdict(deque), [False] * stages
    while True:
        for rank, program in enumerate(programs):
            while program and not is_waiting[rank]:
                operation, peer, action = program.popleft()
                group = group_of(rank, peer) if operation == "send" else group_of(peer, rank)
                queues[rank, group].append((operation, peer, action))
                is_waiting[rank] = operation == "receive"
        heads = {key: queue[0] for key, queue in queues.items() if queue}
        matches = [
            (rank, peer, group, action)
            for (rank, group), (operation, peer, action) in heads.items()
            if operation == "send" and heads.get((peer, group), ())[:2] == ("receive", rank)
        ]
        if not matches:
            return not heads
        for sender, receiver, group, action in matches:
            queues[sender, group].popleft()
            assert queues[receiver, group].popleft()[2] == action
            is_waiting[receiver] = False


def random_layout(generator):
    shared, chunk = generator.choice([0, 5]), generator.choice([2, 4, 99])
    demand = Demand(tuple(shared + generator.randint(1, 9) for _ in range(generator.randint(1, 9))), shared)
    groups = group_rows(demand, max_rows=generator.randint(1, 3))
    return Layout(lay_out(demand, groups, lambda start, stop: range(start, stop, chunk)), generator.randint(0, 2))


@pytest.mark.parametrize("stages", [2, 3, 4, 8])
def test_a_group_for_each_direction_of_each_link_never_deadlocks(stages):
    generator = random.Random(stages)
    for _ in range(50):
        assert finishes(stages, random_layout(generator), lambda sender, receiver: (sender, receiver))


def test_one_group_for_both_directions_would():
    demand = Demand((4,) * 4)
    layout = Layout(lay_out(demand, group_rows(demand, max_rows=1)))
    assert not finishes(2, layout, lambda *ranks: frozenset(ranks))
