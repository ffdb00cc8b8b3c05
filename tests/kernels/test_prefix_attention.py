"""The kernel that reads a prefix in place, against its twin."""

import pytest
import torch
from torch.nn import functional

from shardpipe.kernels.prefix_attention import joined, plain_prefix_attention, prefix_attention
from tests.oracle import assert_close

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 3e-2}
# Each earlier part's lines and tokens; the own lines and tokens; the window.
CASES = [
    ([(1, 37)], (3, 13), None),
    ([(1, 1)], (2, 1), None),
    ([(1, 127), (1, 5), (1, 33)], (1, 129), None),
    ([(1, 7), (3, 9)], (3, 5), None),
    ([], (2, 31), 7),
    ([], (2, 5), 1),
    ([(1, 3)], (3, 21), 8),
    ([(1, 23), (1, 6)], (3, 11), 17),
    ([(1, 29), (2, 3)], (2, 19), 5),
]


def make_inputs(earlier, own, dtype, device="cpu", size=16):
    """A query with four heads, and keys and values with two. Tokens come before heads in memory, as in models."""
    generator = torch.Generator().manual_seed(0)

    def draw(lines, tokens, heads):
        x = torch.randn(lines, tokens, heads, size, generator=generator).to(device, dtype)
        return x.transpose(1, 2).requires_grad_()

    return draw(*own, 4), *([draw(*shape, 2) for shape in (*earlier, own)] for _ in range(2))


def with_gradients(attention, query, keys, values, window):
    out, inputs = attention(query, keys, values, window, 0.3), [query, *keys, *values]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, inputs, upstream, materialize_grads=True)


def assert_matches_twin(earlier, own, window, dtype, device="cpu"):
    query, keys, values = make_inputs(earlier, own, dtype, device)
    precise = [[x.detach().cpu().double().requires_grad_() for x in each] for each in ([query], keys, values)]
    expected = with_gradients(plain_prefix_attention, precise[0][0], *precise[1:], window)
    scale = max(float(x.detach().abs().max()) for x in expected)
    for actual, wanted in zip(with_gradients(prefix_attention, query, keys, values, window), expected, strict=True):
        assert_close(actual, wanted, TOLERANCES[dtype], scale=scale)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_it_matches_its_twin(dtype):
    for case in CASES:
        assert_matches_twin(*case, dtype)


def test_the_twin_is_torchs_attention_under_a_mask():
    query, keys, values = make_inputs([(1, 9)], (2, 6), torch.float64)
    mask = torch.ones(6, 15, dtype=torch.bool).tril(9).triu(9 - 4 + 1)
    key, value = (joined(x[:-1], x[-1]) for x in (keys, values))
    expected = functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    assert_close(plain_prefix_attention(query, keys, values, 4, 0.3), expected, 1e-12)


def test_it_saves_only_its_arguments_its_result_and_a_number_for_each_query():
    (query, keys, values), saved = make_inputs([(1, 64), (1, 32)], (8, 16), torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = prefix_attention(query, keys, values, 40, 0.3)
    assert sum(x.nbytes for x in saved) == sum(x.nbytes for x in (query, *keys, *values, out, out[..., 0]))


def test_it_has_second_derivatives():
    query, keys, values = make_inputs([(1, 3)], (2, 3), torch.float64, size=2)
    assert torch.autograd.gradgradcheck(
        lambda query, *x: prefix_attention(query, x[:2], x[2:], 4, 0.3), (query, *keys, *values), fast_mode=True
    )


def test_cudas_operators_are_called_as_their_schemas_ask():
    """On fake tensors, which check arguments and shapes but run no kernel."""
    from torch._subclasses import FakeTensorMode

    from shardpipe.compat.attention import flash_backward, flash_forward

    with FakeTensorMode():
        query, key = (torch.empty(2, heads, 5, 16, device="cuda", dtype=torch.bfloat16) for heads in (4, 2))
        out, lse, state = flash_forward(query, key, key, True, 0.3)
        grads = flash_backward((out, query, out, lse), key, key, True, 0.3, state)
    assert [x.shape for x in (out, lse, *grads)] == [query.shape, query.shape[:3], query.shape, key.shape, key.shape]
