"""What two cores cannot show. Every figure here but the "measured" column is simulated.

python -m benchmarks.simulated waiting      # the real engine, with stages that sleep instead of computing
python -m benchmarks.simulated check        # the simulator beside measured timelines
python -m benchmarks.simulated predict      # the simulator alone, for many GPUs
"""

import statistics
import time
from functools import partial
from itertools import product

import click
import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import harness
from benchmarks.dense import our_step
from benchmarks.peers import dense_batch
from shardpipe import ShardedModel, make_plan
from shardpipe.partition.layout.schedule import Kind, Schedule
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.planning.machine import Machine
from shardpipe.partition.planning.plan import Step
from shardpipe.partition.planning.problem import Problem
from shardpipe.partition.planning.simulator import simulate
from shardpipe.partition.planning.timing import TIMED_KINDS, Times

FORWARD_SECONDS, BACKWARD_SECONDS, MICRO_BATCHES = 0.02, 0.04, 32
LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 14_336}
LLAMA_70B = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64, "intermediate_size": 28_672}


class Waiting(nn.Module):
    def __init__(self):
        super().__init__()
        self.waited = 0.0  # As measured: a sleep lasts a little longer than it was asked to.

    def wait(self, seconds):
        self.waited += harness.seconds(partial(time.sleep, seconds))

    def forward(self, x):
        self.wait(FORWARD_SECONDS)
        y = x + 1
        y.register_hook(lambda _: self.wait(BACKWARD_SECONDS))
        return y


@click.group(help=__doc__)
def main():
    harness.start()


@main.command()
def waiting():
    rows = []
    for stages in (4, 8):
        model = ShardedModel(stages=[("cpu", Waiting()) for _ in range(stages)], micro_batch_size=1)
        x = torch.zeros(MICRO_BATCHES, 1, requires_grad=True)
        step = partial(model.forward_backward, x, loss_fn=lambda out, _: out[:, 0])
        seconds = sum(harness.seconds(step) for _ in range(5))
        busy = statistics.mean(stage.waited for stage in model.stages) / seconds
        ideal = MICRO_BATCHES / (MICRO_BATCHES + stages - 1)
        rows.append([stages, f"{busy:.3f}", f"{ideal:.3f}", f"{busy / ideal:.1%}"])
    harness.print_table(["Stages", "Busy share", "Ideal", "Of the ideal"], rows)


def replayed_busy(timeline):
    """What the schedule gives with the measured duration of each action, and nothing else."""
    stages, programs = len(timeline), [[] for _ in timeline]
    seconds = np.zeros((len(TIMED_KINDS), len(timeline[0]), stages + 1))
    for stage, line in enumerate(timeline):
        for action, start, stop in line:
            virtual_stage = stages if action.kind == Kind.LENT_HEAD else stage
            programs[stage].append((virtual_stage, action))
            seconds[TIMED_KINDS.index(action.kind), action.micro_batch, virtual_stage] = stop - start
    schedule = Schedule(tuple(range(stages)), tuple(programs))
    return simulate(schedule, Times(seconds, 0 * seconds, seconds), [torch.device("cpu")] * stages).busy


@main.command()
def check():
    gpt2, rows = AutoModelForCausalLM.from_pretrained(harness.GPT2).requires_grad_(False), []
    for shape, cut, size in (((8, 64), 6, 1), ((8, 64), 9, 4), ((8, 64), 9, None), ((1, 512), 8, None)):
        stages = [("cpu", range(cut)), ("cpu", range(cut, 12))]
        plan = make_plan(gpt2, stages=stages, batch_size=shape[0], seq_len=shape[1], micro_batch_size=size)
        model = ShardedModel(gpt2, stages=plan)
        our_step(model, *dense_batch(*shape))
        with model.profile() as profile:
            our_step(model, *dense_batch(*shape))
        shares = (profile.busy, replayed_busy(profile.timeline), [stage.busy for stage in plan.stages])
        work = f"{shape[0]} x {shape[1]}, cut {harness.cut_of(model)}, {len(profile.timeline[0]) // 2} micro-batches"
        rows.append([work, *(", ".join(f"{share:.0%}" for share in each) for each in shares)])
    harness.print_table(
        ["Busy shares", "Measured", "Simulated from measured actions", "Simulated from the config"], rows
    )


def mean_busy(config, stages, step, recompute, is_one_process):
    """On the nominal GPU, whatever this machine has."""
    with torch.device("meta"):
        anatomy = find_anatomy(AutoModelForCausalLM.from_config(config).eval().requires_grad_(False))
    devices = tuple(torch.device("cuda", i) for i in range(stages))
    budgets, machine = dict.fromkeys(devices, 72 * 2**30), Machine({}, is_one_process)
    plan = Problem(anatomy, devices, None, budgets, step, recompute, None, machine).solve()
    return f"{statistics.mean(stage.busy for stage in plan.stages):.0%}"


@main.command()
def predict():
    rows = []
    steps = [Step(*size, prompt_length=20) for size in ((1, 8192), (32, 2048), (128, 2048))]
    steps.append(Step(256, 32, prompt_length=20, labels_per_row=1))
    for name, shape, counts in (("Llama 8B", LLAMA_8B, (4, 8)), ("Llama 70B", LLAMA_70B, (4, 8, 16, 32))):
        config = LlamaConfig(**shape, num_key_value_heads=8, vocab_size=128_256, dtype="bfloat16")
        for stages, is_one_process in product(counts, (True, False)):
            if stages <= 8 or not is_one_process:
                shares = [mean_busy(config, stages, step, shape is LLAMA_70B, is_one_process) for step in steps]
                rows.append([name, stages, 1 if is_one_process else stages, *shares])
    sizes = [f"{step.batch_size} x {step.seq_len:,}" for step in steps]
    harness.print_table(["Mean busy share", "Stages", "Processes", *sizes], rows)


if __name__ == "__main__":
    main()
