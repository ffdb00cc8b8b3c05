"""Whether a copy overlaps compute: a device works through matrix products while a tensor arrives for what follows.

python -m benchmarks.transfers
python -m benchmarks.transfers --virtual --megabytes 1 --width 32 --repeats 1      # only shows that it runs
"""

from itertools import pairwise

import click
import torch

from benchmarks import harness
from benchmarks.hardware import accelerators, describe, virtual_option
from shardpipe import transfer

PRODUCTS = 24


def measure(source, target, megabytes, width, repeats):
    x = torch.ones(megabytes * 10**6, dtype=torch.uint8, device=source)
    matrix = torch.randn(width, width, dtype=torch.bfloat16, device=target)

    def compute():
        for _ in range(PRODUCTS):
            matrix @ matrix

    ways = {
        "compute": compute,
        "copy": lambda: transfer(x, target),
        "stock": lambda: (compute(), x.to(target, non_blocking=True)),
        "ours": lambda: (compute(), transfer(x, target)),
    }
    return harness.race(ways, repeats, warm_up=2, devices=[source, target])


@click.command(help=__doc__)
@virtual_option
@click.option("--megabytes", type=click.IntRange(1), default=128, show_default=True)
@click.option("--width", type=click.IntRange(1), default=8192, show_default=True, help="Of the square matrices.")
@click.option("--repeats", type=click.IntRange(1), default=15, show_default=True)
def main(virtual, megabytes, width, repeats):
    devices = accelerators(virtual)
    print(f"{describe(devices[0])}, {megabytes} MB, median of {repeats}\n")
    print("| Link | Compute alone | `transfer` alone | Both, `.to(non_blocking=True)` | Both, `transfer` |")
    print("|---" * 5 + "|")
    for source, target in pairwise(["cpu", *devices]):
        times = measure(source, target, megabytes, width, repeats).values()
        print(f"| {source} to {target} | {' | '.join(f'{seconds * 1e3:.1f} ms' for seconds in times)} |", flush=True)


if __name__ == "__main__":
    main()
