"""Trees, groups and placed prompts, with every tensor on a device of its own."""

import math
import random

import pytest
import torch

from shardpipe import SlowPathWarning
from tests import layouts
from tests.cases import each_value
from tests.devices.pairs import PAIRS
from tests.forests import distinct_tokens, grown_rows, padded
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
    with_embeds,
)


def rows_of_four_groups():
    """In each group, the last row is a start of the one before it."""
    rows = sorted(grown_rows(random.Random(0), [(2, 20), (2, 8), (2, range(3, 9))]))
    return [row for one, other in zip(rows[::2], rows[1::2], strict=True) for row in (one, other, other[:-2])]


def relative(out):
    return (out.token_losses.sum(1) / 20 + out.logits.square().mean((1, 2))).view(-1, 3).log_softmax(1).flatten()


@each_value(pair=PAIRS, model_type=["gpt2", "gemma3_text"], recompute=[False, True, True, False])
def test_a_tree_with_groups_and_a_prompt_inside(pair, devices, model_type, recompute):
    (sharded, unsplit), rows = sharded_pair(model_type, pair, recompute=recompute), rows_of_four_groups()
    batch, prompt = padded(random.Random(0), rows), make_prompt(unsplit)
    batch |= {"labels": batch["input_ids"], "prompt_embeds": prompt, "prompt_at": torch.full((12,), 24)}
    assert_exact(sharded, unsplit, batch)
    expected = relative(rows_alone(unsplit, **batch))
    expected.mean().backward()
    gradients = take_gradients(unsplit, prompt=prompt)

    moved = {name: x.to(devices[3]) for name, x in (batch | {"groups": torch.arange(12) // 3}).items()}
    with layouts.forced(layouts.two_packs), sharded.profile() as profile:
        result = sharded.forward_backward(**moved, loss_fn=lambda out, _: relative(out))
    assert_close(result.row_losses, expected)
    assert_same_gradients(take_gradients(sharded, prompt=prompt), gradients)
    assert profile.tokens_computed <= 1.2 * distinct_tokens(rows, len(prompt), [24] * 12)


def test_a_nan_stays_in_its_row(pair):
    sharded, unsplit = sharded_pair("llama", pair)
    batch = padded(random.Random(0), rows_of_four_groups(), side="left")
    batch = with_embeds(unsplit, batch | {"labels": batch["input_ids"]})
    batch["inputs_embeds"].data[1, -2] = math.nan
    expected, others = rows_alone(unsplit, **batch).row_losses, torch.arange(12) != 1
    with pytest.warns(SlowPathWarning, match="not finite"):
        losses = sharded.score(**batch | {"inputs_embeds": batch["inputs_embeds"].to(pair[1])}).row_losses.cpu()
    assert losses[1].isnan()
    assert_close(losses[others], expected[others])
