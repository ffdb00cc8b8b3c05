"""Batches and comparisons for the tests of `generate`."""

import torch

from tests.oracle import assert_close, make_batch

SETTINGS = {"max_new_tokens": 6, "pad_token_id": 1, "eos_token_id": None}
WITH_LOGITS = {**SETTINGS, "return_dict_in_generate": True, "output_logits": True}
PROMPT_IDS = torch.tensor([9, 40, 77, 21, 5])


def left_padded(lengths=(7, 2, 5)):
    batch = make_batch(lengths, side="left")
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def with_real_prompt(batch):
    """The batch with `PROMPT_IDS` between each row's padding and its tokens."""
    pads = (batch["attention_mask"] == 0).sum(1).tolist()
    added = {"input_ids": PROMPT_IDS, "attention_mask": torch.ones_like(PROMPT_IDS)}
    return {
        name: torch.stack([torch.cat([row[:n], added[name], row[n:]]) for row, n in zip(x, pads, strict=True)])
        for name, x in batch.items()
    }


def assert_same_generation(actual, expected):
    """A tiny model's tokens can agree by luck, so each step's logits are compared too."""
    new = len(expected.logits)
    assert actual.sequences[:, -new:].tolist() == expected.sequences[:, -new:].tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
