"""Scoring 64 candidates: a common start of 64 tokens, 16 that differ, and a target of 8.

python -m benchmarks.scoring
"""

import copy

import click
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from benchmarks import harness
from shardpipe import ShardedModel

ROWS, COMMON, DIFFERENT, TARGET = 64, 64, 16, 8


def candidates():
    ids = torch.randint(1000, 20_000, (ROWS, COMMON + DIFFERENT + TARGET), generator=torch.Generator().manual_seed(0))
    ids[:, :COMMON], ids[:, -TARGET:] = ids[0, :COMMON], ids[0, -TARGET:]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < COMMON + DIFFERENT, -100)
    return ids, labels


def target_losses(logits, ids):
    return functional.cross_entropy(logits.flatten(0, 1), ids[:, -TARGET:].flatten(), reduction="none").view(-1, TARGET)


@torch.no_grad()
def batched(model, ids):
    return target_losses(model(ids[:, :-1], logits_to_keep=TARGET, use_cache=False).logits, ids).sum(1)


@torch.no_grad()
def cached_start(model, ids, rows):
    _, cache = model(ids[:1, :COMMON], logits_to_keep=1, use_cache=True).to_tuple()
    losses = []
    for part in ids.split(rows):
        own = copy.deepcopy(cache)
        own.batch_repeat_interleave(len(part))
        logits = model(part[:, COMMON:-1], past_key_values=own, logits_to_keep=TARGET).logits
        losses.append(target_losses(logits, part).sum(1))
    return torch.cat(losses)


@click.command(help=__doc__)
@click.option("--repeats", default=3)
def main(repeats):
    harness.start()
    ids, labels = candidates()
    gpt2 = AutoModelForCausalLM.from_pretrained(harness.GPT2).requires_grad_(False)
    shape = {"batch_size": ROWS, "seq_len": DIFFERENT + TARGET, "prompt_length": COMMON, "labels_per_row": TARGET}
    planned = ShardedModel(copy.deepcopy(gpt2), stages=harness.TWO_CPU_STAGES, step=shape)
    by_devices = ShardedModel(copy.deepcopy(gpt2), stages=harness.TWO_CPU_STAGES)
    steps = {
        "transformers, one batch with `logits_to_keep`": lambda: batched(gpt2, ids),
        "transformers, start cached, 64 rows a call": lambda: cached_start(gpt2, ids, 64),
        "transformers, start cached, 16 rows a call": lambda: cached_start(gpt2, ids, 16),
        f"`score`, devices alone (cut {harness.cut_of(by_devices)})": lambda: (
            by_devices.score(ids, labels=labels).row_losses
        ),
        f"`score`, planned (cut {harness.cut_of(planned)})": lambda: planned.score(ids, labels=labels).row_losses,
    }
    harness.race_results(steps, repeats)


if __name__ == "__main__":
    main()
