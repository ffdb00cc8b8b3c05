"""Steer a model with a difference of activations, then ask which tokens and blocks a prediction rests on."""

import click
import torch
from arguments import example
from transformers import AutoTokenizer

from shardpipe import ShardedModel

POLES = ["It was wonderful, I loved it, a great joy", "It was terrible, I hated it, an awful mess"]


@example("openai-community/gpt2")
@click.option("--strength", default=1.0)
def main(name, stages, strength):
    model, tokenizer = ShardedModel.from_pretrained(name, stages=stages), AutoTokenizer.from_pretrained(name)
    ids = tokenizer("I saw the film yesterday and it was", return_tensors="pt").input_ids
    good, bad = (tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" good", " bad"))
    middle = model.block_names[len(model.block_names) // 2]

    def preference(out, rows=None):
        return out.logits[:, -1, good] - out.logits[:, -1, bad]

    means = []
    with torch.no_grad(), model.capture(middle, fn=lambda x, rows: x[:, 1:].mean(1)) as acts:
        for text in POLES:
            model(tokenizer(text, return_tensors="pt").input_ids, logits_to_keep=1)
            means.append(acts[middle][0])
    direction = model.replicate(means[0] - means[1])

    for scale in (-strength, 0.0, strength):
        with model.intervene(middle, lambda x, rows, scale=scale: x + scale * direction[x.device]):
            margin = model.score(ids, loss_fn=preference, logits_to_keep=1).loss
            text = tokenizer.decode(model.generate(ids, max_new_tokens=8, do_sample=False)[0])
        print(f"steered by {scale:+.1f}: good - bad = {margin:+.2f}  {text!r}")

    # The model is frozen and is fed ids: `grad=True` is all that asks for a gradient.
    with model.capture(*model.block_names, grad=True) as acts:
        model.forward_backward(ids, loss_fn=preference, logits_to_keep=1)
    print("\nactivation x gradient of good - bad")
    print(" " * 8, *(f"{tokenizer.decode(token)[:9]:>9}" for token in ids[0]))
    for block, name in enumerate(acts):
        print(f"block {block:2}", *(f"{x:9.2f}" for x in (acts[name] * acts.grads[name])[0].sum(-1).tolist()))


if __name__ == "__main__":
    main()
