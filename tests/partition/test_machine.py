"""Plans for GPUs that differ, and for the host that drives them. Every time here is simulated."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from shardpipe import Plan, make_plan
from shardpipe.engine.ranks import weights
from shardpipe.partition.layout.schedule import one_f_one_b
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.planning import planner
from shardpipe.partition.planning.attention import Kernels
from shardpipe.partition.planning.machine import read_gpu
from shardpipe.partition.planning.plan import Step
from shardpipe.partition.planning.simulator import simulate
from shardpipe.partition.planning.sizing import Sizer
from shardpipe.partition.planning.timing import Times
from tests.gpus import A100, HALF_A100, RTX_3090, T4, pretend
from tests.partition.test_sizing import dense

GPUS = [f"cuda:{i}" for i in range(8)]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def llama(width, inner, blocks, heads, key_heads, **fields):
    sizes = {"num_hidden_layers": blocks, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    return LlamaConfig(hidden_size=width, intermediate_size=inner, **sizes, **{"dtype": "bfloat16"} | fields)


LLAMA_3B = llama(3072, 8192, 28, 24, 8, vocab_size=128_256, tie_word_embeddings=True)
LLAMA_135M = llama(576, 1536, 30, 9, 3)


def outline(config):
    with torch.device("meta"):
        return find_anatomy(AutoModelForCausalLM.from_config(config).eval().requires_grad_(False))


def plan_3b(**options):
    return make_plan(LLAMA_3B, **{"stages": GPUS[:2], "max_memory": "80GiB", "seq_len": 2048} | options)


def counts(plan):
    return [len(stage.blocks) for stage in plan.stages]


@pytest.mark.parametrize(("card", "teraflops", "gigabytes"), [(A100, 312, 1555), (T4, 65, 320), (RTX_3090, 71, 936)])
def test_the_rates_are_one_share_of_the_makers_peaks(monkeypatch, card, teraflops, gigabytes):
    pretend(monkeypatch, card)
    gpu = read_gpu(torch.device("cuda:0"))
    assert (gpu.half_flops, gpu.memory_bytes) == pytest.approx((0.7e12 * teraflops, 0.7e9 * gigabytes), rel=0.01)


@pytest.mark.parametrize("cards", [(A100, HALF_A100), (HALF_A100, A100)])
def test_a_device_half_as_fast_is_about_as_busy(monkeypatch, cards):
    pretend(monkeypatch, *cards)
    plan = plan_3b(batch_size=16)
    assert counts(plan)[cards.index(A100)] > 1.6 * counts(plan)[cards.index(HALF_A100)]
    assert abs(plan.stages[0].busy - plan.stages[1].busy) < 0.1
    assert (plan.notes, plan) == ((), plan_3b(batch_size=16))
    even = plan_3b(batch_size=16, stages=[("cuda:0", range(15)), ("cuda:1", range(15, 28))])
    assert abs(even.stages[0].busy - even.stages[1].busy) > 0.3


def test_bf16_before_sm80_is_planned_with_every_score_kept(monkeypatch):
    options = {"stages": [("cuda:0", range(15)), ("cuda:1", range(15, 28))], "micro_batch_size": 1}
    peaks = []
    for card in (A100, T4):
        pretend(monkeypatch, card, card)
        peaks.append(plan_3b(**options).stages[0].peak_bytes)
    scores = 2 * 15 * 24 * 2048**2 * 4  # Two rows in flight, in each block and head, in fp32.
    assert scores < peaks[1] - peaks[0] < 1.25 * scores


@pytest.mark.parametrize(
    ("kernels", "dtype", "key_heads", "sizes", "has_mask", "is_fused"),
    [
        (Kernels((8, 0)), BF16, 2, (64, 64), False, True),
        (Kernels((8, 0)), BF16, 4, (64, 64), True, True),
        (Kernels((8, 0)), BF16, 2, (64, 64), True, False),
        (Kernels((8, 0)), BF16, 4, (100, 100), False, True),
        (Kernels((8, 0)), BF16, 4, (100, 100), True, False),
        (Kernels((8, 0)), BF16, 4, (192, 128), False, True),
        (Kernels((8, 0)), BF16, 2, (512, 512), False, False),
        (Kernels((8, 0)), BF16, 2, (224, 224), False, True),
        (Kernels((8, 9)), BF16, 2, (224, 224), False, False),
        (Kernels((8, 0)), FP32, 4, (64, 64), False, True),
        (Kernels((8, 0)), FP32, 2, (64, 64), False, False),
        (Kernels((8, 0), BF16), FP32, 2, (64, 64), False, True),
        (Kernels((9, 0)), torch.float64, 4, (64, 64), False, False),
        (Kernels((7, 5)), BF16, 4, (64, 64), False, False),
        (Kernels((7, 5), BF16), FP32, 4, (64, 64), False, False),
        (Kernels((7, 5)), FP16, 4, (64, 64), False, True),
        (Kernels((7, 5)), FP16, 2, (64, 64), False, False),
    ],
)
def test_attention_is_fused_where_torch_has_a_kernel(kernels, dtype, key_heads, sizes, has_mask, is_fused):
    shapes = (4, sizes[0]), (key_heads, sizes[0]), (key_heads, sizes[1])
    inputs = [torch.empty(1, heads, 9, size, dtype=dtype, device="meta") for heads, size in shapes]
    assert kernels.can_fuse(*inputs, has_mask=has_mask) == is_fused


def test_a_plan_for_absent_devices_says_what_it_assumed(monkeypatch):
    assert "Assumed for cuda:0, cuda:1" in str(plan_3b())
    assert "compute capability 8.0, 300 TFLOP/s" in plan_3b().notes[0]
    pretend(monkeypatch, T4)
    (note,) = plan_3b().notes
    assert note.startswith("Assumed for cuda:1, whose") and "compute capability 7.5" in note


def test_a_plan_made_elsewhere_keeps_its_cuts_and_gets_this_machines_figures(monkeypatch, tmp_path):
    plan = plan_3b(micro_batch_size=1)
    plan.save(tmp_path / "plan.json")
    pretend(monkeypatch, T4, T4)
    monkeypatch.setattr(planner, "check_present", lambda _: None)
    monkeypatch.setattr(planner, "check_free", lambda *_: None)
    for given in (plan, Plan.load(tmp_path / "plan.json")):
        here = planner.plan_for(outline(LLAMA_3B), stages=given, max_memory=None, recompute=False, micro_batch_size=1)
        assert (here.placement, here.notes) == (plan.placement, ())
        assert here.stages[0].peak_bytes > 2 * plan.stages[0].peak_bytes


def plan_across(monkeypatch, config, grid, cards, step):
    """What rank 0 plans, while this machine's own GPUs say nothing of the other ranks'."""
    pretend(monkeypatch, *cards)
    told = json.loads(json.dumps([read_gpu(torch.device("cuda", i)) for i in range(len(cards))]))
    pretend(monkeypatch, cards[0])

    @contextmanager
    def together(doing):
        notes = SimpleNamespace()
        yield notes
        notes.everyone = told if doing == "describing devices" else [notes.mine] * len(cards)

    def load_model(_name, choose, **_options):
        choose(anatomy := outline(config))
        return anatomy.model

    monkeypatch.setattr(weights, "load_model", load_model)
    place = {"rank": 0, "stage": 0, "stages": len(grid[0]), "replicas": len(grid), "grid": grid}
    communicator = SimpleNamespace(together=together, device=torch.device("cuda:0"), **place)
    settings = {"stages": None, "max_memory": "30GiB", "recompute": False, "micro_batch_size": None, "step": step}
    return weights.load_stage(communicator, "name", {}, **settings)[1]


def test_across_ranks_a_stage_is_as_fast_as_its_slowest_replica(monkeypatch):
    plan = plan_across(monkeypatch, LLAMA_3B, [[0, 1], [2, 3]], [A100, A100, A100, HALF_A100], Step(16, 2048))
    pretend(monkeypatch, A100, HALF_A100)
    assert (counts(plan), plan.notes) == (counts(plan_3b(batch_size=16)), ())


def test_the_sizer_counts_by_the_plans_devices(monkeypatch):
    """Without fused attention, a row of 4,096 tokens fits only with recomputation."""
    for card, needs_recompute in ((A100, False), (T4, True)):
        plan = plan_across(monkeypatch, LLAMA_3B, [[0, 1]], [card, card], Step(1, 8))
        pretend(monkeypatch)
        layout = Sizer(outline(LLAMA_3B), plan).layout(dense(4, 4096), micro_batch_size=None, recompute=False)
        assert layout.recompute == needs_recompute


def test_one_process_takes_larger_micro_batches_than_ranks_do_to_hide_its_host(monkeypatch):
    across = plan_across(monkeypatch, LLAMA_135M, [list(range(8))], [A100] * 8, Step(512, 512))
    pretend(monkeypatch, *[A100] * 8)
    alone = make_plan(LLAMA_135M, stages=GPUS, max_memory="30GiB", batch_size=512, seq_len=512)
    assert 512 * 512 / alone.micro_batches > 2 * 4096 > 2 * 512 * 512 / across.micro_batches - 1
    assert max(stage.busy for stage in alone.stages) > 0.6


def simulated(micro_batches, host, device, **options):
    ones = np.zeros((3, micro_batches, 3))
    ones[:2, :, :2] = 1  # No head is lent.
    times = Times(max(host, device) * ones, host * ones, device * ones)
    return simulate(one_f_one_b(2, micro_batches), times, list(map(torch.device, GPUS[:2])), **options)


def test_stages_of_one_process_wait_for_each_others_host_work():
    """The host alone would need 8 x 3 seconds, and the GPUs alone 6 x 4."""
    assert simulated(2, host=3, device=4).seconds > 24
    assert simulated(2, host=3, device=4, is_one_process=False).seconds == 24
    assert simulated(2, host=0.5, device=4).seconds == 24


def test_a_gpu_that_waits_for_its_host_is_not_busy():
    assert simulated(8, host=2, device=1) == (64, (0.25, 0.25))
    assert simulated(8, host=2, device=1, is_one_process=False).seconds == 36
