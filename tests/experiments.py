"""Random experiments with `where`, several prompts and a prefix, and the same with plain hooks on each row alone."""

import random
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.nn import functional

from shardpipe.partition.model.sites import Site, hook_at
from tests import forests
from tests.oracle import assert_close, assert_same_gradients, take_gradients

WIDTH = 64


@dataclass
class Change:
    name: str
    fn: object
    where: torch.Tensor | None = None
    by_row: bool = True
    inputs: bool = False


@dataclass
class Experiment:
    batch: dict
    changes: list = field(default_factory=list)
    captured: tuple | None = None  # A module's name and `where`.
    context: torch.Tensor | None = None  # The ids of a prefix.
    leaves: dict = field(default_factory=dict)
    has_embeds: bool = False


def random_experiment(seed, blocks, has_prefix=True):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows = forests.grown_rows(rng, [(1, range(2, 14)), (range(1, 4), range(8)), (range(1, 3), range(5))])
    rows = [row for row in rows for _ in range(rng.choice((1, 1, 4)))]
    rows = rows[:1] if seed % 7 == 6 else rows
    batch = forests.padded(rng, rows, side=rng.choice((None, "left", "right")))
    real, count = batch["attention_mask"].bool(), len(rows)
    batch["labels"] = batch["input_ids"]
    found = Experiment(batch)

    def leaf(name, *shape):
        found.leaves[name] = (0.3 * torch.randn(*shape, generator=generator)).requires_grad_()
        return found.leaves[name]

    def where():
        late = real.cumsum(1) > rng.randrange(len(min(rows, key=len)))
        chosen = real & late & (torch.rand(real.shape, generator=generator) < rng.choice((0.1, 0.4)))
        chosen[0, real[0].nonzero()[-1]] = True
        return chosen

    def site():
        return rng.choice(blocks) + rng.choice(("", "", ".mlp"))

    for i in range(rng.randrange(4)):
        if rng.random() < 0.7:
            change = Change(site(), partial(_by_row, leaf(f"by row {i}", count, 1, WIDTH)), where())
        else:
            change = Change(site(), partial(_by_token, leaf(f"alike {i}", WIDTH)), rng.choice((None, where())), False)
        change.inputs = rng.random() < 0.3
        found.changes.append(change)
    if rng.random() < 0.5 or not found.changes:
        found.captured = site(), where()
    if rng.random() < 0.5:
        batch["prompt_embeds"] = leaf("prompts", 3, rng.choice((1, 4)), WIDTH)
        batch["prompt_index"] = torch.randint(3, (count,), generator=generator)
        batch["prompt_at"] = torch.tensor([min(len(row), 9) for row in rows]) * rng.choice((0, 1))
    if rng.random() < 0.4 and has_prefix:
        found.context = torch.randint(3, 100, (rng.choice((1, 2, 9)),), generator=generator)
    if rng.random() < 0.5:
        batch["logits_to_keep"] = torch.randint(real.shape[1], (count, 3), generator=generator)
    found.has_embeds = rng.random() < 0.2
    return found


def _by_row(vectors, x, rows):
    """It reads the whole row, and knows its columns."""
    return x * 0.9 + vectors[rows].to(x.device) + 0.3 * x.mean(1, keepdim=True) + 0.2 * x.roll(1, 1)


def _by_token(vector, x, rows):
    assert rows is None
    return x + vector.to(x.device) * x.tanh()


def alone(unsplit, experiment):
    """The logits, token losses, captured values and their gradients, after a backward."""
    batch, embed = experiment.batch, unsplit.get_input_embeddings()
    shape, results, seen = batch["input_ids"].shape, [], []
    for row, mask in enumerate(batch["attention_mask"]):
        columns, context = mask.nonzero()[:, 0], [] if experiment.context is None else [embed(experiment.context)]
        own, start = embed(batch["input_ids"][row, columns]), sum(map(len, context))
        prompt = batch["prompt_embeds"][batch["prompt_index"][row]] if "prompt_embeds" in batch else own[:0]
        at = int(batch["prompt_at"][row]) if "prompt_at" in batch else 0
        places = start + torch.arange(len(own)) + len(prompt) * (torch.arange(len(own)) >= at)
        with ExitStack() as hooks:
            for change in experiment.changes:
                act = partial(_changed, change, row, columns, places, shape[1])
                hooks.enter_context(hook_at(Site(change.name, change.inputs), unsplit.get_submodule(change.name), act))
            if experiment.captured:
                name = experiment.captured[0]
                hooks.enter_context(
                    hook_at(Site(name), unsplit.get_submodule(name), partial(_seen, seen, columns, places))
                )
            logits = unsplit(
                inputs_embeds=torch.cat([*context, own[:at], prompt, own[at:]])[None], use_cache=False
            ).logits[0]
        losses = functional.cross_entropy(logits[places - 1], batch["labels"][row, columns], reduction="none")
        results.append([_spread(x, columns, shape[1]) for x in (logits[places], losses * (places > 0), places > 0)])
    logits, losses, counted = map(torch.stack, zip(*results, strict=True))
    (losses.sum() / counted.sum()).backward()
    if "logits_to_keep" in batch:
        logits = logits.take_along_dim(batch["logits_to_keep"][..., None], 1)
    if not seen:
        return logits, losses, None, None
    pairs = [[_spread(y[0, places], columns, shape[1]) for y in (x, x.grad)] for x, columns, places in seen]
    return logits, losses, *(torch.stack(x) * experiment.captured[1][..., None] for x in zip(*pairs, strict=True))


def _spread(x, columns, width):
    return x.new_zeros(width, *x.shape[1:]).index_copy(0, columns, x)


def _changed(change, row, columns, places, width, x):
    new = change.fn(_spread(x[0, places], columns, width)[None], torch.tensor([row]) if change.by_row else None)[
        0, columns
    ]
    chosen = slice(None) if change.where is None else change.where[row, columns]
    return x.index_copy(1, places[chosen], new[None, chosen])


def _seen(seen, columns, places, x):
    x = x + torch.zeros((), requires_grad=True)
    x.retain_grad()
    seen.append((x, columns, places))
    return x


def opened(sharded, experiment, stack, grad=True):
    for each in experiment.changes:
        stack.enter_context(sharded.intervene(each.name, each.fn, each.where, each.by_row, each.inputs))
    name, where = experiment.captured or (None, None)
    return name and stack.enter_context(sharded.capture(name, where=where, grad=grad))


def assert_as_with_hooks(sharded, unsplit, experiment, ways=("forward", "forward_backward", "no_grad")):
    logits, losses, values, grads = alone(unsplit, experiment)
    gradients = take_gradients(unsplit, **experiment.leaves)
    batch = experiment.batch | ({} if experiment.context is None else {"prefix": sharded.prefill(experiment.context)})
    if experiment.has_embeds and not any(weight.requires_grad for weight in unsplit.parameters()):
        batch["inputs_embeds"] = unsplit.get_input_embeddings()(batch.pop("input_ids"))
    for way in ways:
        with ExitStack() as stack, torch.set_grad_enabled(way != "no_grad"):
            acts = opened(sharded, experiment, stack)
            out = sharded.forward_backward(**batch) if way == "forward_backward" else sharded(**batch)
            if way == "forward":
                out.loss.backward()
        assert_close(out.token_losses, losses, name=f"{way}: token losses")
        if way != "forward_backward":
            assert_close(out.logits, logits, name=f"{way}: logits")
        if values is not None:
            assert_close(acts[experiment.captured[0]], values, name=f"{way}: captured")
        if values is not None and way != "no_grad":
            assert_close(acts.grads[experiment.captured[0]], grads, name=f"{way}: captured gradient")
        if way != "no_grad" and gradients:
            assert_same_gradients(take_gradients(sharded, **experiment.leaves), gradients)
