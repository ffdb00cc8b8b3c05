"""Frozen blocks visit their device: exact, inside the budget, and twice a step however many micro-batches it has."""

import copy
import random
from contextlib import ExitStack
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from shardpipe import ShardedModel, SlowPathWarning, make_plan
from shardpipe.engine import assembly
from shardpipe.engine.runtime import uploads
from tests import virtual
from tests.forests import distinct_tokens, grown_rows, padded
from tests.meddling import no_cycle_collector
from tests.offloaded import deep_model, from_disk, offloaded, weight_bytes
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone
from tests.quantizing import checkpoint

SHARES = {1: 0.35, 2: 0.30}


@pytest.fixture(autouse=True)
def steady_memory():
    with no_cycle_collector():
        yield


def step_of(unsplit, rows=16, tokens=12):
    return make_batch((tokens,) * rows) | {"prompt_embeds": make_prompt(unsplit)}


def measured(sharded, call, is_bounded=True):
    """The log of a call, in which a device raises if it passes its budget. Also the weights' uploads."""
    with ExitStack() as stack:
        for stage in sharded.plan.stages if is_bounded else ():
            others = torch.accelerator.memory_allocated(stage.device) - stage.weight_bytes
            stack.enter_context(virtual.capacity(stage.device, others + stage.budget_bytes))
        log = stack.enter_context(virtual.record())
        call()
    return log, [copy for copy in log.of("copy", source="cpu") if copy.nbytes >= 2**13]


@pytest.mark.virtual
@pytest.mark.parametrize(("count", "where"), [(1, "cpu"), (2, "cpu"), (1, "disk")])
def test_sixteen_micro_batches_pass_a_block_in_one_load(devices, tmp_path, count, where):
    unsplit, options = deep_model(), {"micro_batch_size": 1}
    names, batch = devices[:count], step_of(unsplit)
    before = [torch.accelerator.memory_allocated(name) for name in names]
    if where == "cpu":
        sharded = offloaded(unsplit, names, SHARES[count], **options)
    else:
        sharded = from_disk(tmp_path, unsplit, names, SHARES[count], **options)
    for name, earlier, stage in zip(names, before, sharded.plan.stages, strict=True):
        assert torch.accelerator.memory_allocated(name) - earlier == pytest.approx(stage.weight_bytes, rel=0.03)
    with sharded.profile() as profile:
        _, sent = measured(sharded, lambda: sharded.forward_backward(**batch))
    assert "17 micro-batches" in str(profile)  # With the prompt's.
    visiting = sum(stage.visiting_bytes for stage in sharded.plan.stages)
    assert visiting < sum(each.nbytes for each in sent) <= 2 * visiting < 2.5 * weight_bytes(unsplit)
    assert all(each.stream and each.non_blocking for each in sent)
    batch["prompt_embeds"].grad = None
    assert_exact(sharded, unsplit, step_of(unsplit, 3))


@pytest.mark.virtual
@pytest.mark.parametrize("recompute", [False, True])
def test_one_connected_graph_keeps_no_visiting_weight(devices, recompute):
    unsplit = deep_model()
    sharded, batch = offloaded(unsplit, devices[:1], 0.5, recompute=recompute), step_of(unsplit, 2, 3)
    resident = torch.accelerator.memory_allocated(devices[0])
    _, sent = measured(sharded, lambda: sharded(**batch, micro_batch_size=1).loss.backward())
    assert sum(each.nbytes for each in sent) == 2 * sharded.plan.stages[0].visiting_bytes
    assert torch.accelerator.memory_allocated(devices[0]) == resident


@pytest.mark.virtual
@pytest.mark.parametrize(("rows", "note"), [(6, "parked on the host"), (24, "waves")])
def test_a_larger_call_parks_hidden_states_and_then_runs_in_waves(devices, rows, note):
    unsplit = deep_model(num_hidden_layers=5)
    step = {"batch_size": 1, "seq_len": 16, "prompt_length": 3}
    sharded, batch = offloaded(unsplit, devices[:1], 0.55, step=step), step_of(unsplit, rows, 16)
    with sharded.profile() as profile, pytest.warns(SlowPathWarning) if note == "waves" else ExitStack():
        measured(sharded, lambda: sharded.forward_backward(**batch))
    assert note in str(profile) and ("waves" in str(profile)) == (note == "waves")
    prompt = batch["prompt_embeds"]
    assert_close(prompt.grad, torch.autograd.grad(rows_alone(unsplit, **batch).loss, prompt)[0])


@pytest.mark.virtual
def test_with_room_for_one_block_nothing_is_fetched_ahead(devices):
    unsplit = deep_model(num_hidden_layers=4)
    sharded, batch = offloaded(unsplit, devices[:1], 0.45), step_of(unsplit, 2, 4)
    assert not sharded.plan.prefetches and "no transfer is hidden" in str(sharded.plan)
    measured(sharded, lambda: sharded.forward_backward(**batch))


@pytest.mark.virtual
def test_pinned_memory_is_bounded(devices, monkeypatch):
    monkeypatch.setattr(uploads, "PINNED_BYTES", 2**15)
    unsplit = deep_model()
    sharded, batch = offloaded(unsplit, devices[:1], 0.35), step_of(unsplit, 2)
    with mock.patch.object(uploads.torch, "empty", wraps=torch.empty) as empty:
        assert_close(sharded.score(**batch).loss, rows_alone(unsplit, **batch).loss)
    assert (
        max(
            call.args[0]
            for call in empty.call_args_list
            if call.kwargs.get("pin_memory") and call.kwargs["dtype"] == torch.uint8
        )
        == 2**14
    )


@pytest.mark.parametrize("is_narrow", [False, True])
def test_trees_lora_dropout_capture_and_generate(devices, monkeypatch, is_narrow):
    monkeypatch.setattr(assembly, "_MOST_PROBED_BYTES", 0 if is_narrow else 2**30)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_dropout=0.2)
    unsplit = peft.get_peft_model(deep_model("mistral", num_hidden_layers=8), config).eval()
    sharded = offloaded(unsplit, [devices[0], devices[1]], 0.45)
    assert (sharded._runner.assembly.probes.anatomy.model is not sharded.get_base_model()) == is_narrow
    assert all(weight.device.type != "cpu" for weight in sharded.parameters() if weight.requires_grad)
    rng = random.Random(0)
    rows = grown_rows(rng, [(2, 12), (3, range(2, 6))])
    batch = padded(rng, rows)
    batch["labels"] = batch["input_ids"]
    assert_exact(sharded, unsplit, batch)
    resident = ShardedModel(copy.deepcopy(unsplit), stages=["cpu"])
    results = []
    for model in (sharded, resident):
        with model.profile() as profile, model.capture("layers.*.mlp") as seen:
            model.score(**batch)
        assert profile.tokens_computed <= 1.2 * distinct_tokens(rows)
        loss = model.train().forward_backward(**batch, row_seeds=torch.arange(len(rows))).loss
        text = model.eval().generate(torch.tensor([rows[0]]), max_new_tokens=3, do_sample=False)
        results.append([loss, text, *seen.values(), *(x.grad for x in model.parameters() if x.requires_grad)])
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected)


def test_a_weight_that_comes_to_be_trained_becomes_resident(devices):
    unsplit = deep_model()
    sharded = offloaded(unsplit, devices[:1], 0.6, step={"batch_size": 2, "seq_len": 32})
    name = f"model.layers.{sharded.plan.stages[0].visiting[1]}.self_attn.q_proj.weight"
    assert sharded.get_parameter(name).device.type == "cpu"
    for model in (sharded, unsplit):
        model.get_parameter(name).requires_grad_()
    assert_exact(sharded, unsplit, make_batch((5, 3)))
    assert str(sharded.get_parameter(name).device) == devices[0]


@pytest.mark.parametrize(("error", "call"), [(RuntimeError, 3), (KeyboardInterrupt, 14)])
def test_an_error_during_a_load_leaves_the_model_usable(devices, error, call):
    unsplit = deep_model()
    sharded, batch = offloaded(unsplit, devices[:2], 0.3), step_of(unsplit, 2)
    resident, calls, copy_bytes = torch.accelerator.memory_allocated(devices[0]), [], uploads.copy_bytes

    def failing(*args):
        calls.append(None)
        if len(calls) == 7 * call:  # A block has seven matrices.
            raise error
        copy_bytes(*args)

    with mock.patch.object(uploads, "copy_bytes", failing), pytest.raises(error):
        sharded.forward_backward(**batch)
    assert batch["prompt_embeds"].grad is None
    assert torch.accelerator.memory_allocated(devices[0]) == resident
    assert_exact(sharded, unsplit, batch)


def test_the_backbone_and_a_second_derivative(devices):
    unsplit = deep_model(attn_implementation="eager")
    sharded, results = offloaded(unsplit, devices[:1], 0.35), []
    resident = torch.accelerator.memory_allocated(devices[0])
    for model in (sharded, unsplit):
        x = make_prompt(unsplit)[None].detach().to(model.device).requires_grad_()
        (first,) = torch.autograd.grad(model.model(inputs_embeds=x)[0][..., 0].sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), x)[0].cpu())
    assert_close(*results)
    assert torch.accelerator.memory_allocated(devices[0]) == resident


@pytest.fixture
def eager():
    """bitsandbytes' code for unknown devices is compiled, which takes minutes."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.virtual
@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("name", "where"), [("nested", "cpu"), ("int8", "cpu"), ("fp8", "disk"), ("mxfp4", "disk")])
def test_quantized_blocks_are_loaded_packed(devices, tmp_path, name, where):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 4} if name == "mxfp4" else {}
    options, unpacked = checkpoint(tmp_path, name, num_hidden_layers=8, **layers)
    if name == "nested":  # Each device's quantizer rounds the scales in its own way, so these are packed on the CPU.
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu", **options).save_pretrained(tmp_path / name)
        tmp_path, options = tmp_path / name, {}
    options |= {"stages": devices[:1], "recompute": name != "int8"}
    step = {"batch_size": 2, "seq_len": 4, "prompt_length": 3}
    whole = make_plan(tmp_path, **step, **options).stages[0]
    budget = whole.peak_bytes - whole.weight_bytes // 4
    sharded = ShardedModel.from_pretrained(tmp_path, max_memory=budget, offload=where, step=step, **options)
    (stage,), batch = sharded.plan.stages, step_of(unpacked, 2, 4)
    log, _ = measured(sharded, lambda: sharded.forward_backward(**batch), is_bounded=name != "nested")
    assert stage.visiting_bytes < sum(x.nbytes for x in log.of("copy", source="cpu")) < 2 * stage.visiting_bytes
    batch["prompt_embeds"].grad, sharded.recompute = None, True
    before, out = torch.accelerator.memory_allocated(devices[0]), sharded(**batch)
    assert out.loss.requires_grad
    assert torch.accelerator.memory_allocated(devices[0]) - before < stage.visiting_bytes / 2
    sharded.recompute = options["recompute"]
    assert_exact(sharded, unpacked, batch)
    sharded.save_pretrained(tmp_path / "saved")


def test_a_write_between_two_calls_of_blocks_counts(devices):
    unsplit = deep_model(num_hidden_layers=6)
    sharded, ids = offloaded(unsplit, devices[:1], 0.6, step={"batch_size": 1, "seq_len": 4}), torch.tensor([[4, 5, 6]])
    first, second = sharded.plan.stages[0].visiting[:2]
    x = sharded.model.embed_tokens(ids)
    table = sharded.model.rotary_emb(x, torch.arange(3, device=x.device)[None])
    sharded.model.layers[first](x, position_embeddings=table)
    for model in (sharded, unsplit):
        model.model.layers[second].self_attn.q_proj.weight.data *= 3
    assert_close(sharded.model(ids.to(x.device))[0], unsplit.model(ids)[0])


def test_a_model_with_torchao_s_weights_moves_to_its_device(devices, tmp_path):
    options, unpacked = checkpoint(tmp_path, "int8")
    sharded = ShardedModel(AutoModelForCausalLM.from_pretrained(tmp_path, **options), stages=devices[:2])
    batch = make_batch((5, 3))
    assert_close(sharded.score(**batch).loss, rows_alone(unpacked, **batch).loss)
