"""Peak memory above the weights, beside transformers with accelerate's `device_map`, on two virtual devices.

python -m benchmarks.memory                          # GPT-2 cut 6/6: 16 rows of 256 tokens, gradient to the inputs
python -m benchmarks.memory --way shardpipe          # one line of the table

The weights are random, which changes no size. The inputs and their gradient are on the first device, and are counted.
The largest batch is extrapolated: past two rows, each device's peak is linear in the rows, and it is measured at two.
"""

import math

import click
import torch
from accelerate import dispatch_model
from transformers import GPT2Config, GPT2LMHeadModel

from shardpipe import ShardedModel
from shardpipe.partition.planning.units import format_bytes, parse_bytes
from tests import virtual
from tests.planned_step import allocated, peaks_during

CUT, FEW_ROWS = 6, 3
TARGETS = {"device_map": None, "shardpipe": 12, "shardpipe-recompute": 40}  # Times smaller than `device_map`.


def with_device_map(model, devices):
    """The head stays with the embedding that it is tied to, and so its logits are never copied."""
    places = {f"transformer.h.{i}": devices[i >= CUT] for i in range(model.config.n_layer)}
    places |= dict.fromkeys(("transformer.wte", "transformer.wpe", "transformer.drop", "lm_head"), devices[0])
    model = dispatch_model(model, places | {"transformer.ln_f": devices[1]})
    return lambda **batch: model(**batch, use_cache=False).loss.backward()


def with_shardpipe(model, devices, recompute):
    stages = [(devices[0], range(CUT)), (devices[1], range(CUT, model.config.n_layer))]
    return ShardedModel(model, stages=stages, micro_batch_size=1, recompute=recompute).forward_backward


def measure(way, devices, row_counts, tokens):
    """Each device's weights, and for each count of rows its peak above them."""
    torch.manual_seed(0)
    model, empty = GPT2LMHeadModel(GPT2Config()).eval().requires_grad_(False), allocated(devices)
    step = (
        with_device_map(model, devices) if way == "device_map" else with_shardpipe(model, devices, "recompute" in way)
    )
    placed = allocated(devices)

    def above_weights(rows):
        embeds = torch.randn(rows, tokens, model.config.n_embd).mul(0.1).to(devices[0]).requires_grad_()
        labels = torch.randint(model.config.vocab_size, (rows, tokens)).to(devices[0])
        peaks = peaks_during(lambda: step(inputs_embeds=embeds, labels=labels), devices)
        assert embeds.grad.cpu().isfinite().all()
        return [peak - base for peak, base in zip(peaks, placed, strict=True)]

    return [after - before for after, before in zip(placed, empty, strict=True)], *map(above_weights, row_counts)


def largest_batch(capacity, weights, few, many, rows):
    limits = []
    for placed, low, high in zip(weights, few, many, strict=True):
        per_row = (high - low) / (rows - FEW_ROWS)
        limits.append(rows + (capacity - placed - high) / per_row if per_row > 0 else math.inf)
    return max(math.floor(min(limits)), 0)


@click.command(help=__doc__)
@click.option("--way", "ways", type=click.Choice(list(TARGETS)), multiple=True, default=list(TARGETS))
@click.option("--rows", type=click.IntRange(min=FEW_ROWS + 1), default=16)
@click.option("--tokens", default=256)
@click.option("--capacity", default="8GiB", help="Of each device, for the largest batch.")
def main(ways, rows, tokens, capacity):
    devices, largest = virtual.install(2), {}
    print(f"| | first device | second device | smaller by | target | largest batch in {capacity} (extrapolated) |")
    print("|---|---|---|---|---|---|")
    for way in ways:
        weights, few, many = measure(way, devices, (FEW_ROWS, rows), tokens)
        largest[way] = max(many)
        ratio = f"{largest['device_map'] / largest[way]:.1f}x" if "device_map" in largest else ""
        batch = largest_batch(parse_bytes(capacity), weights, few, many, rows)
        cells = way, *map(format_bytes, many), ratio, f"{TARGETS[way]}x" if TARGETS[way] else "", f"{batch:,} rows"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
