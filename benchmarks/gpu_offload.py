"""An offloaded step beside the resident one on one GPU, in bf16, with random weights in Llama 8B's shape.

python -m benchmarks.gpu_offload
python -m benchmarks.gpu_offload --device vgpu:0 --tiny      # only shows that it runs

It exits with 1 unless the offloaded step of 16,384 tokens runs at 85% of the resident speed or better.
"""

import gc
from functools import partial

import click
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import harness
from benchmarks.prompt_step import our_step
from shardpipe import FastPaths, ShardedModel

LLAMA_8B = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
TINY = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 8, "num_attention_heads": 4}
TARGET, BUDGET_SHARE = 0.85, 0.6  # The budget is that share of the weights.


@click.command(help=__doc__)
@click.option("--device", default="cuda:0")
@click.option("--tiny", is_flag=True)
@click.option("--repeats", default=3)
def main(device, tiny, repeats):
    if device.startswith("vgpu"):
        from tests import virtual

        virtual.install(4)
    harness.start()
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**TINY if tiny else LLAMA_8B), dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    ids = torch.randint(model.config.vocab_size, (2, 8) if tiny else (16, 1024))
    step = {"batch_size": len(ids), "seq_len": ids.shape[1], "prompt_length": 8}
    start = torch.randn(8, model.config.hidden_size, device=device) * 0.02
    budget = int(BUDGET_SHARE * sum(weight.nbytes for weight in model.parameters()))
    rows, times, gradients = [], [], []
    for name, options in (("resident", {}), ("offloaded", {"max_memory": budget, "offload": "cpu"})):
        # One after the other, over the same weights: a 24 GB card could not hold both.
        sharded = ShardedModel(model, stages=[device], step=step, recompute=True, **options)
        prompt = start.clone().requires_grad_()
        run = partial(our_step, sharded, prompt, {"input_ids": ids, "labels": ids}, FastPaths())
        times.append(harness.race({name: run}, repeats, devices=[device])[name])
        gradients.append(prompt.grad.flatten())
        peak = harness.peak_bytes(run, device) + torch.accelerator.memory_allocated(device)
        (stage,), cosine = sharded.plan.stages, torch.cosine_similarity(gradients[0], gradients[-1], 0)
        figures = f"{times[-1]:.2f}", f"{times[0] / times[-1]:.0%}", f"{peak / 1e9:.1f}", f"{cosine:.4f}"
        rows.append([name, len(stage.visiting), *figures])
        del sharded, run
        gc.collect()
    harness.print_table(["", "Offloaded blocks", "Seconds", "Speed", "Peak, GB", "Cosine of the gradients"], rows)
    has_missed = not tiny and times[0] / times[1] < TARGET
    print(f"The target of {TARGET:.0%} is {'not tried' if tiny else 'missed' if has_missed else 'met'}.")
    raise SystemExit(int(has_missed))


if __name__ == "__main__":
    main()
