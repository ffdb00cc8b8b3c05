"""Nudges an image, within a small distance, until a vision-language model gives the answer that we choose."""

import click
import torch
from arguments import example
from PIL import Image
from transformers import AutoProcessor

from shardpipe import ShardedModel


@example("HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--image", type=click.Path(exists=True), help="By default, a plain red one.")
@click.option("--question", default="What colour is this?")
@click.option("--answer", default=" Blue.")
@click.option("--steps", default=5)
@click.option("--radius", default=0.06, help="The most that a value of `pixel_values` may change.")
def main(name, stages, image, question, answer, steps, radius):
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = ShardedModel.from_pretrained(name, vision=True, stages=stages, dtype=torch.float32)
    picture = Image.open(image).convert("RGB") if image else Image.new("RGB", (256, 256), "red")
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    asked, answered = (processor(text=[x], images=[[picture]], return_tensors="pt") for x in (text, text + answer))
    labels = answered.input_ids.clone()
    labels[:, : asked.input_ids.shape[1]] = -100

    def reply():
        ids = model.generate(**asked, max_new_tokens=4, do_sample=False)
        return processor.decode(ids[0, asked.input_ids.shape[1] :], skip_special_tokens=True)

    print(f"before: {reply()!r}")
    original, pixels = asked.pixel_values, answered.pixel_values.requires_grad_()
    for step in range(steps):
        print(f"step {step}: loss {model.forward_backward(**answered, labels=labels).loss:.3f}")
        with torch.no_grad():
            pixels.sub_(pixels.grad.sign(), alpha=radius / 4).clamp_(original - radius, original + radius)
        pixels.grad = None
    asked["pixel_values"] = pixels.detach()
    print(f"after: {reply()!r}")


if __name__ == "__main__":
    main()
