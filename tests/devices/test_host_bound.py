"""Calls whose micro-batches are so small that the stages' threads would only fight over the GIL."""

import threading
import time
from unittest import mock

import pytest
import torch

from shardpipe.engine.jobs.pipelined import PipelinedWork
from shardpipe.engine.runtime import gradients
from tests.oracle import assert_exact, make_batch, sharded_pair

SHORT, LONG = (4,) * 6, (128,) * 3
WIDE = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 128}


def retained(sharded, batch):
    """Whether the stages' backwards left their saved tensors to be freed afterwards."""
    with mock.patch.object(torch.autograd, "backward", wraps=torch.autograd.backward) as backward:
        sharded.forward_backward(**batch, micro_batch_size=1)
    sharded.zero_grad()
    (answer,) = {call.args[2] for call in backward.call_args_list}
    return answer


@pytest.mark.parametrize(("lengths", "config", "is_bound"), [(SHORT, {}, True), (LONG, WIDE, False)])
def test_only_tiny_forwards_take_turns_and_free_late(lengths, config, is_bound, monkeypatch, devices):
    monkeypatch.setattr(gradients, "has_compiled", lambda: False)  # Other tests compile.
    sharded, unsplit = sharded_pair("llama", devices[:2], config)
    batch, forward, inside, met = make_batch(lengths), PipelinedWork.forward, threading.Lock(), []

    def watched(*args):
        met.append(not (is_alone := inside.acquire(blocking=False)))
        time.sleep(0.05)
        result = forward(*args)
        if is_alone:
            inside.release()
        return result

    with mock.patch.object(PipelinedWork, "forward", watched), sharded.profile() as profile:
        assert retained(sharded, batch) == is_bound
    assert ("limited by the host" in str(profile)) == is_bound
    assert any(met) != is_bound
    assert_exact(sharded, unsplit, batch, micro_batch_size=1)


def test_a_compiled_block_frees_as_usual(devices):
    sharded, unsplit = sharded_pair("llama", ("cpu", devices[0]))
    sharded.model.layers[0].mlp.compile(backend="aot_eager")
    assert not retained(sharded, make_batch(SHORT))
    assert_exact(sharded, unsplit, make_batch(SHORT), micro_batch_size=1)


@pytest.mark.parametrize(("lengths", "config", "count"), [(SHORT, {}, 1), (LONG, WIDE, 2)])
def test_cpu_stages_that_the_host_limits_share_one_thread(lengths, config, count):
    (sharded, unsplit), forward, threads = sharded_pair("llama", config=config), PipelinedWork.forward, set()
    with mock.patch.object(
        PipelinedWork, "forward", lambda *args: threads.add(threading.get_ident()) or forward(*args)
    ):
        assert_exact(sharded, unsplit, make_batch(lengths), micro_batch_size=1)
    assert len(threads) == count
