"""A seeded draw of everything that must not matter, against the unsplit model."""

import copy
import random

import pytest
import torch

from shardpipe import ShardedModel
from tests.oracle import assert_exact, cut, make_batch, make_prompt, take_gradients, with_embeds
from tests.tiny_models import CORE_TYPES, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:the prompt is computed for each row")


def draw_case(seed, devices):
    draw = random.Random(seed)
    unsplit = tiny_model(draw.choice(CORE_TYPES))
    share = draw.choice([0, 0.1, 0.5, 1])
    weights = list(unsplit.parameters())
    for weight in weights:
        weight.requires_grad_(draw.random() < share)
    lengths = [draw.randint(1, 20) for _ in range(draw.randint(0, 5))] + [draw.randint(2, 40)]
    draw.shuffle(lengths)
    batch = make_batch(lengths, draw.choice(["left", "right"]), draw.choice([0, 3]), draw.choice([0.1, 0.6, 1]), seed)
    if draw.random() < 0.3:
        batch = with_embeds(unsplit, batch)
    if draw.random() < 0.5 or not any(weight.requires_grad for weight in weights):
        batch["prompt_embeds"] = make_prompt(unsplit, draw.randint(1, 6))
    starts = sorted(draw.sample([1, 2, 3], draw.randint(0, 3)))
    stages = cut(draw.choices([*devices, "cpu"], k=len(starts) + 1), *starts)
    options = {"recompute": draw.random() < 0.5, "micro_batch_size": draw.choice([None, 1, 2, 3])}
    print(type(unsplit).__name__, stages, options, lengths, list(batch))
    return ShardedModel(copy.deepcopy(unsplit), stages=stages, **options), unsplit, batch


def all_bits(model, batch):
    leaves = {name: batch.get(name) for name in ("prompt_embeds", "inputs_embeds")}
    output = model(**batch)
    output.loss.backward()
    connected = take_gradients(model, **leaves)
    losses = model.forward_backward(**batch).token_losses
    return [output.logits, losses, *connected.values(), *take_gradients(model, **leaves).values()]


@pytest.mark.parametrize("seed", range(24))
def test_any_split_gives_the_unsplit_results_and_the_same_bits_twice(devices, seed):
    model, unsplit, batch = draw_case(seed, devices)
    assert_exact(model, unsplit, batch)
    if not torch.cuda.is_available():  # Some CUDA kernels add in an order of their own.
        first, second = all_bits(model, batch), all_bits(model, batch)
        assert all(a.cpu().equal(b.cpu()) for a, b in zip(first, second, strict=True))
