"""Hand-built stages that do the awkward things, and their check against the same modules in one `nn.Sequential`."""

import copy

import torch
from torch import nn

from shardpipe import ShardedModel
from tests.oracle import assert_close, assert_same_gradients, take_gradients

WIDTH = 8


class Fork(nn.Module):
    """Starts in place, and passes on two floats, an integer tensor and one that nothing uses."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x.mul_(2).relu_()
        return self.left(x), self.right(x).tanh(), (x > 0).long(), x.sum(-1)


class Join(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.mix, self.rate = nn.Linear(WIDTH, WIDTH), rate

    def forward(self, inputs):
        left, right, signs, _ = inputs
        return self.mix(nn.functional.dropout(left.mul_(3) * right, self.rate, self.training) + signs)


def awkward_modules(rate=0.0):
    torch.manual_seed(0)
    attention = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=rate, batch_first=True)
    return [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(rate)), Fork(), Join(rate), attention]


def chained(devices, modules, **options):
    return ShardedModel(stages=list(zip(devices, copy.deepcopy(modules), strict=True)), **options)


def rows(count=7):
    return torch.randn(count, 5, WIDTH, generator=torch.Generator().manual_seed(1)).requires_grad_()


def row_loss(out, indices):
    return (out * torch.arange(WIDTH, device=out.device)).sin().sum((1, 2)) * (1 + indices.to(out.device))


def results_of(model, x, **options):
    """The row losses and gradients of `forward_backward`, after checking that the other two calls agree."""
    losses = model.forward_backward(x, loss_fn=row_loss, **options).row_losses
    gradients = take_gradients(model, x=x)
    assert_close(model.score(x, loss_fn=row_loss, **options).row_losses, losses, 1e-5)
    row_loss(model(x, **options), torch.arange(len(x))).mean().backward()
    assert_same_gradients(take_gradients(model, x=x), gradients)
    return losses, gradients


def assert_like_sequential(model, modules):
    x, whole = rows(), nn.Sequential(*modules)
    expected = row_loss(whole(x), torch.arange(len(x)))
    expected.mean().backward()
    expected_gradients = take_gradients(whole, x=x)
    losses, gradients = results_of(model, x)
    assert_close(losses, expected)
    assert_same_gradients(gradients, expected_gradients)


def assert_masks_ignore_the_split(devices, **options):
    modules, x, seeds = awkward_modules(0.3), rows(), torch.arange(7)
    one_stage = chained(["cpu"], [nn.Sequential(*modules)], micro_batch_size=7)
    expected, expected_gradients = results_of(one_stage, x, row_seeds=seeds)
    losses, gradients = results_of(chained(devices, modules, **options), x, row_seeds=seeds)
    assert_close(losses, expected, 1e-5)
    assert_same_gradients(gradients, {name.removeprefix("0."): grad for name, grad in expected_gradients.items()})
    assert not torch.allclose(one_stage.score(x, loss_fn=row_loss, row_seeds=seeds + 1).row_losses, expected)
