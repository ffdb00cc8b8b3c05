"""The private steps of transformers' models that we call or replace: in loading, masks, the loss and `generate`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

from torch import Tensor, nn
from transformers import AttentionMaskInterface, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING

from shardpipe.compat.copies import shallow_copy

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


def register_mask_builder(name: str, build: Callable[..., Tensor | None]) -> None:
    if name not in AttentionMaskInterface._global_mapping:
        AttentionMaskInterface.register(name, build)


def with_attention(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    """A shallow copy that names another attention. The usual setter would also change the shared sub-configs."""
    result = copy.copy(config)
    vars(result)["_attn_implementation_internal"] = name
    return result


def is_eager(model: PreTrainedModel, block: nn.Module) -> bool:
    """Whether `block` is one of transformers' own blocks, and writes its attention out instead of calling a kernel."""
    return model.config.get_text_config()._attn_implementation == "eager" and is_from_transformers(type(block).forward)


def loss_function_of(model: PreTrainedModel) -> Callable[..., Tensor]:
    """The property `loss_function`, without the warning that it logs for each type that names no loss."""
    quiet = shallow_copy(model)
    if model.loss_type not in LOSS_MAPPING:
        vars(quiet)["loss_type"] = "ForCausalLM"
    return cast(PreTrainedModel, quiet).loss_function


def set_loss_function(model: PreTrainedModel, function: Callable[..., Tensor]) -> None:
    """Also for a class that overrides the property, and gives it no setter."""
    PreTrainedModel.loss_function.fset(model, function)


def is_from_transformers(function: object) -> bool:
    """Whether it and all that it wraps were written there. `functools.wraps` gives any wrapper that `__module__`."""
    if not inspect.isfunction(function) or not function.__globals__["__name__"].startswith(("transformers.", "torch.")):
        return False
    return not hasattr(function, "__wrapped__") or is_from_transformers(function.__wrapped__)


def read_generation_config(
    model: PreTrainedModel, keywords: Mapping[str, object]
) -> tuple[GenerationConfig, dict[str, object]]:
    """The config that `generate(**keywords)` would use, and the keywords that it would pass to the model."""
    return model._prepare_generation_config(**{"generation_config": None, **keywords})
