"""Experiments on GPT-2, beside batched rows under plain hooks, and beside nnsight if it is installed.

python -m benchmarks.experiments patching                 # a row for each of 12 blocks x 16 tokens
python -m benchmarks.experiments patching --context 256 --tokens 4
python -m benchmarks.experiments steering                 # a step on a steering vector, for rows with a common start
"""

import copy
import importlib.util
from contextlib import ExitStack
from functools import partial

import click
import torch
from transformers import AutoModelForCausalLM

from benchmarks import harness
from benchmarks.trees import peer_losses, tree_batch
from shardpipe import ShardedModel

HAS_NNSIGHT = importlib.util.find_spec("nnsight") is not None
STEERED_BLOCK = 6


def gpt2():
    return AutoModelForCausalLM.from_pretrained(harness.GPT2).requires_grad_(False)


def with_nnsight(plain):
    from nnsight import NNsight

    return NNsight(copy.deepcopy(plain))


@click.group(help=__doc__)
def main():
    harness.start()


@main.command()
@click.option("--context", default=0, help="Tokens before those that are patched.")
@click.option("--tokens", default=16)
@click.option("--cut", default=8, help="Most of the work is in the later blocks, which the planner cannot know.")
@click.option("--repeats", default=3)
@torch.no_grad()
def patching(context, tokens, cut, repeats):
    plain, (true, false) = gpt2(), tree_batch([(1, context), (2, tokens)])[0].split(1)
    model = ShardedModel(copy.deepcopy(plain), stages=[("cpu", range(cut)), ("cpu", range(cut, 12))])
    states = plain(true, output_hidden_states=True).hidden_states[1:]
    own = torch.nn.functional.pad(torch.eye(tokens, dtype=torch.bool), (context, 0))
    options = {"logits_to_keep": 1, "use_cache": False}

    def patched(x, block):
        return torch.where(own[..., None], states[block], x)

    def hooked(block):
        """A batch for each block: on a CPU, one batch of all rows is slower."""
        with plain.transformer.h[block].register_forward_hook(lambda _, args, x: patched(x, block)):
            return plain(false.expand(tokens, -1), **options).logits

    def traced(wrapped, block):
        with wrapped.trace(false.expand(tokens, -1), **options):
            wrapped.transformer.h[block].output = patched(wrapped.transformer.h[block].output, block)
            logits = wrapped.lm_head.output.save()
        return logits  # noqa: RET504 (nnsight runs the block, and hands out what is assigned in it)

    def ours():
        with ExitStack() as stack:
            for i, name in enumerate(model.block_names):
                where = torch.cat([own & (block == i) for block in range(12)])
                stack.enter_context(model.intervene(name, lambda x, _, i=i: states[i].expand_as(x), where))
            return model(false.expand(12 * tokens, -1), logits_to_keep=1).logits

    steps = {"Batched rows, with hooks": lambda: torch.cat([hooked(block) for block in range(12)])}
    if HAS_NNSIGHT:
        wrapped = with_nnsight(plain)
        steps["nnsight"] = lambda: torch.cat([traced(wrapped, block) for block in range(12)])
    harness.race_results(steps | {"shardpipe": ours}, repeats)
    with model.profile() as profile:
        ours()
    print(profile)


@main.command()
@click.option("--repeats", default=3)
def steering(repeats):
    plain, (ids, labels) = gpt2(), tree_batch([(1, 192), (32, 14)])
    step = {"batch_size": 32, "seq_len": 206, "prefix_len": 192, "labels_per_row": 14}
    model = ShardedModel(copy.deepcopy(plain), stages=harness.TWO_CPU_STAGES, step=step)
    vector = torch.zeros(768, requires_grad=True)

    def gradient(step):
        vector.grad = None
        step()
        return vector.grad

    def hooked():
        with plain.transformer.h[STEERED_BLOCK].register_forward_hook(lambda _, args, x: x + vector):
            for rows in ids.split(4):  # Smaller batches stay in the processor's cache.
                (peer_losses(plain, rows, 14).mean() * len(rows) / len(ids)).backward()

    def traced(wrapped):
        for rows in ids.split(4):
            with wrapped.trace(rows[:, :-1], logits_to_keep=14, use_cache=False):
                wrapped.transformer.h[STEERED_BLOCK].output = wrapped.transformer.h[STEERED_BLOCK].output + vector
                logits = wrapped.lm_head.output.save()
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, -14:].flatten())
            (loss * len(rows) / len(ids)).backward()

    def ours():
        with model.intervene(f"h.{STEERED_BLOCK}", lambda x, _: x + vector, by_row=False):
            model.forward_backward(ids, labels=labels)

    steps = {"Batched rows, with a hook": hooked} | (
        {"nnsight": partial(traced, with_nnsight(plain))} if HAS_NNSIGHT else {}
    )
    harness.race_results(
        {name: partial(gradient, step) for name, step in (steps | {"shardpipe": ours}).items()}, repeats
    )
    with model.profile() as profile:
        ours()
    print(profile)


if __name__ == "__main__":
    main()
