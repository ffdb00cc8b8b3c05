"""Keyed masks are as good as random ones, and depend on nothing but seed, site and position."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from shardpipe.kernels.dropout import DropoutKeys, KeyedDropout


def keys(*seeds, **fields):
    return DropoutKeys(torch.tensor(seeds), torch.Tensor.to, **fields)


def assert_rate(events, rate):
    """Within five standard deviations."""
    assert abs(events.double().mean() - rate) <= 5 * (rate * (1 - rate) / events.numel()) ** 0.5


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_keep_rates_are_right_in_every_row_and_position(rate):
    mask = keys(0, 1, -1, 2**40).mask(torch.empty(4, 24, 4097), rate)
    for part in (mask, *mask, *mask.unbind(1)):
        assert_rate(part, rate)


def test_masks_are_independent_between_seeds_sites_calls_and_neighbours():
    x = torch.empty(1, 200, 200)
    variants = [keys(0), keys(1), keys(2**32), keys(2**32 + 1), keys(0, site="h.1"), keys(0, count=1)]
    masks = [each.mask(x, 0.3) for each in variants]
    masks += [masks[0].roll(1, 1), masks[0].roll(1, 2), masks[0].mT.roll(1, 1)]
    for one, other in itertools.combinations(masks, 2):
        assert_rate(one & other, 0.09)


def test_a_mask_ignores_other_rows_padding_and_folded_axes():
    alone = keys(7).mask(torch.empty(1, 3, 5, 5), 0.5)[0]
    assert keys(1, 7).mask(torch.empty(2, 3, 8, 8), 0.5)[1, :, :5, :5].equal(alone)
    assert keys(1, 7, tokens=5).mask(torch.empty(6, 5, 5), 0.5)[3:].equal(alone)
    positions = torch.tensor([[0, 0, 0, 0, 1, 2, 3, 4]])
    assert keys(7, tokens=8, positions=positions).mask(torch.empty(1, 3, 8, 8), 0.5)[0, :, 3:, 3:].equal(alone)
    flat = keys(1, 7, tokens=5).mask(torch.empty(10, 4), 0.5)
    assert flat[5:].equal(keys(7).mask(torch.empty(1, 5, 4), 0.5)[0])


@pytest.mark.parametrize("width", [1, 127, 4097])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_are_torch_s_given_the_mask(width, dtype):
    x = torch.linspace(1, 2, 2 * 9 * width, dtype=dtype).view(2, 9, width).requires_grad_()
    with KeyedDropout(keys(3, 4)):
        result = nn.Dropout(0.25)(x)
    kept = ~keys(3, 4, count=1).mask(x, 0.25)
    assert_close(result, x * kept / 0.75)
    assert_close(torch.autograd.grad(result.sum(), x)[0], kept.to(dtype) / 0.75)


def test_every_spelling_of_dropout_is_keyed_and_leaves_the_generator_alone():
    x, state = torch.ones(2, 50), torch.get_rng_state()

    def keyed(function, *arguments, **keywords):
        with KeyedDropout(keys(3, 4)):
            return function(*arguments, **keywords)

    expected, changed = keyed(functional.dropout, x, 0.5), x.clone()
    assert keyed(torch.dropout, x, 0.5, True).equal(expected)
    assert keyed(torch.dropout, x, p=0.5, train=True).equal(expected)
    assert keyed(nn.Dropout(inplace=True), changed) is changed and changed.equal(expected)
    assert keyed(functional.dropout, x, 0.5, False) is keyed(functional.dropout, x, 0.0) is x
    assert not keyed(functional.dropout, x, 1.0).any()
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("case", ["causal", "bool mask", "float mask", "grouped"])
def test_attention_is_torch_s_with_its_weights_dropped(case):
    torch.manual_seed(0)
    query, key = torch.randn(2, 4, 6, 8, requires_grad=True), torch.randn(2, 2 if case == "grouped" else 4, 6, 8)
    allowed = torch.ones(6, 6, dtype=torch.bool).tril(-1)  # The first token attends to nothing.
    options = {
        "causal": {"is_causal": True},
        "bool mask": {"attn_mask": allowed},
        "float mask": {"attn_mask": torch.randn(6, 6), "scale": 0.7},
        "grouped": {"enable_gqa": True},
    }[case]
    identity = torch.eye(6).expand(*key.shape[:2], 6, 6)
    weights = functional.scaled_dot_product_attention(query, key, identity, **options)
    expected = weights * ~keys(3, 4, count=1).mask(weights, 0.2) / 0.8
    with KeyedDropout(keys(3, 4)):
        actual = functional.scaled_dot_product_attention(query, key, identity, dropout_p=0.2, **options)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), query)[0] for each in (actual, expected)))


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_inside_torch_s_attention_module_is_keyed(need_weights):
    torch.manual_seed(0)
    module, x = nn.MultiheadAttention(8, 2, dropout=0.5, batch_first=True), torch.randn(3, 5, 8)

    def keyed(x, *seeds):
        with KeyedDropout(keys(*seeds)):
            return module(x, x, x, need_weights=need_weights)[0]

    assert_close(keyed(x, 1, 2, 3)[1:], keyed(x[1:], 2, 3))
    assert not torch.allclose(keyed(x, 1, 2, 3), keyed(x, 4, 5, 6))


def test_layer_drop_still_draws_evenly_but_not_from_the_generator():
    state = torch.get_rng_state()
    with KeyedDropout(keys(5)):
        draws = torch.stack([torch.rand([]) for _ in range(500)])
    assert_rate(draws < 0.3, 0.3)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("shape", [(), (3, 4, 4), (6, 4)])
def test_a_tensor_without_rows_is_refused(shape):
    with pytest.raises(RuntimeError, match="cannot be tied to the 2 rows"):
        keys(1, 2, tokens=5).mask(torch.empty(shape), 0.1)
