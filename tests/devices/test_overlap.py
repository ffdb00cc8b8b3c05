"""Stages work at the same time, shown by a barrier that all must reach at once, and none waits for its device."""

import threading
from contextlib import ExitStack

import pytest
import torch

from shardpipe import FastPaths
from tests import virtual
from tests.cases import each_value
from tests.meddling import PATIENCE, at
from tests.oracle import cut, make_batch, make_prompt, sharded_pair

CALLS = {
    "forward_backward": lambda model, batch: model.forward_backward(**batch),
    "with logits": lambda model, batch: model(**batch).loss.backward(),
    "fused": lambda model, batch: model(**batch, return_logits=False).loss.backward(),
}


def separate_stages(devices):
    names = list(dict.fromkeys(devices))
    names += ["cpu"] * (len(names) == 1)
    return cut(names, *range(1, len(names)))


def meet(model, kind, call, batch, patience=PATIENCE):
    """Each stage waits inside the micro-batch that it would have in a full pipeline."""
    count, threads = len(model.stages), set()
    barrier = threading.Barrier(count, timeout=patience)

    def arrive():
        barrier.wait()
        threads.add(threading.get_ident())

    with ExitStack() as stack:
        for i, stage in enumerate(model.stages):
            stack.enter_context(at(stage, kind, count - 1 - i if kind == "F" else i, arrive))
        CALLS[call](model, {**batch, "micro_batch_size": 1})
    return threads


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", ["F", "B"])
def test_all_stages_work_at_once(devices, kind, call):
    model, _ = sharded_pair("gpt2", separate_stages(devices))
    assert len(meet(model, kind, call, make_batch())) == len(model.stages)


@pytest.mark.parametrize("kind", ["F", "B"])
def test_forward_backward_overlaps_on_any_pair_with_a_shared_prompt(pair, kind):
    model, unsplit = sharded_pair("llama", pair)
    batch = {**make_batch(), "prompt_embeds": make_prompt(unsplit)}
    assert len(meet(model.requires_grad_(False), kind, "forward_backward", batch)) == 2


def test_the_barrier_breaks_without_overlap(devices):
    model, _ = sharded_pair("gpt2", devices[:2], fast_paths=FastPaths(overlap=False))
    with pytest.raises(threading.BrokenBarrierError):
        meet(model, "F", "forward_backward", make_batch(), patience=0.2)


@pytest.mark.virtual
@each_value(model_type=["gpt2", "llama", "gemma2", "gpt2"], training=[False, True])
def test_the_batch_is_read_once_and_then_the_host_never_waits(model_type, training):
    model, unsplit = sharded_pair(model_type, ["vgpu:2", "vgpu:0", "vgpu:1"], recompute=training)
    batch = {name: x.to("vgpu:1") for name, x in make_batch(side="left").items()}
    batch |= {"prompt_embeds": make_prompt(unsplit).detach().to("vgpu:0").requires_grad_(), "micro_batch_size": 2}
    model.train(training).score(**batch)  # Probes wait, once.
    for call in (*CALLS.values(), lambda model, batch: model.score(**batch)):
        with virtual.record() as log:
            call(model, batch)
        start = next(i for i, record in enumerate(log) if record.thread != threading.get_ident())
        assert [record.kind for record in log[:start]].count("host_sync") == 3  # Ids, mask and labels.
        assert not virtual.Log(log[start:]).of("host_sync")


def test_stages_use_the_caller_s_streams(devices):
    model, _ = sharded_pair("gpt2", devices[:2])
    seen = []
    model.stages[1].register_forward_hook(lambda *_: seen.append(torch.accelerator.current_stream(devices[1])))
    own, default = torch.Stream(devices[1]), torch.accelerator.current_stream(devices[1])
    own.wait_stream(default)
    with own:
        model.score(**make_batch(), micro_batch_size=5)
    model.score(**make_batch(), micro_batch_size=5)
    assert seen == [own, default]


def test_a_profile_reads_the_devices_own_clocks(pair):
    model, _ = sharded_pair("gpt2", pair)
    with model.profile() as profile:
        model.forward_backward(**make_batch(), micro_batch_size=2)
    assert [str(span.action) for span in profile.timeline[0]] == ["F0", "F1", "B0", "F2", "B1", "B2"]
    assert all(0 <= span.start < span.stop <= profile.seconds for line in profile.timeline for span in line)
    assert all(0 < share <= 1 for share in profile.busy)
