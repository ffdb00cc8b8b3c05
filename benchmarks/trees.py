"""Rows that have starts in common.

python -m benchmarks.trees lora       # a LoRA step on 2 contexts x 8 completions, beside PEFT
python -m benchmarks.trees long       # the same for 2 contexts of 2,048 x 8 completions of 128, on a Llama
python -m benchmarks.trees saved      # what long rows keep for backward, and their peaks on virtual devices
python -m benchmarks.trees few-shot   # scoring 2 contexts x 4 questions x 4 choices, beside one transformers batch
python -m benchmarks.trees groups     # ten times the groups, in time and memory, on two virtual devices
python -m benchmarks.trees layout     # laying out 10,000 rows, beside their simulated step on one GPU
"""

import copy
import math
import time
from functools import partial

import click
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import harness
from benchmarks.simulated import LLAMA_8B
from shardpipe import FastPaths, ShardedModel, make_plan


def tree_batch(levels, vocab=20_000):
    """`levels` are (branches, tokens). The rows are shuffled, and the last level is labelled."""
    generator, ids = torch.Generator().manual_seed(0), torch.zeros(1, 0, dtype=torch.long)
    for branches, tokens in levels:
        ids = ids.repeat_interleave(branches, 0)
        ids = torch.cat([ids, torch.randint(1000, vocab, (len(ids), tokens), generator=generator)], 1)
    ids = ids[torch.randperm(len(ids), generator=generator)]
    return ids, ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - tokens, -100)


def peer_losses(model, ids, labelled):
    """With logits only where there are labels, and one flat cross-entropy."""
    logits = model(input_ids=ids[:, :-1], logits_to_keep=labelled, use_cache=False).logits
    return functional.cross_entropy(logits.flatten(0, 1), ids[:, -labelled:].flatten(), reduction="none").view(
        len(ids), -1
    )


def with_lora(model):
    torch.manual_seed(0)
    is_gpt2 = model.config.model_type == "gpt2"
    config = LoraConfig(r=8, fan_in_fan_out=is_gpt2, init_lora_weights=False)
    return get_peft_model(copy.deepcopy(model), config).eval()


def compare(peer, peer_step, model, step, repeats):
    """Each step returns the tensor by which it is checked."""
    expected = peer_step()
    with model.profile() as profile:
        error = harness.relative_error(step(), expected)
    theirs, ours = harness.race({"peer": peer_step, "ours": step}, repeats, warm_up=0).values()
    rows = [[peer, f"{theirs:.2f}", "1.00x", ""], ["shardpipe", f"{ours:.2f}", f"{theirs / ours:.2f}x", f"{error:.0e}"]]
    harness.print_table([f"Cut {harness.cut_of(model)}", "Seconds", "Speed", "Error"], rows)
    print(profile)


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.option("--repeats", default=5)
def lora(repeats):
    harness.start()
    compare_lora_steps(AutoModelForCausalLM.from_pretrained(harness.GPT2), [(2, 192), (8, 32)], repeats)


@main.command()
@click.option("--repeats", default=3)
@click.option("--peer-rows", default=1, help="In each of PEFT's micro-batches.")
def long(repeats, peer_rows):
    harness.start()
    compare_lora_steps(
        small_llama(hidden_size=384, intermediate_size=1536, num_hidden_layers=8),
        [(2, 2048), (8, 128)],
        repeats,
        peer_rows,
    )


def small_llama(**sizes):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 2**15}
    return AutoModelForCausalLM.from_config(
        LlamaConfig(**heads, **{"num_hidden_layers": 4, "vocab_size": 2000} | sizes)
    )


def compare_lora_steps(plain, levels, repeats, peer_rows=None):
    ids, labels = tree_batch(levels, min(plain.config.vocab_size, 20_000))
    (contexts, context), (completions, completion) = levels
    step = {"batch_size": len(ids), "seq_len": ids.shape[1], "labels_per_row": completion}
    step = step | {"prefix_len": context, "group_size": completions} if peer_rows else None
    peft, model = with_lora(plain), ShardedModel(with_lora(plain), stages=harness.TWO_CPU_STAGES, step=step)

    def gradient(module, step):
        module.zero_grad()
        step()
        return torch.cat([weight.grad.flatten() for weight in module.parameters() if weight.requires_grad])

    def peft_step():
        for rows in ids.split(peer_rows or len(ids)):
            (peer_losses(peft, rows, completion).mean() * len(rows) / len(ids)).backward()

    steps = (
        partial(gradient, peft, peft_step),
        partial(gradient, model, partial(model.forward_backward, ids, labels=labels)),
    )
    compare(f"PEFT, {torch.get_num_threads()} threads", steps[0], model, steps[1], repeats)
    print(f"The tokens allow {ids.numel() / (contexts * (context + completions * completion)):.2f}x.")


@main.command()
def saved():
    from tests import virtual
    from tests.engine.test_in_place import saved_bytes
    from tests.planned_step import planned_and_measured

    devices, rows = virtual.install(4)[:2], []
    harness.start()
    plain = small_llama(hidden_size=96, intermediate_size=256)
    model = ShardedModel(copy.deepcopy(plain), stages=harness.TWO_CPU_STAGES, return_logits=False)
    packed = [(1, 2048), (16, 30), (4, 6)]  # A pack copies the prefix that it reads.
    for levels in ([(1, 2048), (16, 96)], [(1, 4096)], [(1, 1024), (4, 256), (4, 96)], packed):
        ids, tokens = (
            tree_batch(levels, 2000)[0],
            sum(math.prod(x for x, _ in levels[: i + 1]) * x[1] for i, x in enumerate(levels)),
        )
        row, sizes = torch.ones(1, tokens, dtype=torch.long), []
        unsplit = saved_bytes(plain.model, {"input_ids": row, "use_cache": False})  # Our fused head keeps no logits.
        for model.fast_paths in (FastPaths(), FastPaths(in_place=False)):
            sizes.append(f"{saved_bytes(model, {'input_ids': ids, 'labels': ids}) / unsplit:.2f}x")
        rows.append([" + ".join(f"{branches} x {length:,}" for branches, length in levels), *sizes])
    harness.print_table(["Saved, over one unsplit row of as many tokens", "In place", "Masked"], rows)
    rows = []
    for tokens in (2000, 8000, 20_000):
        plan, peaks = planned_and_measured(
            small_llama(hidden_size=96, intermediate_size=256).requires_grad_(False),
            devices,
            batch_size=1,
            seq_len=tokens,
        )
        planned = ", ".join(f"{stage.peak_bytes / peak:.2f}x" for stage, peak in zip(plan.stages, peaks, strict=True))
        rows.append([f"{tokens:,}", plan.micro_batches, f"{sum(peaks) / 1e6:.1f}", planned])
    harness.print_table(["Tokens in one row", "Chunks", "Sum of the peaks, MB", "Planned over measured"], rows)


@main.command("few-shot")
@click.option("--repeats", default=5)
def few_shot(repeats):
    harness.start()
    ids, labels = tree_batch([(2, 200), (4, 30), (4, 6)])
    gpt2 = AutoModelForCausalLM.from_pretrained(harness.GPT2).requires_grad_(False)
    model = ShardedModel(copy.deepcopy(gpt2), stages=harness.TWO_CPU_STAGES)
    batched = torch.no_grad()(lambda: peer_losses(gpt2, ids, 6).sum(1))
    peer = f"transformers, one batch, {torch.get_num_threads()} threads"
    compare(peer, batched, model, lambda: model.score(ids, labels=labels).row_losses, repeats)


@main.command()
@click.option("--groups", "count", default=4)
def groups(count):
    from tests import virtual

    devices = virtual.install(4)[:2]
    harness.start()
    model = ShardedModel(with_lora(AutoModelForCausalLM.from_pretrained(harness.GPT2)), stages=devices)
    results = []
    for contexts in (1, count, 10 * count):  # The first warms up.
        ids, labels = tree_batch([(contexts, 192), (8, 32)])
        by_context = ids[:, :192].unique(dim=0, return_inverse=True)[1]
        step = partial(model.forward_backward, ids, labels=labels, loss_fn=relative_loss, groups=by_context)
        seconds, peaks = harness.seconds_and_peaks(step, devices)
        results.append((contexts, seconds, ", ".join(f"{peak / 1e6:.0f}" for peak in peaks)))
    table = [[contexts, f"{seconds:.2f}", f"{seconds / results[1][1]:.2f}x", x] for contexts, seconds, x in results[1:]]
    harness.print_table(["Groups of 8 rows", "Seconds", "Time", "Peak MB above the weights, by stage"], table)


def relative_loss(out, _rows):
    return out.token_losses.sum(1).view(-1, 8).div(32).log_softmax(1).flatten()


@main.command()
def layout():
    """All that the host does with the batch, from its checks to each micro-batch's slots."""
    from types import SimpleNamespace

    import numpy as np

    from shardpipe.engine.call import Call
    from shardpipe.engine.inputs.keys import token_keys
    from shardpipe.engine.inputs.reading import read_batch
    from shardpipe.engine.inputs.token_rows import TokenRows
    from shardpipe.partition.layout.demand import Demand
    from shardpipe.partition.layout.slots import Slots
    from shardpipe.partition.layout.tree import grow
    from shardpipe.partition.model.anatomy import find_anatomy
    from shardpipe.partition.planning.candidates import best_layout
    from shardpipe.partition.planning.costs import Costs, Mode
    from shardpipe.partition.planning.forecast import Forecast

    harness.start()
    with torch.device("meta"):
        config = LlamaConfig(**LLAMA_8B, num_key_value_heads=8, vocab_size=128_256)
        anatomy = find_anatomy(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False))
    plan = make_plan(anatomy.model, stages=["cuda:0"], max_memory="80GiB")
    costs, rows = Costs(anatomy, plan.placement.devices, plan.machine), []
    trees = {
        "Nothing in common": [(10_000, 512)],
        "1,250 contexts of 384 x 8": [(1250, 384), (8, 128)],
        "Four levels of 10 x 128": [(10, 128)] * 4,
    }
    for name, levels in trees.items():
        ids, labels = tree_batch(levels, config.vocab_size)
        start = time.perf_counter()
        batch = read_batch(anatomy, input_ids=ids, labels=labels)
        tokens = TokenRows(Call(inputs={}), SimpleNamespace(anatomy=anatomy), batch, ids.device, has_dropout=False)
        counts = (tokens.label_places(batch.labels) >= 0).sum(1)
        forest = grow(token_keys(tokens, prompt=True, prefix=True), tokens.lengths - 1)
        by_leaf = counts[forest.longest_rows(np.arange(len(forest.tree)))]
        demand = Demand(
            forest.tree, tuple(by_leaf.tolist()), tuple((511 - by_leaf).tolist()), may_chunk=True, pack_limit=2**20
        )
        forecast = Forecast(costs, Mode.of(costs, demand, False), plan.placement, plan.budgets, None)
        chosen, _ = best_layout(forecast, demand)
        for micro_batch in chosen.micro_batches:
            Slots.of(forest, micro_batch)
        seconds, step = time.perf_counter() - start, forecast.outcome(demand, chosen).seconds
        rows.append(
            [name, f"{chosen.slots / forest.tree.tokens:.3f}", f"{seconds:.2f}", f"{step:.0f}", f"{seconds / step:.1%}"]
        )
    harness.print_table(["10,000 rows of 512", "Computed / distinct", "Layout, s", "Simulated step, s", "Share"], rows)


if __name__ == "__main__":
    main()
