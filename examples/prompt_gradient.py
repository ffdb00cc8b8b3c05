"""The gradient to a soft prompt through GPT-2 split 6/6, checked against the unsplit model."""

import torch
from arguments import example, visible_devices
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardpipe import ShardedModel, SoftPrompt


@example("openai-community/gpt2")
def main(name, stages):
    unsplit = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    devices, blocks = visible_devices(), unsplit.config.num_hidden_layers
    halves = [(devices[0], range(blocks // 2)), (devices[-1], range(blocks // 2, blocks))]
    model = ShardedModel.from_pretrained(name, stages=stages or halves, dtype=torch.float32)
    print(model.plan)

    ids = AutoTokenizer.from_pretrained(name)("The gradient crosses every cut.", return_tensors="pt").input_ids
    prompt = SoftPrompt.from_vocab(model, length=8, seed=0)
    loss = model.forward_backward(ids, labels=ids, prompt_embeds=prompt).loss

    weight = prompt.weight.detach().cpu().requires_grad_()
    embeds = torch.cat([weight[None], unsplit.get_input_embeddings()(ids)], dim=1)
    expected = unsplit(inputs_embeds=embeds, labels=torch.nn.functional.pad(ids, (len(weight), 0), value=-100)).loss
    expected.backward()

    error = (prompt.weight.grad.cpu() - weight.grad).abs().max() / weight.grad.abs().max()
    print(f"loss: {loss:.5f} sharded, {expected.item():.5f} unsplit")
    print(f"largest error in the prompt's gradient, relative to its largest value: {error:.1e}")
    assert error < 1e-4


if __name__ == "__main__":
    main()
