import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from shardpipe.kernels.cross_entropy import linear_cross_entropy, summed_linear_cross_entropy
from tests.kernels.heads import assert_near, full_logits_losses, gradients, random_head

OPTIONS = [{}, {"scale": 0.3}, {"scale": 1.7, "softcap": 2.0}]


def summed(*args, **options):
    return summed_linear_cross_entropy(*args, **options)[0]


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("tokens", "vocab", "width"), [(5, 1, 3), (1, 127, 1), (9, 127, 4097), (1031, 4097, 5)])
def test_losses_and_gradients_match_full_logits(tokens, vocab, width, options):
    hidden, weight, bias, targets = random_head(tokens, vocab, width)
    leaves, upstream = (hidden, weight, bias), torch.randn(tokens)
    expected = full_logits_losses(hidden, weight, targets, bias=bias, **options)

    losses = linear_cross_entropy(hidden, weight, targets, bias=bias, **options)
    assert_close(losses, expected)
    assert_near(gradients(losses, leaves, upstream), gradients(expected, leaves, upstream), 1e-5)

    total, terms = summed_linear_cross_entropy(hidden, weight, targets, bias=bias, **options)
    assert_close((total, terms), (expected.sum(), expected))
    assert not terms.requires_grad
    for _ in range(2):  # the second pass finds the gradients of the first given away
        assert_near(gradients(total * 0.37, leaves), gradients(expected.sum() * 0.37, leaves), 1e-5)


@pytest.mark.parametrize("loss", [linear_cross_entropy, summed])
@pytest.mark.parametrize("trained", [0, 1, 2])
def test_any_one_input_can_be_trained(loss, trained):
    *leaves, targets = random_head(7, 11, 4)
    hidden, weight, bias = (leaf.requires_grad_(index == trained) for index, leaf in enumerate(leaves))
    seen = []
    leaves[trained].register_hook(seen.append)
    loss(hidden, weight, targets, bias=bias).sum().backward()
    full_logits_losses(hidden, weight, targets, bias=bias).sum().backward()
    assert_close(*seen)


@pytest.mark.parametrize("loss", [linear_cross_entropy, summed])
def test_twice_differentiable_with_a_tied_weight(loss):
    _, weight, bias, targets = random_head(4, 5, 3, torch.float64)

    def tied(weight, bias, loss=loss):
        return loss(weight[:4].sin(), weight, targets, bias=bias, scale=0.7, softcap=2.0)

    # A second backward makes the head's gradients again, scaling before the product rather than after it.
    assert torch.autograd.gradcheck(tied, (weight, bias), nondet_tol=1e-14)
    assert torch.autograd.gradgradcheck(tied, (weight, bias))
    found = torch.autograd.grad(tied(weight, bias).sum(), weight, create_graph=True)
    assert_close(found, torch.autograd.grad(tied(weight, bias, full_logits_losses).sum(), weight))


@pytest.mark.parametrize(
    ("loss", "trained", "in_forward", "in_all"),
    [(linear_cross_entropy, False, 2, 2), (summed, False, 2, 2), (summed, True, 3, 3)],
)
def test_number_of_matrix_products(loss, trained, in_forward, in_all):
    hidden, weight, _, targets = random_head(7, 11, 4)
    weight.requires_grad_(trained)
    with Products() as products:
        result = loss(hidden, weight, targets)
        assert products.count == in_forward
        result.sum().backward()
    assert products.count == in_all


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_product_without_gradients(mode):
    hidden, weight, bias, targets = random_head(7, 11, 4)
    with mode(), Products() as products:
        total, _ = summed_linear_cross_entropy(hidden, weight, targets, bias=bias)
    assert products.count == 1
    assert_close(total, full_logits_losses(hidden, weight, targets, bias=bias).sum())


@pytest.mark.parametrize("loss", [linear_cross_entropy, summed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_no_tokens_give_zero_gradients(loss, dtype):
    hidden, weight, bias, targets = random_head(0, 11, 4, dtype)
    total = loss(hidden, weight, targets, bias=bias).sum()
    assert total == 0
    assert_close(gradients(total, (hidden, weight, bias)), [torch.zeros_like(x) for x in (hidden, weight, bias)])


@pytest.mark.parametrize("loss", [linear_cross_entropy, summed])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_multiplies_in_that_dtype(dtype, autocast, loss):
    hidden, weight, bias, targets = random_head(70, 4097, 8, torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        total = loss(hidden, weight, targets, bias=bias, softcap=5.0).sum()
        expected = full_logits_losses(hidden, weight, targets, bias=bias, softcap=5.0).sum()
    assert_close(total, expected)
    leaves = (hidden, weight, bias)
    assert_near(gradients(total, leaves), gradients(expected, leaves), 2 * torch.finfo(dtype).eps)


def test_fp16_keeps_probabilities_that_only_a_loss_scale_makes_visible():
    # 4,096 rivals, each of probability 2e-8, which fp16 rounds to zero. They alone pull on the second feature.
    weight = torch.tensor([[17.75, 0.0]] + [[0.0, 1.0]] * 4096, dtype=torch.float16, requires_grad=True)
    hidden = torch.tensor([[1.0, 0.0]], dtype=torch.float16, requires_grad=True)
    targets, leaves = torch.tensor([0]), (hidden, weight)
    found = gradients(summed(hidden, weight, targets) * 65536, leaves)
    expected = gradients(F.cross_entropy(hidden.double() @ weight.double().T, targets) * 65536, leaves)
    assert_close(found[0][:, 1], expected[0][:, 1], rtol=0.01, atol=0)
    assert_close(found[1][1:], expected[1][1:], rtol=0.01, atol=0)


def test_fp16_head_gradient_of_a_mean_does_not_overflow():
    hidden = torch.full((512, 2), 300.0, dtype=torch.float16)
    weight = torch.zeros(3, 2, dtype=torch.float16, requires_grad=True)
    targets = torch.zeros(512, dtype=torch.int64)
    expected = gradients(full_logits_losses(hidden, weight, targets).mean(), [weight])
    assert_close(gradients(summed(hidden, weight, targets) / 512, [weight]), expected)


@pytest.mark.parametrize("tokens", [1, 3, 4])
def test_a_few_tokens_lose_no_digits_in_the_sum_over_a_large_vocabulary(tokens):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(tokens, 64), 0.3 * torch.randn(50257, 64) + 0.1, torch.arange(tokens)
    actual, expected = hidden.clone().requires_grad_(), hidden.double().requires_grad_()
    linear_cross_entropy(actual, weight, targets).sum().backward()
    F.cross_entropy(expected @ weight.double().T, targets, reduction="sum").backward()
    assert_close(actual.grad.double(), expected.grad, rtol=0, atol=6e-6)


def test_wrong_shapes_are_named():
    hidden, weight, _, targets = random_head(7, 11, 4)
    with pytest.raises(ValueError, match=r"got \[7, 4\], \[11, 4\] and \[6\]"):
        linear_cross_entropy(hidden, weight, targets[1:])
