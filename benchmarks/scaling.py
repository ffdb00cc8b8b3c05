"""Ten times the rows, in time and in activation memory, on two virtual devices, which count bytes.

python -m benchmarks.scaling
"""

from functools import partial

import click
import torch

from benchmarks import harness
from shardpipe import ShardedModel
from tests import virtual

TOKENS = 32


@click.command(help=__doc__)
@click.option("--rows", default=48)
def main(rows):
    devices = virtual.install(4)[:2]
    harness.start()
    model = ShardedModel.from_pretrained(harness.GPT2, stages=devices)
    prompt = torch.zeros(4, 768, requires_grad=True)
    results = []
    for count in (rows, rows // 4, rows // 2, rows, 10 * rows):  # The first warms up.
        ids = torch.randint(50_257, (count, TOKENS), generator=torch.Generator().manual_seed(0))
        step = partial(model.forward_backward, ids, labels=ids, prompt_embeds=prompt)
        seconds, peaks = harness.seconds_and_peaks(step, devices)
        results.append((count, seconds, ", ".join(f"{peak / 1e6:.0f}" for peak in peaks)))
    table = [[count, f"{time:.2f}", f"{time / results[-2][1]:.2f}x", peaks] for count, time, peaks in results[1:]]
    harness.print_table([f"Rows of {TOKENS} tokens", "Seconds", "Time", "Peak MB above the weights, by stage"], table)


if __name__ == "__main__":
    main()
