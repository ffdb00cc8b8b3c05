"""Group relative policy optimisation with a LoRA. A context is computed once, and no logits are made."""

import click
import torch
from arguments import example
from completions import completion_batch
from peft import LoraConfig
from transformers import AutoTokenizer

from shardpipe import ShardedModel

CONTEXTS = [
    "The keeper of the lighthouse wrote up his log every evening, and on the last day of the year he noted that",
    "The committee met for the third time on Tuesday, and after a long debate its chair told reporters that",
]
CLIP, KL_WEIGHT = 0.2, 0.02


def reward(text):
    """Any function of the text will do. This one likes digits."""
    return sum(map(str.isdigit, text)) / max(len(text), 1) - len(text) / 1000


@example("openai-community/gpt2")
@click.option("--steps", default=10)
@click.option("--samples", default=8, help="For each context.")
@click.option("--tokens", default=12, help="In each sample.")
def main(name, stages, steps, samples, tokens):
    torch.manual_seed(0)
    model = ShardedModel.from_pretrained(name, stages=stages, peft_config=LoraConfig(target_modules="all-linear"))
    tokenizer = AutoTokenizer.from_pretrained(name)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "min_new_tokens": tokens}
    for step in range(steps):
        rows = []
        for context in map(tokenizer.encode, CONTEXTS):
            sampled = model.generate(torch.tensor([context]), num_return_sequences=samples, **sampling)
            rows += [(context, completion) for completion in sampled[:, len(context) :].tolist()]
        rewards = torch.tensor([reward(tokenizer.decode(completion)) for _, completion in rows])
        with model.profile() as profile:
            first, second = update(model, optimizer, completion_batch(rows), rewards, samples)
        share = profile.tokens_computed / profile.tokens_given
        print(f"step {step}: reward {rewards.mean():+.3f}, loss {first:+.4f} then {second:+.4f}, {share:.0%} computed")


def update(model, optimizer, batch, rewards, samples):
    """Two optimizer steps on one batch of samples. Returns their losses."""
    is_labelled, old = batch["labels"] != -100, model.score(**batch).token_losses
    with model.disable_adapter():
        reference = model.score(**batch).token_losses

    def grpo_loss(out, rows):
        new = out.token_losses
        own_old, own_reference, mask, own = (x[rows].to(new.device) for x in (old, reference, is_labelled, rewards))
        own = own.view(-1, samples)  # A group comes whole, so each reward can be compared with its group's.
        advantages = ((own - own.mean(1, keepdim=True)) / (own.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        ratios, gap = (own_old - new).exp(), new - own_reference
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        return ((KL_WEIGHT * (gap.exp() - gap - 1) - gains) * mask).sum(1) / mask.sum(1)

    losses = []
    for _ in range(2):
        losses.append(model.forward_backward(**batch, loss_fn=grpo_loss, groups=torch.arange(len(old)) // samples).loss)
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    main()
