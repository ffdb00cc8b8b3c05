"""The model that a plan is made for: on `meta`, from a model, a config or a name."""

import copy
import os
from typing import TypeAlias

import torch
from torch import nn
from transformers import PreTrainedConfig

from shardpipe.compat.peft_models import LanguageModel
from shardpipe.compat.vision import auto_class
from shardpipe.partition.checkpoints.loading import load_config
from shardpipe.partition.checkpoints.sources import check_vision
from shardpipe.partition.planning.tracing import on_meta

Plannable: TypeAlias = nn.Module | PreTrainedConfig | str | os.PathLike[str]


def outline_of(
    model: Plannable, dtype: torch.dtype | None, vision: bool, hf_kwargs: dict[str, object]
) -> LanguageModel:
    if isinstance(model, str | os.PathLike):
        model = load_config(model, **hf_kwargs)
    elif hf_kwargs:
        raise TypeError(f"make_plan has no option {', '.join(hf_kwargs)}; options for loading go only with a name.")
    if isinstance(model, nn.Module):
        wrapped: LanguageModel = getattr(model, "module", model)
        check_vision(wrapped.config, vision)
        return on_meta(wrapped, dtype)  # A ShardedModel is planned as the model that it wraps.
    check_vision(model, vision)
    dtype, trust = dtype or model.dtype or torch.float32, hf_kwargs.get("trust_remote_code", False)
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        auto = auto_class(model, vision)
        return auto.from_config(copy.deepcopy(model), dtype=dtype, trust_remote_code=trust).eval()
