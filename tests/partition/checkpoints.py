"""What the tests of loading and saving share."""

import peft
import torch

from shardpipe.partition.model.placement import Placement, as_device
from shardpipe.partition.weights.loading import load_model

IDS = torch.tensor([[5, 9, 3, 7, 11, 4]])


def load(folder, devices=("cpu", "cpu"), **options):
    """A tiny model, with its four blocks cut evenly."""
    size = 4 // len(devices)
    placement = Placement(tuple(map(as_device, devices)), tuple(range(i, i + size) for i in range(0, 4, size)))
    return load_model(folder, lambda _: placement, move=lambda tensor, device: tensor.to(device), **options)


def assert_same_weights(model, expected):
    found, wanted = model.state_dict(), expected.state_dict()
    assert {name: x.dtype for name, x in found.items()} == {name: x.dtype for name, x in wanted.items()}
    assert [name for name, x in found.items() if not torch.equal(x.cpu(), wanted[name])] == []


def assert_same_model(model, expected):
    assert_same_weights(model, expected)
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits)


def with_adapter(model, kind):
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["model.norm"]),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[kind]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(1)
        adapted = peft.get_peft_model(model, config)
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    return adapted.eval()


def trainable_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}
