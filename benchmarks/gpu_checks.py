"""Check the guards against faults that show only on a real GPU, or with the libraries that are installed beside one.

python -m benchmarks.gpu_checks
"""

import math
import random
import tempfile
import traceback
from functools import partial
from importlib import metadata, util

import click
import peft
import torch
import triton
import triton.language as tl
from huggingface_hub import try_to_load_from_cache
from torch.nn import functional
from transformers import AutoModelForCausalLM

from benchmarks import harness
from benchmarks.hardware import accelerators, describe, virtual_option
from shardpipe import FastPaths, ShardedModel
from shardpipe.kernels.masked_attention import attention_off_cudnn, off_cudnn, prefers_cudnn
from shardpipe.kernels.prefix_attention import joined, prefix_attention
from tests import forests
from tests.autotuned import AddOneOnHost, Tuning
from tests.borrowed_names import missing_names
from tests.generating import WITH_LOGITS
from tests.kernels.test_prefix_attention import CASES, assert_matches_twin
from tests.oracle import assert_close, make_batch, make_prompt, rows_alone
from tests.quantizing import checkpoint
from tests.tiny_models import tiny_model

REAL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
HALF_TOLERANCE = 5e-2  # Of the largest value.


class Skipped(Exception):
    pass


def masked_attention(stages):
    """Scores near -120 over 64 keys, or 64 more than a multiple of 128, overflow in cuDNN's backward."""
    faulty = []
    for queries, keys in ((64, 64), (40, 192), (704, 704), (7, 45)):
        query, key, value = (torch.randn(1, 2, size, 64) / 10 for size in (queries, keys, keys))
        query[..., 0], key[..., 0] = 1, -120 * math.sqrt(64)
        inputs = [x.bfloat16() for x in (query, key, 10 * value)]
        mask = torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
        stock = functional.scaled_dot_product_attention
        expected = with_gradients(stock, [x.double() for x in inputs], mask)
        on_device = [x.to(stages[0]) for x in inputs], mask.to(stages[0])
        actual = with_gradients(partial(off_cudnn, stock), *on_device)
        assert all(x.isfinite().all() for x in actual), f"not finite with {keys} keys"
        for i in (0, 3):  # The other two round coarsely beside such scores.
            assert_close(actual[i], expected[i], HALF_TOLERANCE, f"{keys} keys")
        faulty += [] if all(x.isfinite().all() for x in with_gradients(stock, *on_device)) else [keys]
    return f"torch's own choice of kernel gives NaN with {faulty or 'none of these numbers of'} keys"


def with_gradients(attention, inputs, mask):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = attention(*inputs, mask)
    return output, *torch.autograd.grad(output.sum(), inputs)


def masked_step(stages):
    if not prefers_cudnn(torch.device(stages[0])):
        raise Skipped("torch does not prefer cuDNN's attention on this device")
    unsplit, used = tiny_model("llama", head_dim=64), set()
    batch = make_batch((24, 9, 24, 17)) | {"prompt_embeds": make_prompt(unsplit, 40)}
    (expected,) = torch.autograd.grad(rows_alone(unsplit, **batch).loss, batch["prompt_embeds"])
    sharded = ShardedModel(unsplit.bfloat16(), stages=stages, fast_paths=FastPaths(in_place=False))
    for sharded.recompute in (False, True):
        loss = sharded(**batch).loss
        used |= {node.name() for node in graph_of(loss) if "Attention" in node.name()}
        assert_close(*torch.autograd.grad(loss, batch["prompt_embeds"]), expected, HALF_TOLERANCE)
    assert "ScaledDotProductEfficientAttentionBackward0" in used, f"only {sorted(used)} ran"
    return ", ".join(sorted(used))


def prefix_in_place(stages):
    """Against its twin, with windows too. Then a step, whose attention must use neither a mask nor cuDNN."""
    for case in CASES:
        assert_matches_twin(*case, torch.bfloat16, stages[0])
    unsplit = tiny_model("llama", head_dim=64)
    batch = make_batch((24, 9, 24, 17)) | {"prompt_embeds": make_prompt(unsplit, 40)}
    (expected,) = torch.autograd.grad(rows_alone(unsplit, **batch).loss, batch["prompt_embeds"])
    sharded = ShardedModel(unsplit.bfloat16(), stages=stages, fast_paths=FastPaths(pack=False))
    assert (objection := sharded._runner.assembly.probes.in_place_objection) is None, objection
    loss = sharded(**batch).loss
    used = {node.name() for node in graph_of(loss) if "Attention" in node.name()}
    assert_close(*torch.autograd.grad(loss, batch["prompt_embeds"]), expected, HALF_TOLERANCE)
    assert "_PrefixAttentionBackward" in used and not any("Cudnn" in x or "Efficient" in x for x in used), used
    return f"a step ran {', '.join(sorted(used))}"


def prefix_in_place_speed(stages):
    """Forward and backward of one layer of Llama 8B, or on virtual devices of a small one."""
    device = torch.device(stages[0])
    prefix, lines, width, heads, size = (4096, 8, 512, 32, 128) if device.type == "cuda" else (128, 2, 32, 8, 16)

    def draw(lines, heads, tokens):
        return torch.randn(lines, tokens, heads, size).to(device, torch.bfloat16).transpose(1, 2).requires_grad_()

    query = draw(lines, heads, width)
    keys, values = ([draw(1, heads // 4, prefix), draw(lines, heads // 4, width)] for _ in range(2))
    mask = torch.ones(1, 1, width, prefix + width, dtype=torch.bool).tril(prefix).to(device)
    forms = {
        "in place": lambda: prefix_attention(query, keys, values, None, size**-0.5),
        "masked": lambda: attention_off_cudnn(
            query, joined(keys[:1], keys[1]), joined(values[:1], values[1]), mask, enable_gqa=True
        ),
    }

    def step(form):
        torch.autograd.grad(form().sum(), [query, *keys, *values])
        torch.accelerator.synchronize(device)

    seconds = harness.race({name: partial(step, form) for name, form in forms.items()}, 9)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(forms["in place"])
    kernels = sorted({event.name for event in profile.events() if "scaled_dot_product" in event.name})
    times = ", ".join(f"{name} {1e3 * each:.2f} ms" for name, each in seconds.items())
    return f"{prefix:,} + {lines} x {width} tokens: {times}; in place ran {', '.join(kernels)}"


def generation_in_place(stages):
    """Ragged rows after shared nodes need the kernel that takes a bias, and the others flash."""
    rng, options = random.Random(0), WITH_LOGITS | {"logits_processor": [lambda _, x: torch.zeros_like(x)]}
    batch = forests.padded(rng, forests.grown_rows(rng, [(1, 30), (2, range(17, 25)), (3, range(1, 9))]), side="left")
    for model_type in ("llama", "gemma3_text"):
        unsplit = tiny_model(model_type, head_dim=64)
        expected = torch.stack(unsplit.generate(**batch, **options).logits)
        sharded = ShardedModel(unsplit.bfloat16(), stages=stages)
        assert (found := sharded._runner.assembly.probes.decoding) == (None, True, True), found
        assert_close(torch.stack(sharded.generate(**batch, **options).logits), expected, HALF_TOLERANCE, model_type)
    return "dense and windowed steps read shared keys in place"


def mxfp4_without_waiting(stages):
    with tempfile.TemporaryDirectory() as folder:
        _, unpacked = checkpoint(folder, "mxfp4")
        sharded = ShardedModel.from_pretrained(folder, stages=stages, dtype=torch.bfloat16)
    x = torch.randn(1, 40, unpacked.config.hidden_size)
    mlp, on_device = sharded.model.layers[0].mlp, x.to(stages[0], torch.bfloat16)
    chosen, shares = torch.arange(80).view(40, 2) % 4, torch.full((40, 2), 0.5)
    given = on_device[0], chosen.to(stages[0]), shares.to(stages[0], torch.bfloat16)
    assert_close(mlp.experts(*given), unpacked.model.layers[0].mlp.experts(x[0], chosen, shares), HALF_TOLERANCE)
    if not stages[0].startswith("cuda"):
        return "the experts' results are right; only a GPU can show a wait"
    if torch.cuda.get_device_capability(stages[0])[0] not in (9, 10):
        return "the experts' results are right; on this GPU torch's grouped product waits, and runs them in turn"
    torch.cuda.set_sync_debug_mode("error")
    try:
        mlp.experts(*given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "the experts' results are right, and the host never waited"


def graph_of(loss):
    nodes, new = set(), {loss.grad_fn}
    while new:
        nodes |= new
        new = {each for node in new for each, _ in node.next_functions if each is not None} - nodes
    return nodes


def real_model_in_bf16(name, stages):
    if not stages[0].startswith("cuda"):
        raise Skipped("virtual devices round as the CPU does")
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        raise Skipped(f"it is not on this machine: run `hf download {name}` first")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    probes = ShardedModel(model, stages=stages)._runner.assembly.probes
    assert probes.pack_objection is None, probes.pack_objection
    assert probes.may_pad and probes.may_replay and not probes.odd_id_fields, "a probe other than the packs' failed"
    return "every fast path is on"


@triton.jit
def add_one(x, size, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.load(x + offsets, mask=offsets < size) + 1, mask=offsets < size)


def autotuned_kernel(stages):
    is_real = stages[0].startswith("cuda")
    ShardedModel(tiny_model("llama"), stages=stages).score(**make_batch())
    tuning = Tuning(add_one if is_real else AddOneOnHost())
    tensors = [torch.zeros(size, device=stages[0] if is_real else "cpu") for size in (8, 16)]
    tuning.collide(*(partial(tuning.tuner[(1,)], x, len(x)) for x in tensors))
    assert all((x == 1).all() for x in tensors), "a launch changed the other's tensor"
    return "a real kernel" if is_real else "Triton's autotuner, around a stand-in for a kernel"


def fla_in_fp32(stages):
    if not stages[0].startswith("cuda") or util.find_spec("fla") is None:
        raise Skipped("it needs a GPU, and `pip install flash-linear-attention`")
    unsplit = tiny_model("qwen3_next", linear_key_head_dim=64, linear_value_head_dim=64)
    batch = make_batch((24, 9, 24, 17)) | {"prompt_embeds": make_prompt(unsplit, 40)}
    expected = rows_alone(unsplit, **batch).token_losses
    sharded = ShardedModel(unsplit, stages=stages)
    assert (objection := sharded._runner.assembly.probes.sharing_objection) is None, objection
    losses = sharded.score(**batch).token_losses.cpu()
    assert_close(losses, expected, 1e-2)
    return f"starts are shared, and losses are within {(losses - expected).abs().max():.1e} of the CPU's"


def borrowed_names(_stages):
    assert not (missing := missing_names()), f"gone: {missing}"
    return "all are there"


def lora_beside_torchao(stages):
    if util.find_spec("torchao") is None:
        raise Skipped("torchao is not installed")
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    assert ShardedModel(model, stages=stages).forward_backward(**make_batch()).loss.isfinite()
    return f"peft {metadata.version('peft')}, torchao {metadata.version('torchao')}"


CHECKS = {
    "Masked attention has finite gradients": masked_attention,
    "A step's masked attention stays off cuDNN": masked_step,
    "Attention reads a prefix in place": prefix_in_place,
    "Its time beside the masked form's": prefix_in_place_speed,
    "Generation reads shared keys in place": generation_in_place,
    "MXFP4 experts": mxfp4_without_waiting,
    **{f"{name} passes the probes in bf16": partial(real_model_in_bf16, name) for name in REAL_MODELS},
    "Two threads launch one autotuned kernel": autotuned_kernel,
    "fla's kernels pass the probes in fp32": fla_in_fp32,
    "Other libraries' private names": borrowed_names,
    "LoRA beside torchao": lora_beside_torchao,
}


def outcome(check, stages):
    torch.manual_seed(0)
    try:
        return "passed", check(stages)
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:  # The other checks must still run.
        traceback.print_exc()
        return "FAILED", repr(error)


@click.command(help=__doc__)
@virtual_option
def main(virtual):
    stages, results = (accelerators(virtual) * 2)[:2], []
    print(f"{describe(stages[0])}, stages on {' and '.join(stages)}\n\n| Check | Result | Note |\n|---|---|---|")
    for title, check in CHECKS.items():
        result, note = outcome(check, stages)
        results.append(result)
        print(f"| {title} | {result} | {note} |", flush=True)
    raise SystemExit("FAILED" in results)


if __name__ == "__main__":
    main()
