"""Transforms pass through the moves between devices, and through a tied head's replica."""

import pytest
import torch
from torch.autograd import forward_ad

from shardpipe import transfer
from tests.oracle import assert_close, make_batch, make_prompt, rows_alone, sharded_pair
from tests.transformed import assert_transform_matches


@pytest.mark.parametrize("name", ["grad", "vmap", "vmap of grad"])
def test_a_transform_crosses_devices(devices, name):
    assert_transform_matches(name, *sharded_pair("gpt2", devices[:2], {"attn_implementation": "eager"}))


def test_a_tangent_crosses_devices(devices):
    """Only the move: the virtual devices lack the zero tensors that a model's forward-mode AD needs."""
    x = torch.arange(3.0)
    with forward_ad.dual_level():
        moved = transfer(transfer(forward_ad.make_dual(x, -x), devices[0]), devices[1])
        assert_close(forward_ad.unpack_dual(moved).tangent, -x)


def test_a_batched_backward_crosses_devices(devices):
    sharded, unsplit = sharded_pair("gpt2", devices[:2], {"attn_implementation": "eager"})
    batch = make_batch((5, 3)) | {"prompt_embeds": make_prompt(unsplit)}
    actual, expected = (
        torch.autograd.grad(out.row_losses.cpu(), batch["prompt_embeds"], torch.eye(2), is_grads_batched=True)[0]
        for out in (sharded(**batch), rows_alone(unsplit, **batch))
    )
    assert_close(actual, expected)


def test_a_model_on_two_devices_cannot_be_moved_to_one_of_them(devices):
    on_one, on_two = (sharded_pair("gpt2", stages)[0] for stages in ([devices[1]] * 2, [devices[1], "cpu"]))
    assert on_one.to(on_one.device) is on_one
    with pytest.raises(RuntimeError, match="placed already"):
        on_two.to(on_two.device)
