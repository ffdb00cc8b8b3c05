"""The executor's sends and receives cannot deadlock under NCCL's rules. No tensor or process is involved.

NCCL has no tags. On each rank, a group's operations run one at a time, in the order posted; a send and a receive
finish only together; and a stage goes on from a send at once, but from a receive only when it has finished.
"""

import random
from collections import defaultdict, deque
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shardpipe.engine.runtime.executor import Links, StageRun
from shardpipe.partition.planning.layout import Demand, Layout, group_rows, lay_out
from shardpipe.partition.planning.schedule import one_f_one_b


def posted_by(stage, stages, layout):
    """(operation, peer, kind of link, micro-batch) in the order that the real executor posts them."""
    posted, started = [], []
    actions = one_f_one_b(stages, layout.micro_batches, layout.lookahead).stages[stage]

    def link(peer, kind="neighbours"):
        if not 0 <= peer < stages:
            return None
        return SimpleNamespace(
            send=lambda _: posted.append(("send", peer, kind, started[-1].micro_batch)),
            receive=lambda: posted.append(("receive", peer, kind, started[-1].micro_batch)) or (),
        )

    def nothing(*_):
        return []

    job = SimpleNamespace(call=SimpleNamespace(is_cancelled=False), layout=layout, gradients=None)
    job.forward = job.finish = job.release = nothing
    before, after = link(stage - 1), link(stage + 1)
    other_end = link(stages - 1 - stage, "ends") if stage in (0, stages - 1) else None
    links = Links(before, after, after, before, other_end, other_end)
    StageRun(job, stage, links, lambda *_: nullcontext()).run(started.append(each) or each for each in actions)
    return deque(posted)


def finishes(stages, layout, group_of):
    programs = [posted_by(stage, stages, layout) for stage in range(stages)]
    queues, is_waiting = defaultdict(deque), [False] * stages
    while True:
        for rank, program in enumerate(programs):
            while program and not is_waiting[rank]:
                operation, peer, kind, micro_batch = program.popleft()
                group = group_of(rank, peer, kind) if operation == "send" else group_of(peer, rank, kind)
                queues[rank, group].append((operation, peer, micro_batch, kind))
                is_waiting[rank] = operation == "receive"
        heads = {key: queue[0] for key, queue in queues.items() if queue}
        matches = [
            (rank, peer, group, micro_batch, kind)
            for (rank, group), (operation, peer, micro_batch, kind) in heads.items()
            if operation == "send" and heads.get((peer, group), ())[:2] == ("receive", rank)
        ]
        if not matches:
            return not heads
        for sender, receiver, group, micro_batch, kind in matches:
            queues[sender, group].popleft()
            awaited = queues[receiver, group].popleft()[2]
            assert awaited == micro_batch or (kind, sender) == ("ends", 0)  # The last stage sets early answers aside.
            is_waiting[receiver] = False


def random_layout(generator):
    shared, chunk = generator.choice([0, 5]), generator.choice([2, 4, 99])
    demand = Demand(tuple(shared + generator.randint(1, 9) for _ in range(generator.randint(1, 9))), shared)
    groups = group_rows(demand, max_rows=generator.randint(1, 3))
    pieces, share = (
        lay_out(demand, groups, lambda start, stop: range(start, stop, chunk)),
        generator.choice([0, 0.4, 1]),
    )
    return Layout(
        tuple(replace(each, lent_head=generator.random() < share) for each in pieces), generator.randint(0, 2)
    )


@pytest.mark.parametrize("stages", [2, 3, 4, 8])
def test_a_group_for_each_direction_of_each_link_never_deadlocks(stages):
    generator = random.Random(stages)
    for _ in range(50):
        assert finishes(stages, random_layout(generator), lambda *way: way)


def test_one_group_for_both_directions_would():
    demand = Demand((4,) * 4)
    layout = Layout(lay_out(demand, group_rows(demand, max_rows=1)))
    assert not finishes(2, layout, lambda *way: frozenset(way))
