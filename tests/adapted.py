"""Tiny models with a PEFT adapter, added before or after sharding."""

import peft
import torch

from shardpipe import ShardedModel
from tests.oracle import assert_close, assert_exact, make_batch
from tests.tiny_models import tiny_model

LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**LORA),
    "lora on both ends": lambda: peft.LoraConfig(**LORA | {"target_modules": ["embed_tokens", "lm_head"]}),
    "lora and tokens": lambda: peft.LoraConfig(**LORA, trainable_token_indices=[5, 6, 90]),
    "tokens": lambda: peft.TrainableTokensConfig(token_indices=[5, 6, 90], task_type="CAUSAL_LM"),
    "modules to save": lambda: peft.LoraConfig(**LORA, modules_to_save=["lm_head", "norm"]),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}
WEIGHT_KINDS = [kind for kind in CONFIGS if kind != "prompt"]
ORDERS = ["adapter first", "sharded first"]


def tied_llama():
    return tiny_model("llama", tie_word_embeddings=True)


def with_noise(model):
    """LoRA starts as no change at all, which would hide a fault."""
    generator = torch.Generator().manual_seed(3)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.copy_(0.2 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def adapted_pair(kind, order, stages=("cpu", "cpu")):
    unsplit = with_noise(peft.get_peft_model(tied_llama(), CONFIGS[kind]()))
    options = {"stages": list(stages), "micro_batch_size": 2}
    if order == "adapter first":
        return ShardedModel(with_noise(peft.get_peft_model(tied_llama(), CONFIGS[kind]())), **options), unsplit
    return with_noise(peft.get_peft_model(ShardedModel(tied_llama(), **options), CONFIGS[kind]())), unsplit


def assert_trains_and_saves(sharded, unsplit, folder):
    batch = make_batch((6, 6, 6))
    batch["input_ids"][:, :2] = torch.tensor([5, 90])
    assert_exact(sharded, unsplit, batch | {"attention_mask": make_batch((6, 3, 4))["attention_mask"]})
    optimizer = torch.optim.SGD([*sharded.parameters(), *unsplit.parameters()], lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        sharded.forward_backward(**batch)
        unsplit(**batch).loss.backward()
        optimizer.step()
    expected = unsplit(**batch).logits
    assert_close(sharded(**batch).logits, expected)
    sharded.save_pretrained(folder)
    assert_close(peft.PeftModel.from_pretrained(tied_llama(), folder, torch_device="cpu")(**batch).logits, expected)
