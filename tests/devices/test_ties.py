"""An embedding and a head that are one weight, with the ends of the model on different devices."""

import pytest
import torch

from tests import virtual
from tests.cases import each_value
from tests.devices.pairs import PAIRS
from tests.meddling import at, fail
from tests.oracle import assert_close, assert_same_gradients, make_batch, rows_alone, sharded_pair, take_gradients


def gradients_of(model):
    return {name: weight.grad.cpu() for name, weight in model.named_parameters()}


@each_value(pair=PAIRS, is_connected=[False, True])
def test_three_clipped_adamw_steps(pair, is_connected):
    model, unsplit = sharded_pair("gpt2", pair, micro_batch_size=2)
    assert model.lm_head.weight is model.transformer.wte.weight
    # Adam's usual eps would blow the rounding in a gradient of zero up to a whole step.
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4) for each in (model, unsplit)]
    for step in range(3):
        batch = make_batch(seed=step)
        model(**batch).loss.backward() if is_connected else model.forward_backward(**batch)
        rows_alone(unsplit, **batch).loss.backward()
        assert_same_gradients(gradients_of(model), gradients_of(unsplit))
        norm = torch.nn.utils.clip_grad_norm_(unsplit.parameters(), 0.5)
        assert norm > 0.5
        assert_close(model.clip_grad_norm_(0.5), norm)
        assert_same_gradients(gradients_of(model), gradients_of(unsplit))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, weight in unsplit.named_parameters():
        assert_close(model.get_parameter(name), weight, name=name)


WRITES = {
    "in place": lambda model, new: model.lm_head.weight.copy_(new),
    "into .data": lambda model, new: model.lm_head.weight.data.copy_(new),
    "to .data": lambda model, new: setattr(model.lm_head.weight, "data", new.to(model.lm_head.weight.device)),
    "state dict": lambda model, new: model.load_state_dict({"transformer.wte.weight": new}, strict=False),
}


@torch.no_grad()
def test_a_replica_is_never_stale(pair):
    model, unsplit = sharded_pair("gpt2", pair)
    batch, hidden = make_batch((5,)), torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    readers = [
        lambda: (model(**batch).logits, rows_alone(unsplit, **batch).logits),
        lambda: (model.score(**batch).token_losses, rows_alone(unsplit, **batch).token_losses),
        lambda: (model(**batch, use_cache=True).logits, rows_alone(unsplit, **batch).logits),
        lambda: (model.module(batch["input_ids"]).logits, unsplit(batch["input_ids"]).logits),
        lambda: (model.unembed(hidden, norm=False), unsplit.lm_head(hidden)),
    ]
    for name, write in WRITES.items():
        for read in readers:
            new = unsplit.lm_head.weight.roll(1, 0)
            for each in (model, unsplit):
                write(each, new.clone())
            assert_close(*read(), name=name)


@pytest.mark.virtual
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("method", ["forward_backward", "score", "__call__"])
def test_both_devices_compute_while_the_replica_is_copied(trained, method):
    model, unsplit = sharded_pair("gpt2", ["vgpu:1", "vgpu:2"])
    weight, batch = model.lm_head.weight.requires_grad_(trained), make_batch()
    model.score(**batch)  # The probes.
    with virtual.record() as log:
        result = getattr(model, method)(**batch, micro_batch_size=5)
    assert_close(result.loss, rows_alone(unsplit, **batch).loss)
    (copy,) = log.of("copy", source="vgpu:1", device="vgpu:2", nbytes=weight.nbytes)
    for device, side in (("vgpu:1", copy.source_stream), ("vgpu:2", copy.stream)):
        wait = log.of("wait", device=device, stream=0, source=device, source_stream=side)[0]
        meanwhile = virtual.Log(log[log.index(copy) : log.index(wait)])
        assert len(meanwhile.of("op", device=device, name="aten::addmm")) == 8  # Four in each of its two blocks.
    assert log.of("copy", stream=copy.stream) == [copy]  # No activation queues behind it.


@pytest.mark.virtual
def test_a_write_after_a_call_that_never_reached_the_head_does_not_race_with_the_copy():
    model, _ = sharded_pair("gpt2", ["vgpu:1", "vgpu:2"])
    with at(model.stages[0], "F", 0, fail), pytest.raises(ZeroDivisionError):
        model.forward_backward(**make_batch())
    model.lm_head.weight.data.zero_()
    assert not virtual.take_races()


def test_a_tensor_hook_sees_the_gradient_of_both_ends(pair):
    model, unsplit = sharded_pair("gpt2", pair, micro_batch_size=2)
    for each in (model, unsplit):
        each.lm_head.weight.register_hook(lambda grad: torch.cat([0 * grad[:100], 2 * grad[100:]]))
    rows_alone(unsplit, **make_batch()).loss.backward()
    expected = take_gradients(unsplit)
    model.forward_backward(**make_batch())
    assert_same_gradients(take_gradients(model), expected)
    model(**make_batch(), return_logits=False).loss.backward()
    assert_same_gradients(take_gradients(model), expected)


def test_two_graphs_may_be_alive_at_once(pair):
    model, unsplit = sharded_pair("gpt2", pair)
    batches = [make_batch((5, 3), seed=seed) for seed in range(2)]
    sum(model(**batch).loss for batch in batches).backward()
    sum(rows_alone(unsplit, **batch).loss for batch in batches).backward()
    assert_same_gradients(take_gradients(model), take_gradients(unsplit))
