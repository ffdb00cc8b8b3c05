"""GPT-2 with its blocks on disk, beside the resident model and beside Accelerate's offloading.

python -m benchmarks.offload step            # 32 rows of 64 tokens, on one stage and on two; the target is 85%
python -m benchmarks.offload prompt FOLDER   # 100 prompt tokens and 32 rows of SST-2; the target is 5x

The files are in the page cache, as the weights of `offload="cpu"` would be in host memory.
"""

import tempfile
from functools import partial
from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM

from benchmarks import harness
from benchmarks.prompt_step import our_step, peft_step, sst2_batch
from shardpipe import FastPaths, ShardedModel

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def visiting(model):
    return f"{sum(len(stage.visiting) for stage in model.plan.stages)} of {model.plan.blocks}"


@click.group(help=__doc__)
def main():
    harness.start()
    torch.manual_seed(0)


@main.command()
@click.option("--repeats", default=3)
@click.option("--labels", default=4, help="In each row. GPT-2's head is a third of it, and a large model's a fiftieth.")
def step(repeats, labels):
    ids = torch.randint(50_257, (32, 64))
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(64) < 64 - labels, -100)}
    planned, rows = {"batch_size": 32, "seq_len": 64, "prompt_length": 8, "labels_per_row": labels}, []
    for stages, budget in ((["cpu"], "400MB"), (harness.TWO_CPU_STAGES, "500MB")):
        load = partial(ShardedModel.from_pretrained, harness.GPT2, stages=stages, step=planned, recompute=True)
        models = {"resident": load(), "offloaded": load(max_memory=budget, offload="disk")}
        prompts = {name: torch.ones(8, 768).cumsum(0).sin().requires_grad_() for name in models}
        steps = {name: partial(our_step, model, prompts[name], batch, FastPaths()) for name, model in models.items()}
        resident, offloaded = harness.race(steps, repeats).values()
        error = harness.relative_error(prompts["offloaded"].grad, prompts["resident"].grad)
        figures = f"{resident:.2f}", f"{offloaded:.2f}", f"{resident / offloaded:.0%}", f"{error:.0e}"
        rows.append([len(stages), budget, visiting(models["offloaded"]), *figures])
    harness.print_table(["Stages", "Budget", "Offloaded blocks", "Resident, s", "Offloaded, s", "Speed", "Error"], rows)


@main.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--budget", default="400MB", help="Ours is for weights and activations, Accelerate's for weights alone.")
@click.option("--repeats", default=3)
def prompt(folder, budget, repeats):
    batch = sst2_batch(folder)
    planned = {"batch_size": 32, "seq_len": batch["input_ids"].shape[1], "prompt_length": 100, "labels_per_row": 1}
    ours = ShardedModel.from_pretrained(harness.GPT2, stages=["cpu"], max_memory=budget, offload="disk", step=planned)
    with tempfile.TemporaryDirectory() as scratch:
        placing = {"device_map": "auto", "max_memory": {"cpu": budget}, "offload_folder": scratch}
        theirs = AutoModelForCausalLM.from_pretrained(harness.GPT2, **placing, **NO_DROPOUT).requires_grad_(False)
        on_disk = sum(place == "disk" for name, place in theirs.hf_device_map.items() if ".h." in name)
        theirs.gradient_checkpointing_enable({"use_reentrant": False})
        peft, peft_prompt = peft_step(theirs, 100, batch)
        theirs.train()  # Or it would not checkpoint.
        own = peft_prompt.detach().clone().requires_grad_()
        times = harness.race({"PEFT": peft, "ours": partial(our_step, ours, own, batch, FastPaths())}, repeats)
    error = f"{harness.relative_error(own.grad, peft_prompt.grad):.0e}"
    rows = [
        ["PEFT, Accelerate and checkpointing", f"{on_disk} of 12", f"{times['PEFT']:.2f}", "1.00x", ""],
        ["shardpipe", visiting(ours), f"{times['ours']:.2f}", f"{times['PEFT'] / times['ours']:.2f}x", error],
    ]
    harness.print_table([f"In {budget}", "Blocks on disk", "Seconds", "Speed", "Gradient error"], rows)


if __name__ == "__main__":
    main()
