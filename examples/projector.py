"""A frozen Llama learns to name a vector's cluster: a projector, new tokens' rows and the head are trained."""

import click
import torch
from arguments import example
from torch import nn
from transformers import AutoTokenizer

from shardpipe import ShardedModel

CLASSES = ["<red>", "<green>", "<blue>"]


@example("HuggingFaceTB/SmolLM2-135M")
@click.option("--steps", default=20)
def main(name, stages, steps):
    torch.manual_seed(0)
    model = ShardedModel.from_pretrained(name, stages=stages, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    old_rows = len(tokenizer)
    tokenizer.add_tokens(["<name>", *CLASSES])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ask, *answers = tokenizer.convert_tokens_to_ids(["<name>", *CLASSES])

    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())  # Untied, so that it trains apart from the table.
    model.config.tie_word_embeddings = False
    is_new = torch.arange(len(table), device=table.device)[:, None] >= old_rows
    table.requires_grad_().register_hook(lambda grad: grad * is_new)
    before = table[:old_rows].detach().clone()

    centres, projector = torch.randn(len(CLASSES), 16), nn.Linear(16, table.shape[1]).to(model.device)
    optimizer = torch.optim.Adam([*projector.parameters(), table, head.weight], lr=0.01)

    def make_batch(rows):
        """Each row is a projected vector, `<name>`, and the class, which alone is labelled."""
        kinds = torch.randint(len(CLASSES), (rows,))
        vectors = (centres[kinds] + 0.3 * torch.randn(rows, 16)).to(model.device)
        ids = torch.tensor([[ask, answers[kind]] for kind in kinds])
        embeds = torch.cat([projector(vectors)[:, None], model.embed(ids)], dim=1)
        return {"inputs_embeds": embeds, "labels": nn.functional.pad(ids[:, 1:], (2, 0), value=-100)}

    for step in range(steps):
        loss = model.forward_backward(**make_batch(12)).loss
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.3f}")

    with torch.no_grad():
        batch = make_batch(48)
        guesses = model(inputs_embeds=batch["inputs_embeds"][:, :2], logits_to_keep=1).logits[:, 0].argmax(-1)
    print(f"accuracy on new vectors: {(guesses.cpu() == batch['labels'][:, 2]).float().mean():.2f}")
    assert torch.equal(table[:old_rows], before)


if __name__ == "__main__":
    main()
