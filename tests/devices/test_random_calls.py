"""A seeded draw of everything that must not matter, against the unsplit model.

That is the model's type, what is trained, the cuts and devices, the rows and their padding, and the layout.
"""

import copy
import random
from contextlib import ExitStack

import pytest
import torch
from peft import LoraConfig, get_peft_model

from shardpipe import FastPaths, ShardedModel
from shardpipe.partition.layout.arranging import Limits, arrange
from tests import layouts
from tests.forests import count_tokens, distinct_tokens, grown_rows, padded, total
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    cut,
    make_prompt,
    rows_alone,
    take_gradients,
    with_embeds,
)
from tests.tiny_models import CORE_TYPES, NEVER_PACKED, VOCAB, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::shardpipe.SlowPathWarning")


def random_model(rng, model_type):
    """With an adapter, or with a random share of its weights to train."""
    model = tiny_model(model_type)
    if rng.random() < 0.3:
        torch.manual_seed(0)
        names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
        targets = sorted(names & {"c_attn", "q_proj", "qkv_proj", "query_key_value"})
        return get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()
    share = rng.choice([0, 0.1, 0.5, 1])
    for weight in model.parameters():
        weight.requires_grad_(rng.random() < share)
    return model


def random_stages(rng, devices):
    starts = sorted(rng.sample([1, 2, 3], rng.randint(0, 3)))
    return cut(rng.choices([*devices, "cpu"], k=len(starts) + 1), *starts)


def random_layout(rng):
    tokens, packs, step = rng.choice([6, 12, 30]), rng.random() < 0.6, rng.choice([3, 1000])

    def make(demand):
        size = step if demand.may_chunk else 1000
        limits = Limits(tokens, packs and demand.pack_limit > 0)
        return arrange(demand, limits, lambda start, stop, _: range(start, stop, size), tapered=step == 3)

    return make


def random_batch(rng, unsplit, is_forest):
    """And the count of its distinct tokens. Rows that are no forest have no start in common."""
    if is_forest:
        levels = [(range(1, 3), range(3, 7)), *[(range(1, 4), range(5))] * rng.randint(1, 2), (2, range(4))]
        rows = grown_rows(rng, levels)[:14]
    else:
        rows = grown_rows(rng, [(range(6), range(1, 21))]) + grown_rows(rng, [(1, range(8, 41))])
        rng.shuffle(rows)
    batch = padded(rng, rows, rng.randint(0, 2), rng.choice(["left", "right", None]))
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    ids = batch["input_ids"]
    labels = rng.choice([ids, torch.randint(VOCAB, ids.shape, generator=generator)])
    batch["labels"] = labels.masked_fill(torch.rand(ids.shape, generator=generator) < rng.choice([0, 0.6]), -100)
    is_trained = any(weight.requires_grad for weight in unsplit.parameters())
    length, places = rng.choice([0, 1, 4] if is_trained else [1, 6]), None
    if length:
        places = rng.choice([[0] * len(rows), [2] * len(rows), list(map(len, rows)), [rng.randint(0, 3) for _ in rows]])
        places = [min(at, len(row)) for at, row in zip(places, rows, strict=True)]
        batch |= {"prompt_embeds": make_prompt(unsplit, length), "prompt_at": torch.tensor(places)}
    if rng.random() < (0.2 if is_forest else 0.5):
        batch = with_embeds(unsplit, batch)
        batch["inputs_embeds"].requires_grad_(not is_forest)  # A gradient for each row would end the sharing.
    return batch, distinct_tokens(rows, length, places)


def leaves_of(batch):
    return {name: batch.get(name) for name in ("prompt_embeds", "inputs_embeds")}


def group_loss(token_losses, logits, groups):
    """Each row's loss depends on the others of its group."""
    scores = token_losses.sum(1) / 10 + (0 if logits is None else logits.square().mean((1, 2)))
    return scores * ((groups[:, None] == groups).to(scores.device) * scores.cos()).sum(1)


def assert_a_loss_of_groups_is_exact(rng, sharded, unsplit, batch):
    count, reads_logits = len(batch["labels"]), rng.random() < 0.5
    groups = torch.tensor([rng.randrange(rng.choice([2, count])) * 7 - 9 for _ in range(count)])

    def loss_fn(out, rows):
        return group_loss(out.token_losses, out.logits if reads_logits else None, groups[rows.cpu()])

    expected = loss_fn(rows_alone(unsplit, **batch), torch.arange(count))
    expected.mean().backward()
    gradients = take_gradients(unsplit, **leaves_of(batch))
    assert_close(sharded.forward_backward(**batch, loss_fn=loss_fn, groups=groups).row_losses, expected)
    assert_same_gradients(take_gradients(sharded, **leaves_of(batch)), gradients)


def assert_running_sums_were_captured(acts, unsplit, batch):
    [(name, captured)], seen = acts.items(), []
    with torch.no_grad(), unsplit.get_submodule(name).register_forward_hook(lambda *hook: seen.append(hook[2])):
        rows_alone(unsplit, **batch)
    length = len(batch.get("prompt_embeds", ()))
    for row, x in enumerate(seen):
        x, at = (x[0] if isinstance(x, tuple) else x)[0], batch["prompt_at"][row] if length else 0
        own = torch.cat([x[:at], x[at + length :]])
        assert_close(captured.cpu()[row, batch["attention_mask"][row].bool()], own.cumsum(0))


def all_bits(model, batch):
    output = model(**batch)
    output.loss.backward()
    connected = take_gradients(model, **leaves_of(batch))
    losses = model.forward_backward(**batch).token_losses
    return [output.logits, losses, *connected.values(), *take_gradients(model, **leaves_of(batch)).values()]


@pytest.mark.parametrize(("seed", "model_type"), list(enumerate(CORE_TYPES)))
def test_any_call_on_any_split_gives_the_unsplit_results(devices, seed, model_type):
    rng = random.Random(seed)
    is_chosen, is_forest, is_captured = seed % 3 == 0, seed % 7 not in (1, 6), seed % 2 == 1
    unsplit, stages = random_model(rng, model_type), random_stages(rng, devices)
    batch, distinct = random_batch(rng, unsplit, is_forest)
    options = {"recompute": rng.random() < 0.4}
    if not is_forest:
        options["micro_batch_size"] = rng.choice([None, 1, 2, 3])
    elif not is_chosen:
        options["fast_paths"] = FastPaths(**{name: rng.random() < 0.9 for name in vars(FastPaths())})
    print(type(unsplit).__name__, stages, options, list(batch))
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=stages, **options)
    shapes = count_tokens(sharded)

    with ExitStack() as stack:
        if is_forest and not is_chosen:
            stack.enter_context(layouts.forced(random_layout(rng), lend=True))
        if is_captured:
            acts = stack.enter_context(sharded.capture(sharded.block_names[1], fn=lambda x, _: x.cumsum(1)))
        assert_exact(sharded, unsplit, batch)
        if is_forest and is_chosen and model_type not in NEVER_PACKED:
            assert total(shapes) <= 3 * 1.2 * distinct < 3 * batch["attention_mask"].sum() + 15 * len(batch["labels"])
        assert_a_loss_of_groups_is_exact(rng, sharded, unsplit, batch)
        if is_captured:
            assert_running_sums_were_captured(acts, unsplit, batch)
        if seed % 4 == 0 and not torch.cuda.is_available():  # Some CUDA kernels add in an order of their own.
            first, second = all_bits(sharded, batch), all_bits(sharded, batch)
            assert all(a.cpu().equal(b.cpu()) for a, b in zip(first, second, strict=True))
