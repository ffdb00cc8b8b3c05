"""How fast the planner is, and how near its predictions come.

python -m benchmarks.planning cost        # time and memory to plan a 70B model on eight devices
python -m benchmarks.planning peaks       # predicted peak bytes over measured ones, on the virtual devices
python -m benchmarks.planning timeline    # simulated busy shares beside measured ones: GPT-2 on two CPU stages
python -m benchmarks.planning depth       # simulated busy shares of a 70B model on 4 and 8 stages
"""

import resource
import time
from itertools import product

import click
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig

from shardpipe import ShardedModel, make_plan
from tests import virtual
from tests.planned_step import batch_for, planned_and_measured, small_model

LLAMA_70B = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128_256,
    dtype="bfloat16",
)
MODEL_TYPES = ("gpt2", "gptj", "llama", "qwen3", "gemma2", "mixtral")
GPT2_STEPS = {
    "32 rows of 28 after a prompt of 20": {"batch_size": 32, "seq_len": 28, "prompt_length": 20, "labels_per_row": 1},
    "16 rows of 64": {"batch_size": 16, "seq_len": 64},
    "1 row of 1,024": {"batch_size": 1, "seq_len": 1024},
}


def gpus(count):
    return [f"cuda:{i}" for i in range(count)]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def shares(values):
    return " / ".join(f"{value:.0%}" for value in values)


@click.group(help=__doc__)
def main():
    pass


@main.command()
def cost():
    imports, start = peak_megabytes(), time.perf_counter()
    plan = make_plan(LLAMA_70B, stages=gpus(8), max_memory="80GiB", batch_size=32, seq_len=2048)
    print(f"{plan}\n\n{time.perf_counter() - start:.2f} s (target 10)")
    print(f"peak of the process {peak_megabytes():.0f} MB (target 1,000), of which imports {imports:.0f} MB")


@main.command()
def peaks():
    """8 rows of 65 tokens, on four narrow blocks. A cell has both stages; the target is 1.00 to 1.15."""
    devices = virtual.install(2)
    print("| | frozen | frozen, recompute | trained | trained, recompute |\n|---|---|---|---|---|")
    for model_type in MODEL_TYPES:
        cells = [model_type]
        for trained, recompute in product([False, True], repeat=2):
            model = small_model(model_type, trained)
            plan, measured = planned_and_measured(model, devices, batch_size=8, seq_len=65, recompute=recompute)
            cells.append(
                " / ".join(f"{s.peak_bytes / peak:.2f}" for s, peak in zip(plan.stages, measured, strict=True))
            )
        print(f"| {' | '.join(cells)} |", flush=True)


@main.command()
def timeline():
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config()).eval().requires_grad_(False)
    print("| | blocks | micro-batches | simulated busy | measured busy | seconds |\n|---|---|---|---|---|---|")
    for name, step in GPT2_STEPS.items():
        plan = make_plan(model, stages=["cpu", "cpu"], **step)
        sharded, batch = ShardedModel(model, stages=plan), batch_for(model, plan.step)
        start = time.perf_counter()
        with sharded.profile() as profile:
            sharded.forward_backward(**batch)
        blocks = " / ".join(str(len(stage.blocks)) for stage in plan.stages)
        busy = shares(stage.busy for stage in plan.stages), shares(profile.busy)
        print(f"| {name} | {blocks} | {plan.micro_batches} | {' | '.join(busy)} | {time.perf_counter() - start:.1f} |")


@main.command()
def depth():
    """Simulated: 32 rows of 2,048 tokens, one row a micro-batch."""
    print("| stages | mean busy share | ideal, m / (m + p - 1) |\n|---|---|---|")
    for stages in (4, 8):
        plan = make_plan(
            LLAMA_70B, stages=gpus(stages), max_memory="140GiB", batch_size=32, seq_len=2048, micro_batch_size=1
        )
        print(f"| {stages} | {sum(stage.busy for stage in plan.stages) / stages:.0%} | {32 / (31 + stages):.0%} |")


if __name__ == "__main__":
    main()
