"""The Triton kernel against its twin, on the CPU. Run with TRITON_INTERPRET=1, which Triton reads on import."""

import itertools
from unittest import mock

import torch
from torch.testing import assert_close

from shardpipe.kernels import cross_entropy
from shardpipe.kernels.self_check import checked_kernel, compare_with_twin
from shardpipe.kernels.triton_softmax_loss import BLOCK, softmax_loss_
from tests.kernels.heads import assert_near, full_logits_losses, gradients, random_head

CPU = torch.device("cpu")


def check_widths_and_options():
    for vocab, softcap, gradient in itertools.product([1, 127, 4097], [None, 9.0, 1e4], [True, False]):
        compare_with_twin(softmax_loss_, CPU, torch.float32, vocab=vocab, scale=0.7, softcap=softcap, gradient=gradient)


def check_that_it_passes_its_self_check():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert checked_kernel(CPU, dtype) is softmax_loss_


def check_banned_tokens_and_bad_targets():
    logits, losses = torch.zeros(3, BLOCK + 16)[:, : BLOCK + 2], torch.empty(3)
    logits[:, :BLOCK] = -torch.inf
    softmax_loss_(logits, torch.tensor([BLOCK, -1, BLOCK + 2]), losses, torch.ones(3), 1.0, None)
    assert_close(losses, torch.tensor([2, torch.nan, torch.nan]).log(), equal_nan=True)
    assert logits[0].tolist() == [0] * BLOCK + [-0.5, 0.5]


def check_through_autograd():
    hidden, weight, bias, targets = random_head(5, 127, 8)
    leaves, options = (hidden, weight, bias), {"bias": bias, "scale": 2, "softcap": 3}
    strided_targets = targets.repeat_interleave(2)[::2]
    with mock.patch.object(cross_entropy, "fastest_kernel", return_value=softmax_loss_):
        total, losses = cross_entropy.summed_linear_cross_entropy(hidden, weight, strided_targets, **options)
    expected = full_logits_losses(hidden, weight, targets, **options)
    assert_close(losses, expected)
    for _ in range(2):  # the second pass launches the kernel from backward
        assert_near(gradients(total / 3, leaves), gradients(expected.sum() / 3, leaves), 1e-5)


if __name__ == "__main__":
    check_widths_and_options()
    check_that_it_passes_its_self_check()
    check_banned_tokens_and_bad_targets()
    check_through_autograd()
