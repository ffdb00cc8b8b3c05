"""Loading a PEFT adapter from its folder."""

import copy
import warnings
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from shardpipe.partition.model.anatomy import SCORE_NAMES, base_model
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.weights.heads import check_task, check_unused
from shardpipe.partition.weights.outlines import Trainable
from shardpipe.partition.weights.reading import outlines_in
from shardpipe.partition.weights.sources import Source, find_file

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel


def adapter_config(source: Source, trainable: Trainable) -> "PeftConfig":
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{source.adapter!r} is a PEFT adapter: run `pip install 'shardpipe[peft]'`.") from error
    config = peft.PeftConfig.from_pretrained(source.adapter, **source.adapter_options)
    check_task(config, source.task)
    config.base_model_name_or_path = None  # PEFT fills it in.
    config.inference_mode = config.is_prompt_learning or not trainable  # A saved prompt needs no initial text.
    return config


def with_adapter(model: PreTrainedModel, config: "PeftConfig") -> "PeftModel":
    from peft import get_peft_model

    return get_peft_model(model, copy.deepcopy(config))


def _stored(source: Source) -> dict[str, torch.Tensor]:
    """On `meta`. PEFT does not name a damaged file, and looks on the Hub for one that a folder lacks."""
    name, usual = str(source.adapter), "adapter_model.safetensors"
    files = (find_file(name, file, source.adapter_options) for file in (usual, "adapter_model.bin"))
    stored = outlines_in(next(filter(None, files), f"{name}/{usual}"))
    return {key.removeprefix("base_model.").removeprefix("model."): x for key, x in stored.items()}


def saved_label_count(source: Source) -> int | None:
    """If an adapter holds a classifier's head. Neither its config nor a causal LM's says how many labels that has."""
    if source.adapter is None or source.task is not Task.CLASSIFIER:
        return None
    stored = _stored(source)
    return next((len(stored[key]) for name in SCORE_NAMES if (key := f"{name}.weight") in stored), None)


def load_adapter(model: "PeftModel", source: Source, home: torch.device) -> "PeftModel":
    check_unused(str(source.adapter), {key: x.shape for key, x in _stored(source).items()}, base_model(model))
    if model.active_peft_config.is_prompt_learning:  # Every rank needs the prompt.
        model.prompt_encoder.to_empty(device=home)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # Those of other ranks.
        report = model.load_adapter(source.adapter, "default", torch_device="cpu", **source.adapter_options)
    if report.missing_keys:
        raise ValueError(
            f"{source.adapter!r} lacks {', '.join(report.missing_keys[:8])}: "
            f"check that it was made for this {type(base_model(model)).__name__}."
        )
    return model
