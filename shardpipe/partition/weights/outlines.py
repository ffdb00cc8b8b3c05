"""A model on `meta` as it will be once it is loaded: packed, with its adapter, and with its flags set."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from shardpipe.compat.peft_models import LanguageModel, train_only_adapters
from shardpipe.compat.quantizers import has_packed_weight
from shardpipe.partition.model.patterns import matching_modules
from shardpipe.partition.weights.quantized_formats import Quantization, find_quantization
from shardpipe.partition.weights.quantized_layers import Fp8Linear, Packed, reads_weights

if TYPE_CHECKING:
    from peft import PeftConfig

Trainable = bool | str | Iterable[str]


class Wishes(NamedTuple):
    """What the user asks of a model, beside its dtype."""

    quantization_config: object = None
    trainable: Trainable = False
    peft_config: "PeftConfig | None" = None


def check_adapter(peft_config: "PeftConfig | None", trains_otherwise: bool) -> None:
    if peft_config is not None and trains_otherwise:
        raise ValueError(
            "`peft_config` adds a new adapter and trains only that: give a base model, and no `trainable`."
        )


def set_trainable(model: LanguageModel, trainable: Trainable) -> None:
    """Freeze all but the modules that match. `True` is every weight, or those of a PEFT model's adapter."""
    modules = [] if isinstance(trainable, bool) else list(map(model.get_submodule, matching_modules(model, trainable)))
    model.requires_grad_(False)
    if trainable is True and not hasattr(model, "active_peft_config"):
        modules = [model]
    elif trainable is True and model.active_peft_config.is_prompt_learning:
        modules = [model.prompt_encoder]
    elif trainable is True:
        train_only_adapters(model)
    parts = {part for module in modules for part in module.modules()}
    for name, part in model.named_modules():
        if part in parts and (isinstance(part, Packed) or has_packed_weight(part)):
            raise ValueError(
                f"`trainable` names {name}, whose weights are quantized and cannot be trained: add an adapter with "
                "`peft_config`, or name only modules that are not quantized, such as norms."
            )
    for weight in (weight for part in parts for weight in part.parameters(recurse=False)):
        weight.requires_grad_(weight.is_floating_point())


def packed_outline(
    build: Callable[[], PreTrainedModel], config: PreTrainedConfig, wishes: Wishes
) -> tuple[PreTrainedModel, Quantization | None]:
    """`build` makes the model on `meta`. FP8 and MXFP4 layers that are to be trained are unpacked for good."""
    model, quantization = build(), find_quantization(config, wishes.quantization_config)
    if quantization is None:
        return model, None
    quantization.pack_outline(model)
    if quantization.has_our_layers and quantization.is_stored and _trains_packed(model, wishes):
        return build(), quantization.unpacked()
    return model, quantization


def _trains_packed(model: PreTrainedModel, wishes: Wishes) -> bool:
    if getattr(wishes.peft_config, "target_parameters", None) or wishes.trainable is True:
        return True
    if wishes.peft_config is not None and reads_weights(wishes.peft_config):
        return any(isinstance(part, Fp8Linear) for part in model.modules())
    names = [] if wishes.trainable is False else matching_modules(model, wishes.trainable)
    return any(isinstance(part, Packed) for name in names for part in model.get_submodule(name).modules())


def with_new_adapter(outline: LanguageModel, peft_config: "PeftConfig") -> LanguageModel:
    """In place. A soft prompt's few weights are left out, since its start may be read from the model's."""
    from peft import get_peft_model

    if peft_config.is_prompt_learning:
        return outline.requires_grad_(False)
    config = copy.deepcopy(peft_config)
    if hasattr(config, "init_lora_weights"):  # Some starts are computed from the model's weights.
        config.init_lora_weights = True
    with torch.random.fork_rng(devices=[]), torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real adapter gives the same ones.
        return get_peft_model(outline, config)
