"""Every token labelled, gradient to the inputs: beside the stages in turn, and beside the pipeline engines.

python -m benchmarks.dense frozen      # needs `pip install torchgpipe`, and g++ for the virtual devices
python -m benchmarks.dense trained
python -m benchmarks.dense one-row
"""

import copy
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

from benchmarks import harness, peers
from benchmarks.processes import Processes
from shardpipe import FastPaths, ShardedModel

SHAPES = {"frozen": (16, 64), "trained": (16, 64), "one-row": (1, 1024)}
WITHOUT = {
    "frozen": {"no lent head": FastPaths(lend_head=False)},
    "trained": {},
    "one-row": {"no token chunks": FastPaths(token_chunks=False)},
}
IN_TURN = "the stages in turn, one thread"


def our_step(model, embeds, labels):
    model.zero_grad()
    leaf = embeds.detach().requires_grad_()
    model.forward_backward(inputs_embeds=leaf, labels=labels)
    return leaf.grad


def our_ranks(rows, tokens, trained):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
    model = ShardedModel.from_pretrained(harness.GPT2, mesh=mesh, trainable=trained)
    return {f"cut {harness.cut_of(model)}": partial(our_step, model, *peers.dense_batch(rows, tokens))}


def unsplit_step(model, embeds, labels, threads):
    """On one thread this is what `device_map` does: one device works at a time."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    model.zero_grad()
    leaf = embeds.detach().requires_grad_()
    model(inputs_embeds=leaf, labels=labels, use_cache=False).loss.backward()
    torch.set_num_threads(before)
    return leaf.grad


def at_its_best(name, processes):
    """Each setting is tried once, after one step to warm up."""
    next(iter(processes.steps.values()))()
    times = (
        harness.race(processes.steps, 1, warm_up=0) if len(processes.steps) > 1 else dict.fromkeys(processes.steps, 0)
    )
    if len(times) > 1:
        print(f"{name}: " + "; ".join(f"{setting} {time:.2f} s" for setting, time in times.items()), flush=True)
    best = min(times, key=times.get)
    return {f"{name} ({best})": processes.steps[best]}


def in_processes(work, rows, tokens):
    """(name, processes, builder, its arguments)."""
    if work == "frozen":
        yield "torchgpipe, a thread a stage", 1, peers.torchgpipe, (rows, tokens, (8, 9), (4, 8), True)
        yield "torchgpipe, two threads, no overlap", 1, peers.torchgpipe, (rows, tokens, (9,), (4,), False)
        yield "shardpipe, two ranks", 2, our_ranks, (rows, tokens, False)
    if work != "one-row":
        yield (
            "`torch.distributed.pipelining`",
            2,
            peers.torch_pipelining,
            (rows, tokens, work == "trained", (8, 9), (4, 8, 16)),
        )


@click.command(help=__doc__)
@click.argument("work", type=click.Choice(list(SHAPES)))
@click.option("--repeats", default=3)
@click.option("--picture", type=click.Path(path_type=Path), help="Where to draw the stages over time.")
def main(work, repeats, picture):
    harness.start()
    (rows, tokens), trained = SHAPES[work], work == "trained"
    batch = peers.dense_batch(rows, tokens)
    gpt2 = AutoModelForCausalLM.from_pretrained(harness.GPT2).requires_grad_(trained)
    ours = {
        name: ShardedModel(copy.deepcopy(gpt2), stages=harness.TWO_CPU_STAGES, fast_paths=paths)
        for name, paths in {"default": FastPaths(), **WITHOUT[work]}.items()
    }
    steps = {
        IN_TURN: partial(unsplit_step, gpt2, *batch, 1),
        "the unsplit model, two threads": partial(unsplit_step, gpt2, *batch, 2),
    }
    with ExitStack() as stack:
        for name, world, build, args in in_processes(work, rows, tokens):
            steps |= at_its_best(name, stack.enter_context(Processes(world, build, *args)))
        for name, model in ours.items():
            steps[f"shardpipe, {name} (cut {harness.cut_of(model)})"] = partial(our_step, model, *batch)
        gradients = {name: step() for name, step in steps.items()}
        times = harness.race(steps, repeats, warm_up=0)
    errors = {name: harness.relative_error(gradient, gradients[IN_TURN]) for name, gradient in gradients.items()}
    table = [
        [name, f"{time:.2f}", f"{times[IN_TURN] / time:.2f}x", f"{errors[name]:.0e}"] for name, time in times.items()
    ]
    harness.print_table([f"{rows} x {tokens}, {work}", "Seconds", "Speed", "Gradient error"], table)
    print("busy:", harness.busy_shares(ours["default"], partial(our_step, ours["default"], *batch), picture))


if __name__ == "__main__":
    main()
