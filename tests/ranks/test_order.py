"""The real link, given the executor's own order of sends and receives, cannot deadlock under the worst of NCCL."""

import random
from collections import deque
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig

from shardpipe import make_plan
from shardpipe.engine.ranks import link
from shardpipe.engine.ranks.communicator import ENDS_TAG, NEIGHBOURS_TAG, RankError
from shardpipe.engine.runtime.executor import Links, rank_virtual_links, run_program
from shardpipe.engine.runtime.frames import Execution
from shardpipe.engine.runtime.ties import Ties
from shardpipe.partition.layout.arranging import Limits, arrange
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.schedule import programs_for
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.planning.candidates import best_layout
from shardpipe.partition.planning.problem import Problem
from tests.ranks.worst_nccl import DeadlockError, World

LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 14_336}
by_ranks = pytest.mark.parametrize("ranks", [2, 4, 8])


def program_of(stage, stages, layout, rounds=1):
    """For each action: its micro-batch, and the (peer, tag) that the real executor receives from and then sends to."""
    program, owners = [], [*range(stages)] * rounds
    tasks = programs_for(owners, layout, is_offloaded=False)[stage]

    def link(peer, tag=NEIGHBOURS_TAG):
        if not 0 <= peer < stages:
            return None
        return SimpleNamespace(
            receive=lambda: program[-1][1].append((peer, tag)) or (), send=lambda _: program[-1][2].append((peer, tag))
        )

    def nothing(*_):
        return []

    job = SimpleNamespace(execution=Execution(Ties([])), layout=layout, gradients=None)
    job.forward = job.finish = job.release = nothing
    before, after = link(stage - 1), link(stage + 1)
    other_end = link(stages - 1 - stage, ENDS_TAG) if stage in (0, stages - 1) else None
    links = rank_virtual_links(owners, stage, "cpu", Links(before, after, after, before, other_end, other_end))
    started = (program.append((task[1].micro_batch, [], [])) or task for task in tasks)
    run_program(job, dict.fromkeys(links, stage), links, started, lambda *_: nullcontext(), print)
    return tuple((micro_batch, tuple(sources), tuple(targets)) for micro_batch, sources, targets in program)


def programs_of(stages, layout, rounds=1):
    return tuple(program_of(stage, stages, layout, rounds) for stage in range(stages))


def play(programs, link_type=link.RankLink, threads=None):
    """Every message is a tensor that names its micro-batch."""
    world = World(["cpu"] * len(programs), threads)

    def stage(communicator):
        program = programs[communicator.rank]
        links = {end: link_type(communicator, *end) for end in {end for _, *ends in program for end in sum(ends, ())}}
        with ExitStack() as stack:
            for step, each in product((link_type.close, link_type.end), links.values()):
                stack.callback(step, each)
            for micro_batch, sources, targets in program:
                for source in sources:
                    (x,) = links[source].receive()
                    assert x == micro_batch or source == (0, ENDS_TAG)  # The last stage sets early answers aside.
                world.compute(communicator.rank)
                for target in targets:
                    links[target].send((torch.tensor(float(micro_batch)),))

    with mock.patch.object(link, "dist", world.dist):
        world.run(stage)
    return world


class EagerLink:
    """The obvious protocol: launch a send at once, and post its receive when the stage needs the tensor."""

    def __init__(self, communicator, peer, tag):
        self._peer, self._sends = peer, deque()
        self._out, self._in = (
            communicator.ways[communicator.rank, peer, tag].group,
            communicator.ways[peer, communicator.rank, tag].group,
        )

    def send(self, message):
        self._sends.append(link.dist.isend(message[0], self._peer, self._out))

    def receive(self):
        x = torch.empty(())
        link.dist.recv(x, self._peer, self._in)
        return (x,)

    def end(self):
        pass

    def close(self):
        while self._sends:
            self._sends.popleft().wait()


@cache
def planned_programs(ranks):
    """By rows and tokens, for a step of Llama 8B."""
    config = LlamaConfig(**LLAMA_8B, num_key_value_heads=8, vocab_size=128_256, max_position_embeddings=8192)
    with mock.patch.object(Problem, "solve", autospec=True, side_effect=Problem.solve) as solve:
        make_plan(config, stages=[f"cuda:{i}" for i in range(ranks)], max_memory="72GiB", dtype="bfloat16")
    first, programs = solve.call_args.args[0], {}  # Its traces serve every step.
    for rows, tokens in product(range(2, 9), (512, 1024, 2048, 4096, 8192)):
        problem = first.with_step(replace(first.step, batch_size=rows, seq_len=tokens))
        layout, _ = best_layout(problem.forecast(problem.solve().placement), problem.demand)
        programs[rows, tokens] = programs_of(ranks, layout)
    return programs


@by_ranks
def test_no_planned_layout_of_llama_8b_deadlocks(ranks):
    for programs in set(planned_programs(ranks).values()):
        assert play(programs).early_sends == 0


@by_ranks
def test_sending_before_the_receive_is_posted_would(ranks):
    with pytest.raises(DeadlockError):
        for programs in planned_programs(ranks).values():
            play(programs, EagerLink, threads=ranks)
    one_micro_batch = [tuple(action for action in program if action[0] == 0) for program in programs]
    play(one_micro_batch, EagerLink, threads=ranks)


def random_layout(generator):
    lengths = [generator.randint(6, 14) for _ in range(generator.randint(1, 9))]
    tree = Tree(tuple(lengths), (0, *(generator.choice([0, 2, 5]) for _ in lengths[1:])))
    chunk, share = generator.choice([2, 4, 99]), generator.choice([0, 0.4, 1])
    limits = Limits(generator.choice([8, 20]), packs=generator.random() < 0.5)
    micro_batches = arrange(Demand(tree, pack_limit=99), limits, lambda start, stop, _: range(start, stop, chunk))
    return Layout(
        tuple(x._replace(lent_head=generator.random() < share) for x in micro_batches), generator.randint(0, 2)
    )


@pytest.mark.parametrize("stages", [2, 3, 4, 8])
def test_nor_do_chunks_lent_heads_and_lookahead_in_any_mix(stages):
    generator = random.Random(stages)
    for _ in range(32 // stages):
        assert play(programs_of(stages, random_layout(generator))).early_sends == 0


@pytest.mark.parametrize(("stages", "rounds"), [(2, 2), (2, 3), (4, 2), (8, 2)])
def test_nor_do_interleaved_schedules(stages, rounds):
    generator = random.Random(stages)
    rows = Layout(arrange(Demand(Tree.after(0, (4,) * (2 * stages + 1))), Limits(4)))
    for layout in (rows, *(random_layout(generator) for _ in range(8 // stages))):
        unlent = Layout(tuple(each._replace(lent_head=False) for each in layout.micro_batches))
        assert play(programs_of(stages, unlent, rounds)).early_sends == 0


def test_a_stage_waits_for_a_silent_neighbour_only_as_long_as_the_job_s_timeout():
    world = World(["cpu"] * 2)
    teams = [world.communicator(rank) for rank in range(2)]
    teams[0].timeout *= 0
    with mock.patch.object(link, "dist", world.dist):
        links = [link.RankLink(communicator, 1 - communicator.rank, NEIGHBOURS_TAG) for communicator in teams]
        with pytest.raises(RankError, match=r"rank 1 sent nothing.*longer `timeout`"):
            links[0].receive()
        teams[0].timeout = teams[1].timeout
        for step, each in product((link.RankLink.end, link.RankLink.close), links):
            step(each)
