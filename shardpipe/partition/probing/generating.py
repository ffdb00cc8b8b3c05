"""A few steps of a model's own `generate`. Its code for a cache may mishandle padding that its forward handles."""

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

_STEPS = 2  # The first fills the cache, and the second reads it.


def generated_logits(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    """[rows, steps, vocabulary]. Every row is given new tokens of id 0. `model` is a twin, and is changed."""
    vars(model).pop("prepare_inputs_for_generation", None)  # PEFT's, which is bound to the real model.
    model.generation_config = GenerationConfig()  # A checkpoint's may ask for sampling, or for a compiled forward.
    output = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=_STEPS,
        logits_processor=[lambda _, scores: torch.zeros_like(scores)],
        synced_gpus=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return torch.stack(output.logits, 1)
