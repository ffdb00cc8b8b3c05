"""Save one block's output for every token of a corpus, in safetensors shards, with memory that stays flat.

Each shard holds `activations`, [tokens, hidden], and for each token its `ids` and the `lines` that it came from.
"""

from itertools import islice
from pathlib import Path

import click
import torch
from arguments import example, visible_devices
from rich.progress import Progress
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from shardpipe import ShardedModel


def batches(corpus, rows):
    """Line numbers and texts, read as they are needed."""
    lines = ((number, line.rstrip("\n")) for number, line in enumerate(corpus, 1) if line.strip())
    while batch := list(islice(lines, rows)):
        yield zip(*batch, strict=True)


def spread(devices, blocks):
    """Stages with even shares of a range of blocks."""
    count = min(len(devices), len(blocks))
    return [(devices[i], blocks[i * len(blocks) // count : (i + 1) * len(blocks) // count]) for i in range(count)]


def save_shard(parts, path):
    save_file({name: torch.cat([part[name] for part in parts]) for name in parts[0]}, path.with_suffix(".partial"))
    path.with_suffix(".partial").rename(path)
    parts.clear()


@example("openai-community/gpt2")
@click.option("--corpus", type=click.Path(exists=True, dir_okay=False), required=True, help="UTF-8, one text a line.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="activations")
@click.option("--block", type=click.IntRange(0), help="Counted from 0. By default the middle one.")
@click.option("--rows", type=click.IntRange(1), default=64, help="Texts in a call.")
@click.option("--max-tokens", type=click.IntRange(1), default=256, help="Longer texts are cut.")
@click.option("--shard-tokens", type=click.IntRange(1), default=100_000, help="A shard ends once it has so many.")
def main(name, stages, corpus, out, block, rows, max_tokens, shard_tokens):
    if any(out.glob("*.safetensors")):
        raise click.UsageError(f"{out} has shards already: choose another --out.")
    count = AutoConfig.from_pretrained(name).get_text_config().num_hidden_layers
    block = (count - 1) // 2 if block is None else block
    if block >= count:
        raise click.UsageError(f"--block is {block}, but {name} has blocks 0 to {count - 1}.")
    stages = stages or visible_devices()
    if isinstance(stages, list) and isinstance(stages[0], str):
        # Every device gets a share of the blocks that run. The later ones are only stored, on the same devices.
        stages = spread(stages, range(block + 1)) + spread(stages[::-1], range(block + 1, count))
    step = {"batch_size": rows, "seq_len": max_tokens, "labels_per_row": 1}
    model = ShardedModel.from_pretrained(name, stages=stages, step=step)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    out.mkdir(parents=True, exist_ok=True)

    layer, parts, shards, tokens = model.block_names[block], [], 0, 0
    with (
        Progress() as progress,
        progress.open(corpus, encoding="utf-8-sig", description="Harvesting") as lines,
        torch.no_grad(),
        model.capture(layer, stop=True, device="cpu") as acts,
    ):
        for numbers, texts in batches(lines, rows):
            batch = tokenizer(list(texts), padding=True, truncation=True, max_length=max_tokens, return_tensors="pt")
            model(batch.input_ids, batch.attention_mask)
            real = batch.attention_mask.bool()
            line_of = torch.tensor(numbers)[:, None].expand_as(real)
            parts.append({"activations": acts[layer][real], "ids": batch.input_ids[real], "lines": line_of[real]})
            tokens += int(real.sum())
            if sum(len(part["ids"]) for part in parts) >= shard_tokens:
                save_shard(parts, out / f"{shards:05}.safetensors")
                shards += 1
    if parts:
        save_shard(parts, out / f"{shards:05}.safetensors")
        shards += 1
    print(f"Saved {layer} for {tokens:,} tokens in {shards} shards, in {out}.")


if __name__ == "__main__":
    main()
