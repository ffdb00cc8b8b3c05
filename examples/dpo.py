"""Direct preference optimisation with a LoRA. A question is computed once for both answers, and no logits are made."""

import click
import torch
from arguments import example
from completions import completion_batch
from peft import LoraConfig
from torch.nn import functional
from transformers import AutoTokenizer

from shardpipe import ShardedModel

START = "Write the end of this review of a film. The writer is honest and brief.\nReview:"
PAIRS = [
    (f"{START} I went in expecting little, and it was", " a joy from start to end.", " a waste of an evening."),
    (f"{START} The actors", " are warm and very funny.", " are dull and seem bored."),
    (f"{START} By the last scene I was", " smiling.", " asleep."),
]


@example("openai-community/gpt2")
@click.option("--steps", default=8)
@click.option("--beta", default=0.1)
def main(name, stages, steps, beta):
    torch.manual_seed(0)
    model = ShardedModel.from_pretrained(name, stages=stages, peft_config=LoraConfig(target_modules="all-linear"))
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [
        (tokenizer.encode(text), tokenizer.encode(end, add_special_tokens=False))
        for text, *ends in PAIRS
        for end in ends
    ]
    batch, pairs = completion_batch(rows), torch.arange(len(rows)) // 2
    with model.disable_adapter():
        reference = model.replicate(model.score(**batch).row_losses)

    def dpo_loss(out, rows):
        """The rows of a group come next to each other, in the batch's order: here chosen, then rejected."""
        gains = reference[out.token_losses.device][rows] - out.token_losses.sum(1)
        chosen, rejected = gains.view(-1, 2).T
        return -functional.logsigmoid(beta * (chosen - rejected)).repeat_interleave(2)

    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    with model.profile() as profile:
        for step in range(steps):
            print(f"step {step}: loss {model.forward_backward(**batch, loss_fn=dpo_loss, groups=pairs).loss:.4f}")
            optimizer.step()
            optimizer.zero_grad()
    print(profile)


if __name__ == "__main__":
    main()
