"""Real checkpoints, against the unsplit model in fp64: stock fp32 gradients are themselves 2e-4 off."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardpipe import ShardedModel
from tests.oracle import assert_exact, cut

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Hello there", "Paris is the capital of France"]


@pytest.mark.parametrize(
    ("name", "stages"),
    [("openai-community/gpt2", cut(["cpu"] * 2, 6, blocks=12)), ("HuggingFaceTB/SmolLM2-135M", ["cpu"] * 3)],
)
def test_logits_losses_and_every_gradient(name, stages):
    sharded = ShardedModel.from_pretrained(name, stages=stages, trainable=True, dtype=torch.float32)
    unsplit = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    prompt = sharded.embed(torch.tensor([464, 1708, 318, 257])).detach().requires_grad_()
    embeds = sharded.embed(batch["input_ids"]).detach().requires_grad_()
    inputs = {"attention_mask": batch["attention_mask"], "labels": batch["input_ids"], "prompt_embeds": prompt}
    assert_exact(sharded, unsplit, {"inputs_embeds": embeds, **inputs}, tolerance=1e-3, micro_batch_size=2)
