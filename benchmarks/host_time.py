"""The engine's own Python time, on a Llama so narrow that its blocks are nothing but host time.

python -m benchmarks.host_time
"""

import copy
from functools import partial

import click
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import harness
from shardpipe import FastPaths, ShardedModel

BLOCKS_A_STAGE, MICRO_BATCHES, TOKENS, WIDTH = 2, 32, 4, 16
SIZES = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": WIDTH, "num_attention_heads": 2}


def blocks_alone(model, embeds):
    """Forward and backward through the blocks and nothing else, with the arguments that the model gives them."""
    given, ones = {}, torch.ones(1, TOKENS, WIDTH)
    with model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: given.update(kwargs), with_kwargs=True
    ):
        model(inputs_embeds=embeds[:1, :TOKENS], use_cache=False)

    def step():
        for row in embeds[:, :TOKENS].detach().split(1):
            x = row.requires_grad_()
            for block in model.model.layers:
                x = block(x, **given)
            x.backward(ones)

    return step


def unsplit(model, embeds, labels):
    for row, row_labels in zip(embeds.detach().split(1), labels.split(1), strict=True):
        model(inputs_embeds=row.requires_grad_(), labels=row_labels, use_cache=False).loss.backward()


def ours(model, embeds, labels, fast_paths):
    model.fast_paths = fast_paths
    model.forward_backward(inputs_embeds=embeds, labels=labels)


@click.command(help=__doc__)
@click.option("--repeats", default=11)
def main(repeats):
    harness.start()
    torch.set_num_threads(1)
    embeds = torch.randn(MICRO_BATCHES, TOKENS + 1, WIDTH, requires_grad=True)  # The last token predicts nothing.
    labels, rows = torch.ones(MICRO_BATCHES, TOKENS + 1, dtype=torch.long), []
    for stages in (2, 4, 8):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=stages * BLOCKS_A_STAGE, **SIZES))
        cuts = [("cpu", range(i * BLOCKS_A_STAGE, (i + 1) * BLOCKS_A_STAGE)) for i in range(stages)]
        sharded = ShardedModel(copy.deepcopy(model.eval().requires_grad_(False)), stages=cuts, micro_batch_size=1)
        steps = {
            "Blocks alone": blocks_alone(model, embeds),
            "Unsplit model": partial(unsplit, model, embeds, labels),
            "Engine": partial(ours, sharded, embeds, labels, FastPaths()),
            "Engine, no replay": partial(ours, sharded, embeds, labels, FastPaths(replay=False)),
        }
        blocks, *totals = (time / MICRO_BATCHES / stages * 1e6 for time in harness.race(steps, repeats).values())
        rows.append([stages, f"{blocks:.0f}", *(f"{total:.0f} ({total / blocks - 1:+.0%})" for total in totals)])
    print("Microseconds for each micro-batch and stage, forward plus backward:\n")
    harness.print_table(["Stages", *steps], rows)


if __name__ == "__main__":
    main()
