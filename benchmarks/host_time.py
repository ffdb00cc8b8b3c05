"""The engine's own Python time, on a Llama so narrow that its blocks are nothing but host time.

python -m benchmarks.host_time
"""

import click
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import harness
from shardpipe import FastPaths, ShardedModel

BLOCKS_A_STAGE, MICRO_BATCHES, TOKENS, WIDTH = 2, 32, 4, 16


def blocks_alone(model, embeds):
    """Forward and backward through the blocks and nothing else, for each micro-batch."""
    rotary = model.model.rotary_emb(embeds, torch.arange(TOKENS)[None])
    ones = torch.ones(1, TOKENS, WIDTH)

    def step():
        for row in embeds.detach().split(1):
            x = row.requires_grad_()
            for block in model.model.layers:
                x = block(x, position_embeddings=rotary)
            x.backward(ones)

    return step


@click.command(help=__doc__)
@click.option("--repeats", default=15)
def main(repeats):
    harness.start()
    torch.set_num_threads(1)
    rows = []
    for stages in (1, 2, 4):
        sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": WIDTH, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=stages * BLOCKS_A_STAGE, **sizes)).eval()
        embeds = torch.randn(MICRO_BATCHES, TOKENS + 1, WIDTH, requires_grad=True)  # The last predicts nothing.
        batch = {"inputs_embeds": embeds, "labels": torch.ones(MICRO_BATCHES, TOKENS + 1, dtype=torch.long)}
        cuts = [("cpu", range(i * BLOCKS_A_STAGE, (i + 1) * BLOCKS_A_STAGE)) for i in range(stages)]
        alone = blocks_alone(LlamaForCausalLM(model.config).eval().requires_grad_(False), embeds[:, :TOKENS])
        sharded = ShardedModel(model.requires_grad_(False), stages=cuts, micro_batch_size=1)

        def ours(fast_paths, sharded=sharded, batch=batch):
            sharded.fast_paths = fast_paths
            sharded.forward_backward(**batch)

        steps = {
            "blocks": alone,
            "in turn": lambda: ours(FastPaths(overlap=False)),
            "at once": lambda: ours(FastPaths()),
        }
        blocks, *totals = (time / MICRO_BATCHES / stages * 1e6 for time in harness.race(steps, repeats, 2).values())
        rows.append([stages, f"{blocks:.0f}", *(f"{total:.0f} ({total / blocks - 1:+.0%})" for total in totals)])
    print("Microseconds for each micro-batch and stage, forward plus backward:\n")
    harness.print_table(["Stages", "Blocks alone", "Engine, a stage at a time", "Engine, default"], rows)


if __name__ == "__main__":
    main()
