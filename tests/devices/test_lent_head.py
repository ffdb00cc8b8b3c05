"""A head that is tied to the embedding may run on the first stage."""

import pytest
import torch

from shardpipe import FastPaths
from tests import layouts
from tests.cases import each_value
from tests.devices.pairs import PAIRS
from tests.meddling import fail, raises, unchanged_gradients
from tests.oracle import assert_exact, cut, make_batch, make_prompt, sharded_pair, take_gradients


def lent(used):
    return sum(micro_batch.lent_head for micro_batch in used[-1].micro_batches)


@each_value(pair=PAIRS, layout=[layouts.chunks_of_three, layouts.single_rows, layouts.two_packs])
def test_losses_and_gradients_are_exact_on_any_pair(pair, layout):
    sharded, unsplit = sharded_pair("gpt2", pair)
    with layouts.forced(layout, lend=True) as used:
        assert_exact(sharded, unsplit, {**make_batch(), "prompt_embeds": make_prompt(unsplit)})
    assert lent(used)


@pytest.mark.parametrize("model_type", ["gemma2", "cohere"])
def test_a_capped_or_scaled_head_is_lent_past_the_middle_stages(devices, model_type):
    sharded, unsplit = sharded_pair(model_type, cut(devices, 1, 2, 3), recompute=True)
    with layouts.forced(layouts.single_rows, lend=True) as used, sharded.profile() as profile:
        assert_exact(sharded, unsplit, make_batch())
    assert sum(span.action.kind == "H" for span in profile.timeline[0]) == 2 * lent(used) == 8


@pytest.mark.virtual
def test_the_same_call_twice_gives_the_same_bits(devices):
    sharded, _ = sharded_pair("gpt2", devices[:3])
    with layouts.forced(layouts.single_rows, lend=True):
        first, second = ((sharded.forward_backward(**make_batch()), take_gradients(sharded))[1] for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("reason", ["untied", "switched off", "watched", "loss_fn"])
def test_a_head_stays_where_it_is(devices, reason):
    paths = FastPaths(lend_head=reason != "switched off")
    sharded, _ = sharded_pair("gpt2", devices[:2], {"tie_word_embeddings": reason != "untied"}, fast_paths=paths)
    options = {"loss_fn": lambda out, _: out.logits.sum((1, 2))} if reason == "loss_fn" else {}
    with (
        layouts.forced(layouts.single_rows, lend=True) as used,
        sharded.capture("lm_head" if reason == "watched" else "mlp"),
    ):
        sharded.forward_backward(**make_batch(), **options)
    assert not lent(used)


@pytest.mark.timeout(60)
def test_an_error_in_a_lent_head_changes_no_gradient(devices):
    sharded, unsplit = sharded_pair("gpt2", devices[:3])
    with layouts.forced(layouts.single_rows, lend=True):
        with sharded.lm_head.weight.register_hook(lambda _: fail()), unchanged_gradients(*sharded.parameters()):
            assert raises(ZeroDivisionError, sharded.forward_backward, **make_batch())
        assert_exact(sharded, unsplit, make_batch())
