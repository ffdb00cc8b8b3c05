"""Generation beside the plain model's, and beside a hand-written loop that expands one cached context.

python -m benchmarks.generation samples      # 2 contexts of 512 tokens x 8 samples x 32 new tokens
python -m benchmarks.generation one-row      # nothing to share
python -m benchmarks.generation in-flight    # groups of rows in flight: measured on CPUs, and simulated for H100s
"""

import copy
from functools import partial
from unittest import mock

import click
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import harness
from benchmarks.simulated import H100, LLAMA_8B
from shardpipe import ShardedModel

NEW_TOKENS = 32
SAMPLING = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}


def models():
    gpt2 = AutoModelForCausalLM.from_pretrained(harness.GPT2).requires_grad_(False)
    return gpt2, ShardedModel(copy.deepcopy(gpt2), stages=harness.TWO_CPU_STAGES, step={"labels_per_row": 1})


def contexts(rows, tokens):
    return torch.randint(1000, 20_000, (rows, tokens), generator=torch.Generator().manual_seed(0))


def sampled(model, ids, **options):
    torch.manual_seed(0)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **SAMPLING | options)


@torch.no_grad()
def by_hand(model, ids, samples):
    """Each context runs once, and its cache is then copied for each sample."""
    torch.manual_seed(0)
    out = model(ids, use_cache=True, logits_to_keep=1)
    cache, logits = out.get("cache") or out.past_key_values, out.logits.repeat_interleave(samples, 0)
    cache.batch_repeat_interleave(samples)
    ids = ids.repeat_interleave(samples, 0)
    for left in reversed(range(NEW_TOKENS)):
        ids = torch.cat([ids, torch.multinomial(logits[:, -1].softmax(-1), 1)], 1)
        logits = model(ids[:, -1:], cache, use_cache=True).logits if left else None
    return ids


def compare(steps, model, repeats):
    with model.profile() as profile:
        results = [step() for step in steps.values()]
    times = harness.race(steps, repeats, warm_up=0)
    first = next(iter(times.values()))
    rows = [
        [name, f"{time:.2f}", f"{first / time:.2f}x", f"{int((result == results[0]).all(1).sum())} of {len(result)}"]
        for (name, time), result in zip(times.items(), results, strict=True)
    ]
    harness.print_table(["", "Seconds", "Speed", "Rows with the same tokens"], rows)
    print(profile)


@click.group(help=__doc__)
def main():
    harness.start()


@main.command()
@click.option("--repeats", default=3)
def samples(repeats):
    (plain, model), ids = models(), contexts(2, 512)
    steps = {
        "transformers": partial(sampled, plain, ids, num_return_sequences=8),
        "Hand-written loop": partial(by_hand, plain, ids, 8),
        "shardpipe": partial(sampled, model, ids.repeat_interleave(8, 0)),
    }
    compare(steps, model, repeats)


@main.command("one-row")
@click.option("--repeats", default=7)
def one_row(repeats):
    plain, model = models()
    for tokens in (16, 512):
        print(f"A context of {tokens} tokens")
        steps = {"transformers": plain, "shardpipe": model}
        compare({name: partial(sampled, each, contexts(1, tokens)) for name, each in steps.items()}, model, repeats)


@main.command("in-flight")
@click.option("--repeats", default=3)
def in_flight(repeats):
    from shardpipe.partition.layout.demand import Demand
    from shardpipe.partition.layout.tree import Tree
    from shardpipe.partition.model.anatomy import find_anatomy
    from shardpipe.partition.model.placement import Placement
    from shardpipe.partition.planning.costs import Costs, Mode
    from shardpipe.partition.planning.forecast import Forecast
    from shardpipe.partition.planning.machine import Machine
    from shardpipe.partition.planning.sizing import Sizer

    def in_groups(count, ids):
        with mock.patch.object(Sizer, "groups_in_flight", return_value=count):
            sampled(model, ids, max_new_tokens=9)

    model, table = models()[1], []
    for rows in (16, 128):
        one, two = harness.race({n: partial(in_groups, n, contexts(rows, 1)) for n in (1, 2)}, repeats).values()
        table.append([rows, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}x"])
    harness.print_table(["Rows, on two CPU stages", "One group, s", "Two, s", "Gain"], table)
    with torch.device("meta"):
        config = LlamaConfig(**LLAMA_8B, num_key_value_heads=8, vocab_size=128_256, dtype="bfloat16")
        anatomy = find_anatomy(AutoModelForCausalLM.from_config(config).eval().requires_grad_(False))
    devices, table = tuple(torch.device("cuda", i) for i in range(4)), []
    placement = Placement(devices, tuple(range(i, i + 8) for i in range(0, 32, 8)))
    for is_one_process in (True, False):
        costs, gains = Costs(anatomy, devices, Machine(dict.fromkeys(devices, H100), is_one_process)), []
        for rows in (16, 256, 1024, 4096):
            demand = Demand(Tree.after(0, (1024,) * rows), backward=False, in_place=True)
            forecast = Forecast(costs, Mode.of(costs, demand, False), placement, dict.fromkeys(devices, 2**36), None)
            seconds = forecast.estimate(demand, [(n, rows / n, 1, 1025, 1) for n in (1, 2, 4, 8)])
            gains.append(f"{seconds[0] / seconds.min():.2f}x in {2 ** seconds.argmin()}")
        table.append([1 if is_one_process else 4, *gains])
    harness.print_table(["Simulated: Llama 8B on 4 H100s; processes", "16 rows", "256", "1,024", "4,096"], table)


if __name__ == "__main__":
    main()
