"""Time and peak memory of a head and its loss, forward and backward: full logits, the plain twin, and Triton.

python -m benchmarks.fused_loss                      # on a GPU
python -m benchmarks.fused_loss --device vgpu:0 --head tiny --tokens 64      # only shows that it runs
"""

from functools import partial

import click
import torch
import torch.nn.functional as F

from benchmarks import harness
from shardpipe.kernels.cross_entropy import prepare, summed_linear_cross_entropy

HEADS = {
    "GPT-J": (50_400, 4096, True),
    "Qwen3-4B": (151_936, 2560, False),
    "tiny": (1000, 32, True),
}  # vocab, width, bias
DTYPE = torch.bfloat16


def full_logits(hidden, weight, bias, targets):
    """What transformers does."""
    return F.cross_entropy(F.linear(hidden, weight, bias).float(), targets)


def fused(hidden, weight, bias, targets, *, use_triton):
    total, _ = summed_linear_cross_entropy(hidden, weight, targets, bias=bias, use_triton=use_triton)
    return total / len(targets)


def random_inputs(head, tokens, trained, device):
    vocab, width, has_bias = HEADS[head]
    normal = partial(torch.randn, dtype=DTYPE, device=device)
    weight = normal(vocab, width).mul_(width**-0.5).requires_grad_(trained)
    bias = normal(vocab).requires_grad_(trained) if has_bias else None
    return normal(tokens, width).requires_grad_(), weight, bias, torch.randint(vocab, (tokens,), device=device)


def measure(ways, inputs, device, repeats):
    """Each way's median seconds, and the most bytes held beyond the inputs, gradients included."""
    leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    steps = {name: lambda loss=loss: torch.autograd.grad(loss(*inputs), leaves) for name, loss in ways.items()}
    times = harness.race(steps, repeats, warm_up=2, devices=[device])
    return [(times[name], harness.peak_bytes(step, device)) for name, step in steps.items()]


@click.command(help=__doc__)
@click.option("--device", default="cuda:0", show_default=True, help="A GPU, or vgpu:0 for a virtual one.")
@click.option("--head", "heads", type=click.Choice(list(HEADS)), multiple=True, default=["GPT-J", "Qwen3-4B"])
@click.option("--tokens", "token_counts", type=click.IntRange(1), multiple=True, default=[64, 1024, 8192])
@click.option("--repeats", type=click.IntRange(1), default=15, show_default=True)
def main(device, heads, token_counts, repeats):
    if device.startswith("vgpu"):
        from tests import virtual

        virtual.install()
        hardware = "a virtual device (simulated: the times mean nothing)"
    elif device.startswith("cuda") and torch.cuda.is_available():
        hardware = torch.cuda.get_device_name(device)
    else:
        raise click.UsageError(f"no GPU at {device}. To try the script, use --device vgpu:0 --head tiny.")

    ways = {"Full logits": full_logits, "Fused, plain": partial(fused, use_triton=False)}
    if prepare(device, DTYPE):
        ways["Fused, Triton"] = partial(fused, use_triton=True)
    print(f"{hardware}, torch {torch.__version__}, bf16, median of {repeats}\n")
    print(f"| Head | Weights | Tokens | {' | '.join(ways)} |\n{'|---' * (3 + len(ways))}|")
    torch.manual_seed(0)
    for head in heads:
        for trained in (False, True):
            for tokens in token_counts:
                results = measure(ways, random_inputs(head, tokens, trained, device), device, repeats)
                cells = " | ".join(f"{seconds * 1e3:.2f} ms, {peak / 1e6:,.0f} MB" for seconds, peak in results)
                print(f"| {head} | {'trained' if trained else 'frozen'} | {tokens:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
