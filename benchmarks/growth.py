"""Whether memory creeps up over a long run: a projector, new token rows and the head of a frozen Llama are trained.

python -m benchmarks.growth              # on up to two GPUs
python -m benchmarks.growth --virtual
"""

import gc
import os
import random
import time
from pathlib import Path
from typing import NamedTuple

import click
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.hardware import accelerators, describe, virtual_option
from shardpipe import ShardedModel

OLD_TOKENS, NEW_TOKENS, HIDDEN, FEATURES, PATCHES = 120, 8, 32, 12, 4
ALLOWED_GROWTH = 0.02


class Run:
    def __init__(self, stages, longest=200):
        torch.manual_seed(0)
        sizes = {"hidden_size": HIDDEN, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        module = LlamaForCausalLM(LlamaConfig(vocab_size=OLD_TOKENS, **sizes))
        self.model = ShardedModel(module.requires_grad_(False), stages=stages)
        self.model.resize_token_embeddings(OLD_TOKENS + NEW_TOKENS, mean_resizing=False)
        self.projector = torch.nn.Linear(FEATURES, HIDDEN).to(self.model.device)
        self.tables = [self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight]
        for table in self.tables:
            table.requires_grad_().register_hook(zero_old_rows)
        self.starts = [table.detach().cpu().clone() for table in self.tables]
        # Weight decay would shrink the old rows even with no gradient.
        self.optimizer = torch.optim.AdamW([*self.projector.parameters(), *self.tables], weight_decay=0)
        self.draw, self.longest, self.steps = random.Random(0), longest, 0

    def batch(self):
        lengths = torch.tensor([self.draw.randint(2, self.longest) for _ in range(2)])
        ids = torch.randint(OLD_TOKENS + NEW_TOKENS, (2, int(lengths.max())))
        patches = self.projector(torch.randn(2, PATCHES, FEATURES).to(self.model.device))
        return {
            "inputs_embeds": torch.cat([patches, self.model.embed(ids)], 1),
            "attention_mask": torch.arange(PATCHES + ids.shape[1]) < PATCHES + lengths[:, None],
            "labels": torch.cat([torch.full((2, PATCHES), -100), ids], 1),
        }

    def train(self, steps):
        """Both ways to take a step, by turns."""
        for _ in range(steps):
            self.steps += 1
            if self.steps % 2:
                self.model.forward_backward(**self.batch())
            else:
                self.model(**self.batch()).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def only_new_rows_moved(self):
        moved = [(table.detach().cpu() != start).any(1) for table, start in zip(self.tables, self.starts, strict=True)]
        return all(not rows[:OLD_TOKENS].any() and rows[OLD_TOKENS:].all() for rows in moved)

    def reading(self):
        """Without a collection, which would hide tensors that only the cycle collector frees."""
        time.sleep(0.05)  # `backward()` returns just before autograd's threads let go of the graph.
        stats = self.model.memory_stats()
        resident, from_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        return Reading(
            device_bytes=sum(each["current_bytes"] for device, each in stats.items() if device != "cpu"),
            tensors=sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()),
            # Without the libraries' pages, which the system may drop and so hide a leak.
            process_bytes=(resident - from_files) * os.sysconf("SC_PAGE_SIZE"),
        )


class Reading(NamedTuple):
    device_bytes: int
    tensors: int
    process_bytes: int


def zero_old_rows(grad):
    return torch.cat([torch.zeros_like(grad[:OLD_TOKENS]), grad[OLD_TOKENS:]])


@click.command(help=__doc__)
@virtual_option
@click.option("--steps", type=click.IntRange(10), default=20_000, show_default=True, help="After a warm-up of 5%.")
def main(virtual, steps):
    stages = (accelerators(virtual) * 2)[:2]
    run = Run(stages, longest=60)
    print(f"{describe(stages[0])}, stages on {' and '.join(stages)}\n")
    print("| Step | Device bytes | Tensors | Process bytes |\n|---|---|---|---|")
    run.train(max(steps // 20, 4))
    gc.collect()
    readings = []
    for done in range(5):
        run.train(steps * done // 4 - steps * max(done - 1, 0) // 4)
        readings.append(run.reading())
        print(f"| {steps * done // 4:,} | {' | '.join(f'{value:,}' for value in readings[-1])} |", flush=True)
    first, last = readings[0], readings[-1]
    growth = last.process_bytes / first.process_bytes - 1
    checks = {
        "device bytes and tensors end where they stood": first[:2] == last[:2],
        f"the process grew by {growth:.2%}, under {ALLOWED_GROWTH:.0%}": growth < ALLOWED_GROWTH,
        "the old rows are unchanged and the new ones trained": run.only_new_rows_moved(),
    }
    print("", *(f"- {'met' if is_met else 'MISSED'}: {check}" for check, is_met in checks.items()), sep="\n")
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
