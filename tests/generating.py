"""Batches and comparisons for the tests of `generate`."""

import pytest
import torch

from shardpipe.partition.model.rope import reset_rope
from tests.oracle import assert_close, make_batch

SETTINGS = {"max_new_tokens": 6, "pad_token_id": 1, "eos_token_id": None}
WITH_LOGITS = {**SETTINGS, "return_dict_in_generate": True, "output_logits": True}
DIRECT = pytest.mark.usefixtures("direct_path_is_expected")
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


def alone_with_prompt(batch, row, at=None):
    """A row's ids without padding, and with `PROMPT_IDS` after `at` of them."""
    ids = batch["input_ids"][row][batch["attention_mask"][row].bool()]
    return (ids if at is None else torch.cat([ids[:at], PROMPT_IDS, ids[at:]]))[None]


def assert_rows_generate_alone(sharded, unsplit, batch, prompt_at=None, only_sharded=None, **options):
    """Each row gets the tokens and logits that it gets alone. With `prompt_at`, a list, there is a soft prompt."""
    options, (rows, width), own = WITH_LOGITS | options, batch["input_ids"].shape, dict(only_sharded or {})
    if prompt_at is not None:
        own |= {"prompt_embeds": unsplit.get_input_embeddings()(PROMPT_IDS), "prompt_at": torch.tensor(prompt_at)}
    actual = sharded.generate(**batch, **options | own)
    assert torch.equal(actual.sequences.unflatten(0, (rows, -1))[:, 0, :width].cpu(), batch["input_ids"])
    for row in range(rows):
        ids = alone_with_prompt(batch, row, prompt_at and prompt_at[row])
        reset_rope(unsplit)
        expected = unsplit.generate(ids, attention_mask=torch.ones_like(ids), **options)
        new = actual.sequences.unflatten(0, (rows, -1))[row, :, width:]
        assert new.tolist() == expected.sequences[:, ids.shape[1] :].tolist()
        assert_close(torch.stack(actual.logits).unflatten(1, (rows, -1))[:, row], torch.stack(expected.logits))


def scaled_rope(kind):
    """A model type and its config, with a rotary table that changes past 16 positions."""
    if kind == "dynamic":
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
        return "llama", {"rope_parameters": rope, "max_position_embeddings": 16}
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    return "phi3", {"rope_parameters": rope, "original_max_position_embeddings": 16}
