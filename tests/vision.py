"""Tiny vision-language models, batches such as their processors make, and the oracle for those."""

import copy
import inspect
import random

import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from tests.forests import padded
from tests.oracle import Expected, rows_alone
from tests.tiny_models import HIDDEN, VOCAB, randomized, shrunk_fields

TYPES = ["gemma3", "qwen3_vl", "qwen3_5", "llava", "idefics3", "smolvlm"]
IMAGE, OPENING, CLOSING = VOCAB - 1, VOCAB - 2, VOCAB - 3
TEXT = VOCAB - 8  # Text has ids below this.
_SIDE, _PATCH = 16, 4
_SIZES = {"image_size": _SIDE, "patch_size": _PATCH, "num_position_embeddings": 16, "mm_tokens_per_image": 4}
_SIZES |= {"window_size": _SIDE, "out_hidden_size": HIDDEN, "embed_dim": HIDDEN, "projection_dim": HIDDEN}
_SIZES |= {"max_image_size": 2 * _SIDE}
_IDS = {"image_token": IMAGE, "vision_start_token": OPENING, "video_token": VOCAB - 4}


def vision_config(model_type):
    default = CONFIG_MAPPING[model_type]()
    fields = shrunk_fields(default)
    for config, own in ((default, fields), (getattr(default, "vision_config", None), fields.get("vision_config"))):
        if own is not None:
            own |= {name: size for name, size in _SIZES.items() if type(vars(config).get(name)) is int}
            if hasattr(config, "deepstack_visual_indexes"):
                own |= {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    fields |= {name: _IDS[stem] for name in vars(default) if (stem := name.rpartition("_")[0]) in _IDS}
    config = type(default)(**copy.deepcopy(fields))
    if has_grid(config) and isinstance(rope := getattr(config.get_text_config(), "rope_parameters", None), dict):
        rope |= {"mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    return config


def vision_model(model_type, **text_fields):
    config = vision_config(model_type)
    config.get_text_config().update(text_fields)
    return randomized(AutoModelForImageTextToText, config)


def has_grid(config):
    return hasattr(getattr(config, "vision_config", None), "temporal_patch_size")


def make_image(model, seed):
    """Its keywords as a batch of one, and its count of tokens. Images on a grid differ in size."""
    generator, config = torch.Generator().manual_seed(seed), model.config
    keywords = inspect.signature(model.forward).parameters
    if has_grid(config):
        grid, vision = torch.tensor([[1, 2 + 2 * (seed % 2), 4]]), config.vision_config
        pixels = torch.randn(int(grid.prod()), 3 * vision.temporal_patch_size * _PATCH**2, generator=generator)
        image = {"pixel_values": pixels, "image_grid_thw": grid}
    elif "pixel_attention_mask" in keywords:
        pixels = torch.randn(1, 1, 3, _SIDE, _SIDE, generator=generator)
        image = {"pixel_values": pixels, "pixel_attention_mask": torch.ones(1, 1, _SIDE, _SIDE, dtype=torch.long)}
    else:
        image = {"pixel_values": torch.randn(1, 3, _SIDE, _SIDE, generator=generator)}
    if config.model_type in ("mistral3", "lighton_ocr"):
        image["image_sizes"] = torch.tensor([[_SIDE, _SIDE // (1 + seed % 2)]])
    image["pixel_values"] = image["pixel_values"].to(model.dtype)
    with torch.no_grad():
        features = model.model.get_image_features(**image, return_dict=True).pooler_output
    return image, sum(x.numel() // x.shape[-1] for x in features)


def _joined(images):
    """Of one row."""
    axis = int(images[0]["pixel_values"].ndim == 5)
    return {name: torch.cat([image[name] for image in images], axis) for name in images[0]}


class Conversations:
    """Each row is a list of parts: a list of ids, or the seed of an image."""

    def __init__(self, model, rows, side="right", needs_gradient=True):
        self.ids, self._images = [], []
        for parts in rows:
            ids, images = [], []
            for part in parts:
                if isinstance(part, int):
                    image, count = make_image(model, part)
                    images.append(image)
                    part = [OPENING, *[IMAGE] * count, CLOSING]
                ids += part
            self.ids.append(ids)
            self._images.append(_joined(images) if images else {})
        self.batch = padded(random.Random(0), self.ids, side=side)
        self.batch["labels"] = self.batch["input_ids"].masked_fill(self.batch["input_ids"] >= TEXT, -100)
        self._types = {"gemma3": "token_type_ids"}.get(model.config.model_type)
        self._types = "mm_token_type_ids" if has_grid(model.config) else self._types
        self.batch |= {self._types: (self.batch["input_ids"] == IMAGE).long()} if self._types else {}
        some = [row for row in self._images if row]
        self._is_nested = bool(some) and some[0]["pixel_values"].ndim == 5
        for name in some[0] if some else ():
            if self._is_nested:
                own = [row[name][0] if row else some[0][name][0, :0] for row in self._images]
                self.batch[name] = torch.nn.utils.rnn.pad_sequence(own, batch_first=True)
            else:
                self.batch[name] = torch.cat([row[name] for row in some])
        self.pixels = self.batch["pixel_values"].requires_grad_(needs_gradient) if some else None

    def images_of(self, row):
        """With the row's part of the batch's own pixels, so that the gradient lands there."""
        images = self._images[row]
        if not images:
            return {}
        if self._is_nested:
            return images | {"pixel_values": self.pixels[row : row + 1, : images["pixel_values"].shape[1]]}
        start = sum(len(each["pixel_values"]) for each in self._images[:row] if each)
        return images | {"pixel_values": self.pixels[start : start + len(images["pixel_values"])]}

    def inputs_of(self, row, ids):
        return self.images_of(row) | ({self._types: (ids == IMAGE).long()} if self._types else {})

    def alone(self, model, prompt_embeds=None, prompt_at=0):
        results, places = [], torch.as_tensor(prompt_at).expand(len(self.ids))
        for row in range(len(self.ids)):
            text = {name: self.batch[name][row : row + 1] for name in ("input_ids", "attention_mask", "labels")}
            prompt = {"prompt_embeds": prompt_embeds, "prompt_at": places[row]}
            results.append(rows_alone(model, **text, **prompt, from_ids=lambda ids, row=row: self.inputs_of(row, ids)))
        return Expected(*(torch.cat([vars(each)[name] for each in results]) for name in vars(results[0])))


def text(seed, length):
    return random.Random(seed).choices(range(3, TEXT), k=length)


MIXED = [
    [text(0, 5), 0, text(1, 4)],
    [text(2, 7)],
    [text(0, 5), 1, text(3, 2), 2, text(4, 3)],
    [3, text(5, 2)],
    [text(0, 5), text(6, 1)],
]
