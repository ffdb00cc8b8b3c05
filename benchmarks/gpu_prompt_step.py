"""A prompt-tuning step beside PEFT on one GPU, in bf16, with random weights in real shapes.

python -m benchmarks.gpu_prompt_step
python -m benchmarks.gpu_prompt_step --device vgpu:0 --shape tiny --rows 4      # only shows that it runs
"""

from functools import partial

import click
import torch
from transformers import AutoModelForCausalLM, GPTJConfig, Qwen3Config

from benchmarks import harness
from benchmarks.prompt_step import our_step, peft_step
from shardpipe import FastPaths, ShardedModel

QWEN3_4B = {"hidden_size": 2560, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "GPT-J 6B": GPTJConfig,
    "Qwen3-4B": partial(Qwen3Config, **QWEN3_4B, intermediate_size=9728, vocab_size=151_936, tie_word_embeddings=True),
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


@click.command(help=__doc__)
@click.option("--device", default="cuda:0")
@click.option("--shape", "shapes", multiple=True, default=["GPT-J 6B", "Qwen3-4B"], type=click.Choice(list(SHAPES)))
@click.option("--rows", default=32)
@click.option("--repeats", default=7)
def main(device, shapes, rows, repeats):
    if device.startswith("vgpu"):
        from tests import virtual

        virtual.install(4)
    harness.start()
    table, batch = [], short_reviews(rows, device)
    for shape in shapes:
        with torch.device(device):
            theirs = (
                AutoModelForCausalLM.from_config(SHAPES[shape](), dtype=torch.bfloat16).eval().requires_grad_(False)
            )
        with torch.device("meta"):
            same = AutoModelForCausalLM.from_config(SHAPES[shape](), dtype=torch.bfloat16).eval()
        same.load_state_dict(theirs.state_dict(), assign=True)  # The same memory, without the engine's gates.
        for name, buffer in theirs.named_buffers():
            setattr(same.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer)
        ours = ShardedModel(same.requires_grad_(False), stages=[device])
        for length in (20, 100):
            peft, peft_prompt = peft_step(theirs, length, batch)
            prompt = peft_prompt.detach().float().clone().requires_grad_()
            steps = {"PEFT": peft, "ours": partial(our_step, ours, prompt, batch, FastPaths())}
            times = harness.race(steps, repeats, warm_up=2, devices=[device])
            peaks = [f"{harness.peak_bytes(step, device) / 1e9:.1f}" for step in steps.values()]
            cosine = torch.cosine_similarity(prompt.grad.flatten(), peft_prompt.grad.float().flatten(), 0)
            milliseconds = [f"{1e3 * time:.0f}" for time in times.values()]
            table.append(
                [shape, length, *milliseconds, f"{times['PEFT'] / times['ours']:.2f}x", *peaks, f"{cosine:.4f}"]
            )
        del theirs, same, ours, steps, peft
    header = ["Shape", "Prompt", "PEFT, ms", "Ours, ms", "Speed", "PEFT, GB", "Ours, GB", "Cosine of the gradients"]
    harness.print_table(header, table)


if __name__ == "__main__":
    main()
