"""The private steps of transformers' models that we call or replace: in loading, masks, the loss and `generate`."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor
from transformers import AttentionMaskInterface, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo


def load_with(
    model_class: type[PreTrainedModel], read_weights: Callable[..., object], name: str, **options: object
) -> PreTrainedModel:
    """`from_pretrained`, in which `read_weights(model, state, paths, settings)` fills the model. No adapter is read."""
    changes = {
        "_load_pretrained_model": staticmethod(read_weights),
        "load_adapter": lambda *_, **__: None,
        "__module__": model_class.__module__,  # transformers reads the module's source to see what it supports.
    }
    reader: type[PreTrainedModel] = type(model_class.__name__, (model_class,), changes)
    model = reader.from_pretrained(name, **options)
    model.__class__ = model_class
    return model


def drop_ignored_keys(model: PreTrainedModel, report: "LoadStateDictInfo") -> None:
    """Take from `report` the missing and unexpected weights that the model's class says are harmless."""
    model._adjust_missing_and_unexpected_keys(report)


def register_mask_builder(name: str, build: Callable[..., Tensor]) -> None:
    if name not in AttentionMaskInterface._global_mapping:
        AttentionMaskInterface.register(name, build)


def with_attention(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    """A shallow copy that names another attention. The usual setter would also change the shared sub-configs."""
    result = copy.copy(config)
    vars(result)["_attn_implementation_internal"] = name
    return result


def loss_function_of(model: PreTrainedModel) -> Callable[..., Tensor]:
    """As the property `loss_function`, which logs a warning for each type that names no loss."""
    return getattr(model, "_loss_function", LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss))


def set_loss_function(model: PreTrainedModel, function: Callable[..., Tensor]) -> None:
    """Also for a class that overrides the property, and gives it no setter."""
    vars(model)["_loss_function"] = function


def read_generation_config(
    model: PreTrainedModel, keywords: Mapping[str, object]
) -> tuple[GenerationConfig, dict[str, object]]:
    """The config that `generate(**keywords)` would use, and the keywords that it would pass to the model."""
    return model._prepare_generation_config(**{"generation_config": None, **keywords})
