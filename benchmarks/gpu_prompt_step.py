"""A prompt-tuning step beside PEFT on one GPU, in bf16, with random weights in real shapes.

python -m benchmarks.gpu_prompt_step
python -m benchmarks.gpu_prompt_step --device vgpu:0 --shape tiny-gptj --rows 4      # only shows that it runs

It exits with 1 unless GPT-J 6B with 100 prompt tokens runs at 3x PEFT's speed or better.
"""

import gc
from functools import partial

import click
import torch
from transformers import AutoModelForCausalLM, GPTJConfig, Qwen3Config

from benchmarks import harness
from benchmarks.prompt_step import our_step, peft_step
from shardpipe import FastPaths, ShardedModel

QWEN3_4B = {"hidden_size": 2560, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
TARGET_SHAPE, TARGET_LENGTH, TARGET_SPEED = "GPT-J 6B", 100, 3
SHAPES = {
    "GPT-J 6B": GPTJConfig,
    "Qwen3-4B": partial(Qwen3Config, **QWEN3_4B, intermediate_size=9728, vocab_size=151_936, tie_word_embeddings=True),
    "tiny-gptj": partial(GPTJConfig, n_embd=32, n_layer=2, n_head=2, rotary_dim=8, vocab_size=1000),
    "tiny": partial(
        Qwen3Config, hidden_size=32, num_hidden_layers=2, intermediate_size=32, vocab_size=1000, head_dim=2
    ),
}


def short_reviews(rows, device):
    """One label a row, and lengths spread as SST-2's are in `prompt_step`."""
    generator = torch.Generator().manual_seed(0)
    lengths = (7 + 45 * torch.rand(rows, 1, generator=generator) ** 1.5).long()
    columns = torch.arange(int(lengths.max()))
    ids = torch.randint(1000, (rows, len(columns)), generator=generator)
    batch = {"input_ids": ids, "attention_mask": columns < lengths, "labels": ids.where(columns == lengths - 1, -100)}
    return {name: x.long().to(device) for name, x in batch.items()}


def models(shape, device):
    """Two over the same memory, since ours gets the engine's block wrappers."""
    with torch.device(device):
        theirs = AutoModelForCausalLM.from_config(SHAPES[shape](), dtype=torch.bfloat16).eval().requires_grad_(False)
    with torch.device("meta"):
        same = AutoModelForCausalLM.from_config(SHAPES[shape](), dtype=torch.bfloat16).eval()
    same.load_state_dict(theirs.state_dict(), assign=True)
    for name, buffer in theirs.named_buffers():
        setattr(same.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer)
    return theirs, ShardedModel(same.requires_grad_(False), stages=[device])


def fitting_peft_step(model, length, batch):
    """The step, its prompt, and the fewest micro-batches that fit: all at once would not on a 24 GB card."""
    micro_batches = 1
    while True:
        step, prompt = peft_step(model, length, batch, micro_batches)
        try:
            step()
            return step, prompt, micro_batches
        except torch.OutOfMemoryError:
            if micro_batches >= len(batch["input_ids"]):
                raise
            micro_batches *= 2


def measure(shape, batch, device, repeats):
    """For each length of prompt: its row of the table, and our speed as a multiple of PEFT's."""
    theirs, ours = models(shape, device)
    for length in (20, TARGET_LENGTH):
        peft, peft_prompt, micro_batches = fitting_peft_step(theirs, length, batch)
        prompt = peft_prompt.detach().float().clone().requires_grad_()
        steps = {"PEFT": peft, "ours": partial(our_step, ours, prompt, batch, FastPaths())}
        times = harness.race(steps, repeats, warm_up=2, devices=[device])
        peaks = [f"{harness.peak_bytes(step, device) / 1e9:.1f}" for step in steps.values()]
        cosine = torch.cosine_similarity(prompt.grad.flatten(), peft_prompt.grad.float().flatten(), 0)
        milliseconds, speed = [f"{1e3 * time:.0f}" for time in times.values()], times["PEFT"] / times["ours"]
        yield [shape, length, micro_batches, *milliseconds, f"{speed:.2f}x", *peaks, f"{cosine:.4f}"], speed


@click.command(help=__doc__)
@click.option("--device", default="cuda:0")
@click.option("--shape", "shapes", multiple=True, default=[TARGET_SHAPE, "Qwen3-4B"], type=click.Choice(list(SHAPES)))
@click.option("--rows", default=32)
@click.option("--repeats", default=7)
def main(device, shapes, rows, repeats):
    if device.startswith("vgpu"):
        from tests import virtual

        virtual.install(4)
    harness.start()
    batch, has_missed = short_reviews(rows, device), False
    header = ["Shape", "Prompt", "PEFT's micro-batches", "PEFT, ms", "Ours, ms", "Speed", "PEFT, GB", "Ours, GB"]
    for shape in shapes:  # Each is printed at once, so that a later one's failure loses nothing.
        table, speeds = zip(*measure(shape, batch, device, repeats), strict=True)
        harness.print_table([*header, "Cosine of the gradients"], table)
        if shape == TARGET_SHAPE:
            has_missed = speeds[-1] < TARGET_SPEED
            verdict = "missed" if has_missed else "met"
            print(f"The target of {TARGET_SPEED}x with {TARGET_LENGTH} prompt tokens is {verdict}.\n", flush=True)
        gc.collect()  # The models are in cycles, and the next ones need their memory.
    raise SystemExit(int(has_missed))


if __name__ == "__main__":
    main()
