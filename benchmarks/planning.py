"""How fast the planner is, and how near its predictions come.

python -m benchmarks.planning cost        # time and memory to plan a 70B model on eight devices
python -m benchmarks.planning peaks       # predicted peak bytes over measured ones, on the virtual devices
"""

import resource
import time
from itertools import product

import click
from transformers import LlamaConfig

from shardpipe import make_plan
from tests import virtual
from tests.planned_step import planned_and_measured, small_model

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


def gpus(count):
    return [f"cuda:{i}" for i in range(count)]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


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


if __name__ == "__main__":
    main()
