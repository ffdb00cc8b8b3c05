"""Devices in a chosen order, with uneven budgets.

python examples/device_order.py MODEL --stages cuda:3,cuda:0 --max-memory cuda:3=4GiB,cuda:0=20GiB
"""

import click
import torch
from arguments import example, visible_devices

from shardpipe import ShardedModel, SoftPrompt, make_plan
from shardpipe.cli.placement import budgets_and_stages, parse_max_memory

WORK = {"batch_size": 4, "seq_len": 32, "prompt_length": 8}


@example("openai-community/gpt2")
@click.option("--max-memory", callback=parse_max_memory, help="cuda:3=4GiB,cuda:0=20GiB.")
def main(name, stages, max_memory):
    placing = budgets_and_stages(max_memory, stages or visible_devices()[::-1])
    plan = make_plan(name, **placing, **WORK)
    first, *others = plan.stages
    if max_memory is None and others and all(stage.device != first.device for stage in others):
        print(f"With room to spare:\n{plan}\n\nWith a tenth less than that on {first.device}:")
        plan = make_plan(name, stages=placing["stages"], max_memory={first.device: first.peak_bytes * 9 // 10}, **WORK)
    print(plan)

    model = ShardedModel.from_pretrained(name, stages=plan)
    ids = torch.randint(100, (WORK["batch_size"], WORK["seq_len"]))
    model.forward_backward(ids, labels=ids, prompt_embeds=SoftPrompt.from_vocab(model, WORK["prompt_length"]))
    for device, stats in model.memory_stats().items():
        print(f"{device}: a peak of {stats['peak_bytes'] / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
