"""A logit lens on every block's attention, MLP and output, with a heat map. Needs matplotlib."""

import click
import torch
from arguments import example
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from shardpipe import ShardedModel


@example("openai-community/gpt2")
@click.option("--text", default="London is the capital of England, and Paris is the capital of")
@click.option("--out", default="logit_lens.png", help="The heat map's file.")
def main(name, stages, text, out):
    model, tokenizer = ShardedModel.from_pretrained(name, stages=stages), AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt").input_ids
    children = dict(model.get_submodule(model.block_names[0]).named_children())
    attention = next(child for child in children if child.endswith(("attn", "attention")))
    panels = {"attention": f".{attention}", "MLP": ".mlp", "block output": ""}
    names = {title: [block + suffix for block in model.block_names] for title, suffix in panels.items()}

    def lens(x, rows):
        """Runs on each module's own stage. Only the likeliest token and its probability are kept."""
        return torch.stack(model.unembed(x).float().softmax(-1).max(-1), dim=-1)

    with torch.no_grad(), model.capture(*(name for each in names.values() for name in each), fn=lens) as acts:
        model(ids, logits_to_keep=1)

    tops = {title: torch.stack([acts[name][0] for name in each]).cpu() for title, each in names.items()}
    for block in range(len(model.block_names)):
        print(f"block {block}:", *(f"{title} {word(tokenizer, top[block, -1, 1])!r:14}" for title, top in tops.items()))
    heat_map(tops, ids[0], tokenizer).savefig(out)
    print(f"wrote {out}")


def word(tokenizer, token):
    return tokenizer.decode([int(token)])


def heat_map(tops, ids, tokenizer):
    """`tops` has a [blocks, tokens, (probability, token)] tensor for each panel."""

    def label(token):
        return ascii(word(tokenizer, token))[1:-1].strip()[:10]  # The default font lacks most scripts.

    blocks = len(tops["MLP"])
    figure = Figure(figsize=(2 + 0.9 * len(ids), 3 * (1 + 0.25 * blocks)), layout="constrained")
    for axes, (title, top) in zip(figure.subplots(3), tops.items(), strict=True):
        image = axes.imshow(top[..., 0], cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
        axes.set(title=title, ylabel="block", yticks=range(blocks))
        axes.set_xticks(range(len(ids)), map(label, ids), parse_math=False)
        for block, row in enumerate(top.tolist()):
            for column, (probability, token) in enumerate(row):
                color = "white" if probability > 0.6 else "black"
                axes.text(column, block, label(token), ha="center", va="center", color=color, size=9, parse_math=False)
    axes.set_xlabel("input token")
    figure.colorbar(image, ax=figure.axes, label="probability of the likeliest next token", shrink=0.5)
    return figure


if __name__ == "__main__":
    main()
