"""The model that a plan is made for: on `meta`, from a model, a config or a name."""

import copy
import os
from functools import partial
from typing import TypeAlias

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardpipe.compat.peft_models import LanguageModel
from shardpipe.compat.vision import sees_images
from shardpipe.partition.model.anatomy import base_model
from shardpipe.partition.model.tasks import AutoClass, Task, task_of, task_of_auto_class
from shardpipe.partition.planning.tracing import on_meta
from shardpipe.partition.weights.heads import adapter_task, check_task, choose_task
from shardpipe.partition.weights.outlines import (
    Wishes,
    check_adapter,
    packed_outline,
    set_trainable,
    with_new_adapter,
)
from shardpipe.partition.weights.sources import check_vision, find_source

Plannable: TypeAlias = nn.Module | PreTrainedConfig | str | os.PathLike[str]


def outline_of(
    model: Plannable,
    dtype: torch.dtype | None,
    vision: bool,
    auto_class: AutoClass | None,
    hf_kwargs: dict[str, object],
    wishes: Wishes | None = None,
) -> LanguageModel:
    """Without `wishes`, no quantizer is involved."""
    peft_config = None if wishes is None else wishes.peft_config
    if isinstance(model, str | os.PathLike):
        source = find_source(model, auto_class=auto_class, peft_config=peft_config, **hf_kwargs)
        model, task = source.config, source.task
    elif hf_kwargs:
        raise TypeError(f"make_plan has no option {', '.join(hf_kwargs)}; options for loading go only with a name.")
    elif isinstance(model, PreTrainedConfig):
        task = choose_task(model.name_or_path or model.model_type, model, auto_class, adapter_task(peft_config))
    if isinstance(model, nn.Module):
        wrapped: LanguageModel = getattr(model, "module", model)  # Of a ShardedModel.
        check_vision(wrapped.config, vision)
        task = task_of(base_model(wrapped))
        if auto_class is not None and task_of_auto_class(auto_class) is not task:
            raise ValueError(f"this model is a {task.noun} already: give `auto_class` with a name or a config.")
        has_adapter = hasattr(wrapped, "active_peft_config")
        if wishes is None or wishes.quantization_config is None:
            return _as_wished(on_meta(wrapped, dtype), wishes)
        if has_adapter:
            raise ValueError("`quantization_config` is for a base model: give that, and the adapter as `peft_config`.")
        model, dtype, vision = wrapped.config, dtype or wrapped.dtype, sees_images(wrapped.config)
    check_vision(model, vision)
    build = partial(_from_config, model, task, dtype, vision, hf_kwargs.get("trust_remote_code", False))
    return build() if wishes is None else _as_wished(packed_outline(build, model, wishes)[0], wishes)


def _from_config(
    config: PreTrainedConfig, task: Task, dtype: torch.dtype | None, vision: bool, trust: object
) -> PreTrainedModel:
    dtype = dtype or config.dtype or torch.float32
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        auto = task.auto_class(config, vision)
        return auto.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust).eval()


def _as_wished(outline: LanguageModel, wishes: Wishes | None) -> LanguageModel:
    has_adapter = hasattr(outline, "active_peft_config")
    if wishes is not None and wishes.peft_config is not None:
        check_adapter(wishes.peft_config, has_adapter)
        check_task(wishes.peft_config, task_of(outline))
        return with_new_adapter(outline, wishes.peft_config).eval()
    if wishes is not None and (wishes.trainable is not False or not has_adapter):
        set_trainable(outline, wishes.trainable)
    return outline
