"""GPT-2 under other pipeline engines, each set up to do its best. A step returns the gradient to the inputs."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

from benchmarks.harness import GPT2


def dense_batch(rows, tokens):
    generator = torch.Generator().manual_seed(0)
    embeds = 0.1 * torch.randn(rows, tokens, 768, generator=generator)
    return embeds, torch.randint(50_257, (rows, tokens), generator=generator)


def summed_loss(logits, labels, count):
    targets = functional.pad(labels[:, 1:], (0, 1), value=-100)  # Shifting the labels saves copying the logits.
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / count


class Blocks(nn.Module):
    """Blocks `start` to `stop`, with what comes before the first and after the last."""

    def __init__(self, gpt2, start, stop):
        super().__init__()
        self.positions = gpt2.transformer.wpe if start == 0 else None
        self.blocks = gpt2.transformer.h[start:stop]
        self.head = nn.Sequential(gpt2.transformer.ln_f, gpt2.lm_head) if stop == 12 else None

    def forward(self, x):
        x = x.to(next(self.parameters()).device)
        if self.positions is not None:
            x = x + self.positions.weight[: x.shape[1]]
        for block in self.blocks:
            x = block(x)
        return x if self.head is None else self.head(x)


def torch_pipelining(rows, tokens, trained, cuts, counts):
    """On each of two ranks: 1F1B for each cut and number of micro-batches."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    gpt2 = AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(trained)
    (embeds, labels), rank = dense_batch(rows, tokens), dist.get_rank()
    loss_fn = partial(summed_loss, count=rows * (tokens - 1))

    def step(schedule):
        gpt2.zero_grad()
        leaf = embeds.detach().requires_grad_()
        schedule.step(*([leaf] if rank == 0 else []), target=labels if rank else None, return_outputs=False)
        return leaf.grad

    steps = {}
    for cut in cuts:
        for count in counts:
            blocks = Blocks(gpt2, *((0, cut), (cut, 12))[rank])
            x = embeds[: rows // count].detach().requires_grad_()
            stage = PipelineStage(blocks, rank, 2, torch.device("cpu"), input_args=x, output_args=blocks(x))
            schedule = Schedule1F1B(stage, count, loss_fn, scale_grads=False)
            steps[f"cut {cut}, {count} micro-batches"] = partial(step, schedule)
    return steps


def torchgpipe(rows, tokens, cuts, counts, is_virtual):
    """It gives all CPU stages one thread. On virtual devices each gets its own, in backward too, as on GPUs."""
    from torchgpipe import GPipe

    devices = ["cpu", "cpu"]
    if is_virtual:
        from tests import virtual

        devices = virtual.install(4)[:2]
    else:
        torch.set_num_threads(2)
    embeds, labels = dense_batch(rows, tokens)
    loss_of = partial(summed_loss, count=rows * (tokens - 1))

    class WithLabels(nn.Module):
        """The loss is part of the last stage, so that it overlaps too. Labels travel as floats, as all must."""

        def __init__(self, blocks):
            super().__init__()
            self.blocks = blocks

        def forward(self, pair):
            x = self.blocks(pair[0])
            # It takes every device but CUDA for the CPU, so what crosses between stages must be there.
            return (
                (x.cpu(), pair[1]) if self.blocks.head is None else loss_of(x, pair[1].to(x.device).long())[None].cpu()
            )

    def step(pipe):
        leaf = embeds.detach().requires_grad_()
        pipe((leaf, labels.float())).sum().backward()
        return leaf.grad

    steps = {}
    for cut in cuts:
        gpt2 = AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(False)
        layers = nn.Sequential(WithLabels(Blocks(gpt2, 0, cut)), WithLabels(Blocks(gpt2, cut, 12)))
        for count in counts:
            pipe = GPipe(layers, [1, 1], devices=devices, chunks=count, checkpoint="never")
            steps[f"cut {cut}, {count} micro-batches"] = partial(step, pipe)
    return steps
