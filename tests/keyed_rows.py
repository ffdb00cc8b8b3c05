"""One batch on many stages against its rows one at a time, with dropout."""

import torch

from shardpipe import ShardedModel
from tests.oracle import assert_close, assert_same_gradients, cut, make_batch, make_prompt, take_gradients
from tests.tiny_models import tiny_model

LENGTHS = (9, 3, 12, 7, 6, 19, 2, 7)
RATES = {
    "gpt2": ("embd_pdrop", "attn_pdrop", "resid_pdrop"),
    "gptj": ("embd_pdrop", "attn_pdrop", "resid_pdrop"),
    "llama": ("attention_dropout",),
    "mistral": ("attention_dropout",),
    "opt": ("dropout", "attention_dropout"),
    "bloom": ("hidden_dropout", "attention_dropout"),
}


def with_dropout(model_type, rate, devices, dtype=torch.float32, **options):
    module = tiny_model(model_type, **dict.fromkeys(RATES[model_type], rate)).train().to(dtype)
    return ShardedModel(module, stages=cut(devices, *range(1, len(devices))), **options)


def assert_batch_equals_rows(whole, single, *, seeded, side="left", **options):
    """`seeded`: by `row_seeds`, and otherwise by `torch.manual_seed` alone."""
    batch, prompt = make_batch(LENGTHS, side, extra_pads=2), make_prompt(whole)
    seeds = torch.arange(8) * 2**31 - 5
    shared = {"prompt_embeds": prompt, "num_items_in_batch": 40}
    torch.manual_seed(3)
    losses = []
    for row, real in enumerate(batch["attention_mask"].bool()):
        alone = {name: x[row, real][None] for name, x in batch.items()}
        losses.append(single.forward_backward(**alone, **shared, row_seeds=seeds[[row]] if seeded else None).row_losses)
    expected = take_gradients(single, prompt=prompt)
    for call in (whole.forward_backward, whole):
        torch.manual_seed(4 if seeded else 3)
        result = call(**batch, **shared, **options, row_seeds=seeds if seeded else None)
        if call is whole:
            result.loss.backward()
        for actual, wanted in zip(result.row_losses, torch.cat(losses), strict=True):
            assert_close(actual, wanted, 1e-5)
        assert_same_gradients(take_gradients(whole, prompt=prompt), expected, 1e-5)
    without = single.eval().score(**batch, **shared).row_losses
    assert (without.cpu() - result.row_losses.cpu()).abs().max() > 1e-2
    single.train()
