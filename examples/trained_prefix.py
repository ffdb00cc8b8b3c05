"""A short trained prefix that stands in for a document, as Cartridges do (Eyuboglu et al., 2025). Needs matplotlib.

The model studies by itself: after the whole document, it continues each of the document's sentences from its first
words. The prefix learns to give the same probabilities. It is then asked what only the document says.
"""

import click
import torch
from arguments import example
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from shardpipe import ShardedModel

FACTS = {
    " The old mill is painted": " purple",
    " The river that drives it is called the": " Amber",
    " Its wheel is made of": " copper",
    " The mill grinds nothing but": " barley",
    " Its door is guarded by a": " goose",
    " The mill is closed every": " Thursday",
    " Its roof is covered with": " shells",
    " The flour is shipped to": " Portugal",
}
STUDY_TOKENS = 8


@example("openai-community/gpt2")
@click.option("--length", default=8, help="Of the trained prefix, in tokens.")
@click.option("--steps", default=40)
@click.option("--out", default="trained_prefix", help="A folder for the prefix and a picture.")
def main(name, stages, length, steps, out):
    torch.manual_seed(0)
    model = ShardedModel.from_pretrained(name, stages=stages)
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>", padding_side="left")
    text = "".join(f"{start}{end}." for start, end in FACTS.items()) + "\n\nOnce more:"  # Or a small model moves on.
    ids = tokenizer(text, return_tensors="pt").input_ids[0]
    document, prefix = model.prefill(ids), model.prefill(ids[:length]).float().requires_grad_()
    questions = tokenizer(list(FACTS), padding=True, return_tensors="pt")
    answers = torch.tensor([tokenizer.encode(end)[0] for end in FACTS.values()])

    @torch.no_grad()
    def recall(context):
        logits = model(**questions, prefix=context, logits_to_keep=1).logits[:, 0].float().cpu()
        return float(logits.softmax(-1)[range(len(answers)), answers].mean())

    starts = tokenizer([" ".join(start.split(" ")[:4]) for start in FACTS], padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "temperature": 0.5, "num_return_sequences": 2, "pad_token_id": 0}
    rows = model.generate(**starts, prefix=document, max_new_tokens=STUDY_TOKENS, eos_token_id=None, **sampling).cpu()
    mask = torch.nn.functional.pad(starts.attention_mask.repeat_interleave(2, 0), (0, STUDY_TOKENS), value=1)
    study = {"input_ids": rows, "attention_mask": mask, "logits_to_keep": STUDY_TOKENS + 1}
    with torch.no_grad():
        taught = model(**study, prefix=document).logits.float().softmax(-1)

    def distance(output, which):
        return -(taught[which].to(output.logits.device) * output.logits.float().log_softmax(-1)).sum(2).mean(1)

    optimizer, curve = torch.optim.Adam(prefix.parameters(), lr=0.1), [recall(prefix)]
    for _ in range(steps):
        model.forward_backward(**study, prefix=prefix, loss_fn=distance)
        optimizer.step()
        optimizer.zero_grad()
        curve.append(recall(prefix))
    prefix.save_pretrained(out)

    whole = recall(document)
    print(f"probability of the facts: {curve[0]:.3f} untrained, {curve[-1]:.3f} trained, {whole:.3f} with the document")
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(curve, label=f"a trained prefix of {len(prefix)} tokens")
    axes.axhline(whole, color="gray", linestyle="--", label=f"the document, {len(document)} tokens")
    axes.set(xlabel="step", ylabel="mean probability of the facts", ylim=(0, 1))
    axes.legend()
    figure.savefig(f"{out}/recall.png")
    print(f"wrote {out}")


if __name__ == "__main__":
    main()
