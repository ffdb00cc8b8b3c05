"""How fast the planner is, and how near its predictions come.

python -m benchmarks.planning cost        # time and memory to plan a 70B model on eight devices
python -m benchmarks.planning peaks       # predicted peak bytes over measured ones, on the virtual devices
python -m benchmarks.planning trees       # the same for rows with common starts
"""

import resource
import time
from itertools import product

import click
from transformers import LlamaConfig

from benchmarks import harness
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
MODEL_TYPES = ("gpt2", "gptj", "llama", "qwen3", "gemma2", "mixtral", "qwen3_5_text", "lfm2", "llava")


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
            cells.append(ratios(*planned_and_measured(model, devices, batch_size=8, seq_len=65, recompute=recompute)))
        print(f"| {' | '.join(cells)} |", flush=True)


@main.command()
def trees():
    """As `peaks`, for trained steps whose rows come in groups with a common start."""
    devices = virtual.install(2)
    shapes = [(16, 130, 100, 8), (32, 50, 40, 2), (12, 250, 200, 4)]
    rows = []
    for model_type, recompute in product(MODEL_TYPES, [False, True]):
        rows.append([model_type + ", recompute" * recompute])
        for count, tokens, common, group in shapes:
            step = {"batch_size": count, "seq_len": tokens, "prefix_len": common, "group_size": group}
            options = {"labels_per_row": tokens - common, "recompute": recompute}
            rows[-1].append(ratios(*planned_and_measured(small_model(model_type, True), devices, **step, **options)))
    harness.print_table(["", *("{} x {}, {} common to {}".format(*shape) for shape in shapes)], rows)


def ratios(plan, measured):
    return " / ".join(f"{stage.peak_bytes / peak:.2f}" for stage, peak in zip(plan.stages, measured, strict=True))


if __name__ == "__main__":
    main()
