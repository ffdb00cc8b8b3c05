"""What two cores cannot show. Every figure here but the "measured" column is simulated.

python -m benchmarks.simulated waiting      # the real engine, with stages that sleep instead of computing
python -m benchmarks.simulated check        # the simulator beside measured timelines
python -m benchmarks.simulated predict      # the simulator alone, for many GPUs
python -m benchmarks.simulated sharing      # what sharing and interleaving gain on H100s
"""

import statistics
import time
from dataclasses import replace
from functools import partial
from itertools import product

import click
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import harness
from benchmarks.dense import our_step
from benchmarks.peers import dense_batch
from shardpipe import ShardedModel, make_plan
from shardpipe.partition.layout.schedule import Kind, Schedule
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.planning.candidates import best_layout
from shardpipe.partition.planning.machine import Gpu, Machine
from shardpipe.partition.planning.plan import Step
from shardpipe.partition.planning.problem import Problem
from shardpipe.partition.planning.simulator import simulate
from shardpipe.partition.planning.timing import TIMED_KINDS, Times

FORWARD_SECONDS, BACKWARD_SECONDS, MICRO_BATCHES = 0.02, 0.04, 32
LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 14_336}
LLAMA_70B = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64, "intermediate_size": 28_672}
# What the planner reads from an H100 SXM: 70% of the peak rates of 132 processors at 1.98 GHz, and of 3.35 TB/s.
H100 = Gpu((9, 0), 0.7 * 4096 * 132 * 1.98e9, 0.7 * 256 * 132 * 1.98e9, 0.7 * 3.35e12)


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
    return f"{mean_share(plan):.0%}"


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


def on_h100s(model, stages, step, rounds=1, is_one_process=True, **demand):
    """The fastest plan for `step`, and its simulated time. `demand` overrides what the step allows."""
    devices = tuple(torch.device("cuda", i) for i in range(stages))
    budgets, machine = dict.fromkeys(devices, 72 * 2**30), Machine(dict.fromkeys(devices, H100), is_one_process)
    problem = Problem(find_anatomy(model), devices, None, budgets, step, False, None, machine, virtual_stages=rounds)
    vars(problem)["demand"] = replace(problem.demand, **demand)
    plan = problem.solve()
    forecast = problem.forecast(plan.placement)
    return plan, forecast.outcome(problem.demand, best_layout(forecast, problem.demand)[0]).seconds


@main.command()
def sharing():
    with torch.device("meta"):
        config = LlamaConfig(**LLAMA_8B, num_key_value_heads=8, vocab_size=128_256, dtype="bfloat16")
        frozen, adapted = (AutoModelForCausalLM.from_config(config).eval().requires_grad_(False) for _ in range(2))
        get_peft_model(adapted, LoraConfig(r=16), autocast_adapter_dtype=False)
    work = {
        "LoRA, 2 x 4,096 x 8 x 512": (adapted, Step(16, 4608, labels_per_row=512, prefix_len=4096, group_size=8)),
        "A prompt of 100, 32 rows of 200": (frozen, Step(32, 200, prompt_length=100)),
    }
    rows = []
    for (name, (model, step)), is_one_process in product(work.items(), (True, False)):
        length, run = (
            step.prompt_length + step.seq_len - 1,
            partial(on_h100s, model, 4, step, is_one_process=is_one_process),
        )
        apart = Tree.after(0, (length,) * step.batch_size)
        unshared, interleaved = (run(rounds, tree=apart, has_prompt=False)[1] for rounds in (1, None))
        timed = [run(in_place=False), run(), run(None)]
        shared = step.prompt_length + step.prefix_len * step.batch_size // (step.group_size or step.batch_size)
        allowed = apart.tokens / (shared + (length - step.prompt_length - step.prefix_len) * step.batch_size)
        gains = [f"{unshared / seconds:.2f}x, {mean_share(plan):.0%} busy" for plan, seconds in timed]
        rows.append([name, 1 if is_one_process else 4, f"{allowed:.2f}x", *gains, timed[-1][0].virtual_stages])
        rows[-1].append(f"{interleaved / timed[-1][1]:.2f}x")
    titles = [
        "Processes",
        "Tokens allow",
        "Masked",
        "In place",
        "And interleaved",
        "Virtual stages",
        "Both interleaved",
    ]
    harness.print_table(["Llama 8B on 4 H100s", *titles], rows)
    rows = []
    for labels, is_one_process in product((1, None), (True, False)):
        step = Step(32, 4096, labels_per_row=labels)
        plans = [on_h100s(frozen, 8, step, rounds, is_one_process)[0] for rounds in (1, 2, 4)]
        shares = [f"{mean_share(plan):.0%} in {plan.micro_batches}" for plan in plans]
        rows.append([labels or "all", 1 if is_one_process else 8, *shares])
    harness.print_table(["8 H100s, 32 rows of 4,096; labels", "Processes", "1F1B", "2 virtual stages", "4"], rows)


def mean_share(plan):
    return statistics.mean(stage.busy for stage in plan.stages)


if __name__ == "__main__":
    main()
