"""The model that a plan is made for: on `meta`, from a model, a config or a name."""

import copy
import os
from functools import partial
from typing import TypeAlias

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardpipe.compat.peft_models import LanguageModel
from shardpipe.compat.vision import auto_class, sees_images
from shardpipe.partition.planning.tracing import on_meta
from shardpipe.partition.weights.loading import load_config
from shardpipe.partition.weights.outlines import (
    Wishes,
    check_adapter,
    packed_outline,
    set_trainable,
    with_new_adapter,
)
from shardpipe.partition.weights.sources import check_vision

Plannable: TypeAlias = nn.Module | PreTrainedConfig | str | os.PathLike[str]


def outline_of(
    model: Plannable,
    dtype: torch.dtype | None,
    vision: bool,
    hf_kwargs: dict[str, object],
    wishes: Wishes | None = None,
) -> LanguageModel:
    """Without `wishes`, no quantizer is involved."""
    if isinstance(model, str | os.PathLike):
        model = load_config(model, **hf_kwargs)
    elif hf_kwargs:
        raise TypeError(f"make_plan has no option {', '.join(hf_kwargs)}; options for loading go only with a name.")
    if isinstance(model, nn.Module):
        wrapped: LanguageModel = getattr(model, "module", model)  # Of a ShardedModel.
        check_vision(wrapped.config, vision)
        has_adapter = hasattr(wrapped, "active_peft_config")
        if wishes is None or wishes.quantization_config is None:
            return _as_wished(on_meta(wrapped, dtype), wishes)
        if has_adapter:
            raise ValueError("`quantization_config` is for a base model: give that, and the adapter as `peft_config`.")
        model, dtype, vision = wrapped.config, dtype or wrapped.dtype, sees_images(wrapped.config)
    check_vision(model, vision)
    build = partial(_from_config, model, dtype, vision, hf_kwargs.get("trust_remote_code", False))
    return build() if wishes is None else _as_wished(packed_outline(build, model, wishes)[0], wishes)


def _from_config(config: PreTrainedConfig, dtype: torch.dtype | None, vision: bool, trust: object) -> PreTrainedModel:
    dtype = dtype or config.dtype or torch.float32
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        auto = auto_class(config, vision)
        return auto.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust).eval()


def _as_wished(outline: LanguageModel, wishes: Wishes | None) -> LanguageModel:
    has_adapter = hasattr(outline, "active_peft_config")
    if wishes is not None and wishes.peft_config is not None:
        check_adapter(wishes.peft_config, has_adapter)
        return with_new_adapter(outline, wishes.peft_config).eval()
    if wishes is not None and (wishes.trainable is not False or not has_adapter):
        set_trainable(outline, wishes.trainable)
    return outline
