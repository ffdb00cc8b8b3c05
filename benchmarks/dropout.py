"""What keyed dropout costs: a training step of GPT-2 (random weights, bf16) as one micro-batch on one device.

python -m benchmarks.dropout
python -m benchmarks.dropout --virtual --blocks 1 --width 64 --tokens 8 --repeats 1      # only shows that it runs
"""

import copy
from functools import partial

import click
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks import harness
from benchmarks.hardware import accelerators, describe, virtual_option
from shardpipe import ShardedModel

ROWS = 8
RATES = {"None": (0.0, 0.0), "Hidden states": (0.1, 0.0), "Hidden states and attention": (0.1, 0.1)}


def step(model, ids):
    model(ids, labels=ids).loss.backward()
    model.zero_grad()


@click.command(help=__doc__)
@virtual_option
@click.option("--blocks", type=click.IntRange(1), default=12, show_default=True)
@click.option("--width", type=click.IntRange(64), default=768, show_default=True, help="A multiple of 64.")
@click.option("--tokens", type=click.IntRange(2, 1024), default=1024, show_default=True, help="In each of 8 rows.")
@click.option("--vocab", type=click.IntRange(2), default=50_257, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=7, show_default=True)
def main(virtual, blocks, width, tokens, vocab, repeats):
    device = accelerators(virtual)[0]
    print(f"{describe(device)}, {ROWS} x {tokens} tokens, median of {repeats}\n")
    print("| Dropout of 0.1 on | Unsplit, torch's dropout | Keyed |\n|---|---|---|")
    for name, (hidden, attention) in RATES.items():
        rates = {"embd_pdrop": hidden, "resid_pdrop": hidden, "attn_pdrop": attention}
        config = GPT2Config(
            vocab_size=vocab, n_layer=blocks, n_embd=width, n_head=width // 64, use_cache=False, **rates
        )
        with torch.device(device):
            unsplit, ids = GPT2LMHeadModel(config).bfloat16(), torch.randint(config.vocab_size, (ROWS, tokens))
        sharded = ShardedModel(copy.deepcopy(unsplit), stages=[device], micro_batch_size=ROWS)
        ways = {"unsplit": partial(step, unsplit, ids), "keyed": partial(step, sharded, ids)}
        seconds = harness.race(ways, repeats, warm_up=2, devices=[device])
        peaks = {key: harness.peak_bytes(way, device) for key, way in ways.items()}
        cells = (f"{seconds[key] * 1e3:.0f} ms, {peaks[key] / 1e6:,.0f} MB" for key in ways)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
