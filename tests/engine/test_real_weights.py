"""Real checkpoints, against the unsplit model in fp64. Stock GPT-2's fp32 gradients are up to 1e-3 off that."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardpipe import ShardedModel
from tests.oracle import assert_exact, cut

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Hello there", "Paris is the capital of France"]
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(
    ("name", "stages", "dtype"),
    [(GPT2, cut(["cpu"] * 2, 3, blocks=6), "float64"), (SMOL, ["cpu"] * 3, "float32"), (SMOL, ["cpu"] * 3, "float64")],
)
def test_logits_losses_and_gradients(name, stages, dtype):
    sharded = ShardedModel.from_pretrained(name, stages=stages, trainable=True, dtype=dtype)
    unsplit = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    for weight_name, weight in (*sharded.named_parameters(), *unsplit.named_parameters()):
        weight.requires_grad_(".mlp." not in weight_name or ".5." in weight_name)  # Comparing all takes long.
    if name == GPT2:  # Its tied head is half of it, and SmolLM2 has one too.
        for model in (sharded, unsplit):
            model.lm_head.requires_grad_(False)
    else:
        # In fp32 the unsplit model's own gradients to these norms are 2e-3 off, so they are checked in fp64.
        for weight_name, weight in (*sharded.named_parameters(), *unsplit.named_parameters()):
            weight.requires_grad_(weight.requires_grad and ("norm" in weight_name) == (dtype == "float64"))
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    prompt = sharded.embed(torch.tensor([464, 1708, 318, 257])).detach().requires_grad_()
    embeds = sharded.embed(batch["input_ids"]).detach().requires_grad_()
    inputs = {"attention_mask": batch["attention_mask"], "labels": batch["input_ids"], "prompt_embeds": prompt}
    assert_exact(sharded, unsplit, {"inputs_embeds": embeds, **inputs}, tolerance=1e-3, micro_batch_size=2)
