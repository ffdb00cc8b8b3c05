"""Peak host memory with models of real size, whose random bf16 weights are written to shards and deleted afterwards.

python -m benchmarks.real_size step                  # load onto CPU stages, and take a prompt's gradient
python -m benchmarks.real_size step --wide-products  # the same, on a CPU without bf16 instructions
python -m benchmarks.real_size disk --shape Qwen3-4B # the same step with `offload="disk"`
python -m benchmarks.real_size ranks                 # load each of four stages in a process of its own
python -m benchmarks.real_size step --blocks 4       # fewer blocks, to try it

A peak is Linux's high-water mark of resident memory in a fresh process. It includes mapped files and the libraries.
"""

import json
import multiprocessing
import re
import signal
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import shardpipe
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.weights.loading import load_model

SHAPES = {
    "GPT-J-6B": {"model_type": "gptj"},
    "Qwen3-4B": {
        "model_type": "qwen3",
        "hidden_size": 2560,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 9728,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
    },
}
STAGES = {"GPT-J-6B": 2, "Qwen3-4B": 4}
RANKS, ROWS, PROMPT_LENGTH = 4, 2, 8
STEP_LIMIT = 1.2  # Times the weights.
DISK_BUDGET, DISK_LIMIT = "1.6GB", 3e9
GB = 1e9


def write_checkpoint(config, folder, shard_bytes):
    with torch.device("meta"):
        weights = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    shards = [[]]
    for name, weight in weights.items():
        if shards[-1] and weight.nbytes + sum(weights[other].nbytes for other in shards[-1]) > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    # Drawing billions of numbers takes minutes. A prime count of them, repeated, gives rows that all differ.
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).mul(0.02).bfloat16()

    def values(name):
        weight = weights[name]
        tensor = noise.roll(len(weight_map)).repeat(weight.numel() // len(noise) + 1)[: weight.numel()].view_as(weight)
        return tensor + 1 if weight.ndim == 1 and name.endswith("weight") else tensor  # A norm's scale.

    weight_map = {}
    for number, names in enumerate(shards, 1):
        file, tensors = f"model-{number:05}-of-{len(shards):05}.safetensors", {}
        for name in names:
            tensors[name], weight_map[name] = values(name), file
        save_file(tensors, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config.save_pretrained(folder)


@contextmanager
def checkpoint(shape, blocks, shard_gb, scratch):
    fields = SHAPES[shape] | ({"num_hidden_layers": blocks} if blocks else {})
    with tempfile.TemporaryDirectory(prefix="real-size-", dir=scratch) as folder:
        # Not in this process, which would keep freed memory while the measured one needs it.
        in_fresh_process(
            write_checkpoint, AutoConfig.for_model(**fields, dtype="bfloat16"), Path(folder), shard_gb * GB
        )
        yield Path(folder)


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_bytes():
    """Not `getrusage`, whose figure starts from the parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if not weight.is_meta)


class WideProducts(TorchDispatchMode):
    """Multiplies bf16 matrices in fp32, 16 MB at a time. Without bf16 instructions, backward is far faster so."""

    def __init__(self):
        super().__init__()
        # One for each thread: new ones between the activations would fragment the heap, and raise the measured peak.
        self._buffers = defaultdict(lambda: torch.empty(3, 2**22))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_product = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and set(kwargs) <= {"out"}
        if not (is_product and args[-1].dtype == torch.bfloat16 and args[-1].is_cpu):
            return func(*args, **kwargs)
        *bias, left, right = args
        buffers = self._buffers[threading.get_ident()]
        result = kwargs["out"] if kwargs else left.new_empty(len(left), right.shape[1])
        left, width = widened(left, buffers[0]), 2**22 // max(len(right), len(left))
        for start in range(0, right.shape[1], width):
            columns = widened(right[:, start : start + width], buffers[1])
            part = torch.mm(left, columns, out=buffers[2, : len(left) * columns.shape[1]].view(len(left), -1))
            result[:, start : start + width] = part.add_(bias[0][start : start + width]) if bias else part
        return result


def widened(x, buffer):
    """`x` in fp32, with its order in memory, and inside `buffer` if it fits."""
    if x.numel() > len(buffer):
        return x.float()
    space = buffer[: x.numel()]
    return (space.view(x.shape) if x.stride(1) == 1 else space.view(x.T.shape).T).copy_(x)


def load_and_step(folder, stages, tokens, wide_products, is_on_disk):
    torch.manual_seed(0)
    start = time.perf_counter()
    step = {"batch_size": ROWS, "seq_len": tokens, "prompt_length": PROMPT_LENGTH}
    options = {"offload": "disk", "max_memory": DISK_BUDGET, "step": step} if is_on_disk else {}
    model = shardpipe.ShardedModel.from_pretrained(folder, stages=["cpu"] * stages, **options)
    loaded, load_peak = time.perf_counter(), peak_bytes()
    ids = torch.randint(model.config.vocab_size, (ROWS, tokens))
    prompt = (0.02 * torch.randn(PROMPT_LENGTH, model.config.hidden_size)).requires_grad_()
    with WideProducts() if wide_products else nullcontext():
        loss = model.forward_backward(ids, labels=ids, prompt_embeds=prompt).loss
    if not (prompt.grad.isfinite().all() and prompt.grad.any()):
        raise RuntimeError(f"the prompt's gradient is {prompt.grad}.")
    weights, peak = weight_bytes(model), peak_bytes()
    limit = DISK_LIMIT if is_on_disk else STEP_LIMIT * weights
    return peak < limit, (
        f"{stages} stages, weights {weights / GB:.2f} GB; "
        f"loaded in {loaded - start:.0f} s, peak {load_peak / GB:.2f} GB; "
        f"step in {time.perf_counter() - loaded:.0f} s, loss {loss:.2f}, gradient norm {prompt.grad.norm():.3g}, "
        f"peak {peak / GB:.2f} GB = {peak / weights:.3f}x the weights (limit {limit / GB:.2f} GB)"
    )


def load_rank(folder, rank):
    def even_cut(anatomy):
        cuts = [len(anatomy.blocks) * i // RANKS for i in range(RANKS + 1)]
        return Placement((torch.device("cpu"),) * RANKS, tuple(range(*ends) for ends in pairwise(cuts)))

    libraries = peak_bytes()
    own = weight_bytes(load_model(folder, even_cut, move=torch.Tensor.to, only_stage=rank))
    peak, shard = peak_bytes(), max(file.stat().st_size for file in folder.glob("*.safetensors"))
    return peak < own + shard, (
        f"rank {rank}, own weights {own / GB:.2f} GB, peak {peak / GB:.2f} GB, "
        f"of which libraries {libraries / GB:.2f} GB "
        f"(limit {(own + shard) / GB:.2f} GB, with a shard of {shard / GB:.2f} GB)"
    )


@click.command(help=__doc__)
@click.argument("mode", type=click.Choice(["step", "disk", "ranks"]))
@click.option("--shape", "shapes", type=click.Choice(list(SHAPES)), multiple=True, default=list(SHAPES))
@click.option("--blocks", type=click.IntRange(RANKS), help="Fewer blocks than the real model has.")
@click.option("--tokens", default=64, help="In each of the two rows.")
@click.option("--wide-products", is_flag=True, help=WideProducts.__doc__)
@click.option("--shard-gb", default=2.0)
@click.option("--scratch", type=click.Path(exists=True, file_okay=False), help="A folder on a disk with 13 GB free.")
def main(mode, shapes, blocks, tokens, wide_products, shard_gb, scratch):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the checkpoint is deleted then too.
    for shape in shapes:
        jobs = [(load_and_step, 1 if mode == "disk" else STAGES[shape], tokens, wide_products, mode == "disk")]
        jobs = [(load_rank, rank) for rank in range(RANKS)] if mode == "ranks" else jobs
        with checkpoint(shape, blocks, shard_gb, scratch) as folder:
            for function, *args in jobs:
                is_met, report = in_fresh_process(function, folder, *args)
                print(f"{shape}{f', {blocks} blocks' if blocks else ''}: {report}: {'met' if is_met else 'MISSED'}")


if __name__ == "__main__":
    main()
