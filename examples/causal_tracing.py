"""Causal tracing (Meng et al., 2022): which block and token carry a fact? Draws a heat map. Needs matplotlib.

The subject is swapped for another, and each row gets the true text's hidden state back at one block and one token.
All rows are one call, and a row is computed only from its own token and block on.
"""

from contextlib import ExitStack

import click
import torch
from arguments import example
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from shardpipe import ShardedModel


@example("openai-community/gpt2")
@click.option("--text", default="Rome is in Italy. Madrid is in Spain. Paris is in")
@click.option("--corrupted", default="Rome is in Italy. Madrid is in Spain. Tokyo is in", help="Of as many tokens.")
@click.option("--out", default="causal_tracing.png", help="The heat map's file.")
def main(name, stages, text, corrupted, out):
    model, tokenizer = ShardedModel.from_pretrained(name, stages=stages), AutoTokenizer.from_pretrained(name)
    true_ids, false_ids = (tokenizer(each, return_tensors="pt").input_ids for each in (text, corrupted))
    if true_ids.shape != false_ids.shape:
        raise click.UsageError(f"the texts have {true_ids.numel()} and {false_ids.numel()} tokens: make them equal.")
    blocks, tokens = model.block_names, true_ids.shape[1]
    with torch.no_grad(), model.capture(*blocks) as true:
        answer = int(model(true_ids, logits_to_keep=1).logits.argmax())

    # Row `block * tokens + token` is patched at that block and token.
    where = torch.eye(tokens, dtype=torch.bool).repeat(len(blocks), 1)
    block_of_row = torch.arange(len(blocks)).repeat_interleave(tokens)[:, None]
    with torch.no_grad(), ExitStack() as stack, model.profile() as profile:
        for i, block in enumerate(blocks):
            restore = lambda x, rows, state=true[block]: state.to(x.device).expand_as(x)  # noqa: E731
            stack.enter_context(model.intervene(block, restore, where=where & (block_of_row == i)))
        logits = model(false_ids.expand(len(where), -1), logits_to_keep=1).logits
    restored = logits[:, 0].float().softmax(-1)[:, answer].view(len(blocks), tokens).cpu()

    words = [ascii(tokenizer.decode([token]))[1:-1].strip() for token in [*true_ids[0].tolist(), answer]]
    for word, row in zip(words, restored.T.tolist(), strict=False):
        print(f"{word:>10}", *(f"{probability:.2f}" for probability in row))
    print(f"{profile.tokens_computed:,} tokens computed in each block for {profile.tokens_given:,} given")
    figure = Figure(figsize=(3 + 0.4 * len(blocks), 1.5 + 0.3 * tokens), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(restored.T, cmap="Purples", vmin=0, aspect="auto")
    axes.set(xlabel="block whose output is restored", xticks=range(len(blocks)))
    axes.set_yticks(range(tokens), words[:-1], parse_math=False)
    figure.colorbar(image).set_label(f"probability of {words[-1]!r}", parse_math=False)
    figure.savefig(out)
    print(f"wrote {out}")


if __name__ == "__main__":
    main()
