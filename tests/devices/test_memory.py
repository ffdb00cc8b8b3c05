"""Memory stays flat over steps and over micro-batches, and `memory_stats` reports it."""

import threading

import pytest
import torch

from benchmarks.growth import Run
from shardpipe import ShardedModel
from tests import virtual
from tests.meddling import no_cycle_collector
from tests.oracle import cut, make_batch, sharded_pair
from tests.tiny_models import HIDDEN, tiny_model


@pytest.fixture(autouse=True)
def steady_memory():
    """Garbage from earlier tests must not be freed while this one counts bytes."""
    with no_cycle_collector():
        yield


def separate(devices, stage):
    """Two devices, of which that of `stage` is an accelerator that the other stage does not use."""
    return list(devices[:2]) if devices[0] != devices[1] else [devices[0] if i == stage else "cpu" for i in range(2)]


def activation_peak(model, device, rows, tokens=48, **options):
    """The most that a step adds to the weights, the gradients that are there already, and cuBLAS's workspaces."""
    model.forward_backward(**make_batch((4, 4)), micro_batch_size=1)
    before = model.memory_stats()[device]["current_bytes"]
    torch.accelerator.reset_peak_memory_stats(device)
    model.forward_backward(**make_batch((tokens,) * rows, labelled=1), **options)
    return model.memory_stats()[device]["peak_bytes"] - before


def thin_training(module):
    """Backward runs through every block, but gradients take next to no memory."""
    module.requires_grad_(False).model.layers[0].input_layernorm.requires_grad_()
    return module


@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_s_peak_is_flat_from_4_to_32_micro_batches(devices, stage):
    names = separate(devices, stage)
    model = ShardedModel(thin_training(tiny_model("llama")), stages=cut(names, 2), micro_batch_size=1)
    two, few, many = (activation_peak(model, names[stage], rows) for rows in (2, 4, 32))
    assert 48 * HIDDEN * 4 * 10 < many < 1.1 * min(two, few)


def test_live_logits_are_bounded_with_a_loss_fn(devices):
    names = separate(devices, 1)
    model = ShardedModel(thin_training(tiny_model("llama", vocab_size=4096)), stages=cut(names, 3), micro_batch_size=1)

    def loss_fn(out, _rows):
        return out.logits.logsumexp(-1).sum(1)

    few, many = (activation_peak(model, names[1], rows, 16, loss_fn=loss_fn) for rows in (2, 32))
    assert 16 * 4096 * 4 < many < 1.1 * few


@pytest.mark.parametrize("stage", [0, 1])
def test_recompute_at_least_halves_the_peak_of_twelve_blocks(devices, stage):
    names, module = separate(devices, stage), thin_training(tiny_model("llama", num_hidden_layers=12))
    model = ShardedModel(module, stages=cut(names, 6, blocks=12), micro_batch_size=2)
    plain = activation_peak(model, names[stage], rows=4)
    model.recompute = True
    assert activation_peak(model, names[stage], rows=4) < plain / 2


@pytest.mark.virtual
def test_the_head_s_device_needs_no_room_for_a_batch_of_logits():
    rows, tokens, vocab = 16, 64, 8192
    model = ShardedModel(thin_training(tiny_model("llama", vocab_size=vocab)), stages=cut(["vgpu:0", "vgpu:1"], 3))
    assert activation_peak(model, "vgpu:1", rows, tokens, micro_batch_size=2) < rows * tokens * vocab * 4 / 4


def test_nothing_grows_while_a_projector_and_new_rows_train(devices):
    run = Run(list(devices[:2]), longest=40)
    run.train(4)
    before = run.reading()
    run.train(40)
    after = run.reading()
    assert (after.device_bytes, after.tensors) == (before.device_bytes, before.tensors)
    assert run.only_new_rows_moved()


@pytest.mark.virtual
def test_rows_of_every_length_need_few_sizes_of_buffer():
    """Within an octave of lengths, and whatever the number of labels, a stage makes few sizes of large buffer."""
    module = thin_training(tiny_model("llama", num_hidden_layers=2, vocab_size=512, max_position_embeddings=256))
    model = ShardedModel(module, stages=["vgpu:0", "vgpu:1"], micro_batch_size=1)

    def sizes(lengths):
        with virtual.record() as log:
            for length in lengths:
                model.forward_backward(**make_batch((length,), seed=length))
        on_stages = (each for each in log.of("allocation") if each.thread != threading.get_ident())
        return {(each.device, each.nbytes) for each in on_stages if each.nbytes >= 32 * HIDDEN * 4}

    one, all_64 = sizes([100]), sizes(range(66, 130))
    assert len(all_64) <= 9 * len(one)


def test_memory_stats_follow_a_step(pair):
    model, _ = sharded_pair("llama", pair)
    before = model.memory_stats()
    output = model(**make_batch())
    during = model.memory_stats()
    assert set(during) == set(pair)
    for device in set(pair) - {"cpu"}:
        assert during[device]["current_bytes"] == torch.accelerator.memory_allocated(device)
        assert 0 < before[device]["current_bytes"] < during[device]["current_bytes"] <= during[device]["peak_bytes"]
    assert "cpu" not in pair or output.logits.nbytes < during["cpu"]["current_bytes"] <= during["cpu"]["peak_bytes"]
