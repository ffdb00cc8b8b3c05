"""With dropout on, each row's loss is the same for any split, micro-batch size and padding side."""

import torch
from arguments import example
from transformers import AutoTokenizer

from shardpipe import ShardedModel

TEXTS = ["A mask depends on the row's seed.", "Not on its neighbours.", "Nor on the device that the block runs on."]


@example("openai-community/gpt2")
def main(name, stages):
    model = ShardedModel.from_pretrained(name, stages=stages, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def row_losses(title, model, side="right", seeds=(1, 2, 3), **options):
        batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        losses = model.score(**batch, labels=batch.input_ids, row_seeds=torch.tensor(seeds), **options).row_losses
        print(f"{title:28}", *(f"{loss:9.4f}" for loss in losses.tolist()))
        return losses.cpu()

    without = row_losses("no dropout", model)
    if torch.equal(without, row_losses("other seeds", model.train(), seeds=(4, 5, 6))):
        raise SystemExit(f"{name} has no dropout: choose a model that has, such as GPT-2.")
    expected = row_losses("these stages", model)
    others = [
        row_losses("one row a micro-batch", model, micro_batch_size=1),
        row_losses("left padding", model, side="left"),
    ]
    devices = [stage.device for stage in model.plan.stages]
    uneven = [(devices[-1], range(1)), (devices[0], range(1, len(model.block_names)))]
    others.append(row_losses("cut after the first block", ShardedModel(model, stages=uneven)))
    for losses in others:
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
