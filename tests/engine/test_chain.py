"""Hand-built stages."""

import pytest
import torch
from torch import nn

from shardpipe import DirectPathWarning, ShardedModel
from tests.chains import (
    WIDTH,
    Fork,
    Join,
    assert_like_sequential,
    assert_masks_ignore_the_split,
    awkward_modules,
    chained,
    row_loss,
    rows,
)
from tests.oracle import assert_close, assert_same_gradients, take_gradients

CPUS = ["cpu"] * 4


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("micro_batch_size", [None, 3, 7])
def test_tuples_and_in_place_starts(micro_batch_size, recompute):
    modules = awkward_modules()
    assert_like_sequential(chained(CPUS, modules, micro_batch_size=micro_batch_size, recompute=recompute), modules)


def test_a_tuple_goes_in_and_comes_out_and_the_caller_s_is_left_alone():
    modules = [Join(0.0), Fork()]
    given = tuple(x.detach() for x in Fork()(rows().detach()))
    copies = tuple(x.clone() for x in given)
    result = chained(CPUS[:2], modules)(given)
    assert all(map(torch.equal, given, copies))
    for actual, expected in zip(result, nn.Sequential(*modules)(copies), strict=True):
        assert_close(actual, expected)
        assert (actual.dtype, actual.requires_grad) == (expected.dtype, expected.requires_grad)


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_masks_ignore_the_split(recompute):
    assert_masks_ignore_the_split(CPUS, micro_batch_size=2, recompute=recompute)


def test_return_dict_changes_nothing():
    model, x = chained(CPUS[:2], [Fork(), Join(0.0)]), rows()
    assert torch.equal(model(x, return_dict=False), model(x))


def test_functional_dropout_is_keyed_by_manual_seed_alone():
    model, x = chained(CPUS[:2], [Fork(), Join(0.5)]), rows()
    torch.manual_seed(1)
    whole = model(x)
    torch.manual_seed(1)
    assert_close(torch.cat([model(row[None]) for row in x]), whole)
    assert not torch.allclose(model(x), whole)


def test_without_dropout_the_generator_stays_where_it_was():
    model = chained(CPUS, awkward_modules())
    state = torch.get_rng_state()
    model.forward_backward(rows(), loss_fn=row_loss)
    assert torch.get_rng_state().equal(state)


def test_a_non_leaf_input_and_a_tensor_in_loss_fn_get_their_gradients():
    modules, x, gain = awkward_modules(), rows(), torch.full((WIDTH,), 0.5, requires_grad=True)
    model, whole = chained(CPUS, modules), nn.Sequential(*modules)
    row_loss(whole(x.exp()) * gain, torch.arange(7)).mean().backward()
    expected = take_gradients(whole, x=x, gain=gain)
    model.forward_backward(x.exp(), loss_fn=lambda out, indices: row_loss(out * gain, indices))
    assert_same_gradients(take_gradients(model, x=x, gain=gain), expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_batch_norm_in_train_mode_sees_the_whole_batch_once(recompute):
    modules, x = [nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.BatchNorm1d(5), nn.Tanh())], rows()
    model, whole = chained(CPUS[:2], modules, recompute=recompute), nn.Sequential(*modules)
    with pytest.warns(DirectPathWarning, match="batch norm"):
        result = model.forward_backward(x, loss_fn=row_loss)
    assert_close(result.row_losses, row_loss(whole(x), torch.arange(7)))
    for actual, expected in zip(model.buffers(), whole.buffers(), strict=True):
        assert_close(actual, expected)


def test_a_draw_that_recompute_cannot_repeat_is_refused():
    model = chained(CPUS[:2], [nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.RReLU(), nn.Tanh())], recompute=True)
    with pytest.raises(RuntimeError, match=r"draws random numbers.*recompute=False"):
        model.forward_backward(rows(), loss_fn=row_loss)


@pytest.mark.parametrize(
    ("last", "call", "error", "message"),
    [
        (nn.Identity(), lambda model: model.forward_backward(rows()), ValueError, "pass a `loss_fn`"),
        (nn.Identity(), lambda model: model(rows(), labels=torch.ones(7)), TypeError, "no `labels`"),
        (nn.Identity(), lambda model: model([rows()]), TypeError, "the input is list"),
        (nn.Identity(), lambda model: model((rows(2), rows(3))), ValueError, "same rows on axis 0"),
        (nn.Identity(), lambda model: model(rows(0)), ValueError, "same rows on axis 0"),
        (nn.Flatten(0, 1), lambda model: model(rows()), ValueError, "output of stage 1"),
        (nn.Identity(), lambda model: model.score(rows(), loss_fn=lambda x, _: x.sum()), ValueError, "one loss a row"),
        (nn.Identity(), lambda model: model.generate(rows()), TypeError, "hand-built"),
    ],
)
def test_mistakes_are_named(last, call, error, message):
    with pytest.raises(error, match=message):
        call(chained(CPUS[:2], [nn.Linear(WIDTH, WIDTH), last]))


def test_stages_must_be_separate_modules():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="two stages"):
        ShardedModel(stages=[("cpu", layer), ("cpu", layer)])
    with pytest.raises(ValueError, match=r"\(device, module\)"):
        ShardedModel(stages=["cpu", "cpu"])
