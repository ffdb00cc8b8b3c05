"""What a Hub name or a folder holds: a causal model's config, and perhaps a PEFT adapter over that model."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub import errors
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from shardpipe.compat.vision import sees_images
from shardpipe.partition.model.tasks import Task, is_causal
from shardpipe.partition.weights.heads import adapter_task, choose_task

if TYPE_CHECKING:
    from peft import PeftConfig

_HUB_KEYWORDS = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"}
_WEIGHT_KEYWORDS = {"variant", "use_safetensors", "weights_only", "key_mapping", "generation_config", "use_kernels"}
_WEIGHT_KEYWORDS |= {"kernel_config", "quantization_config"}

# The first that fits is used: a gated repository is also "not found".
_CAUSES: dict[type[Exception] | tuple[type[Exception], ...], str] = {
    errors.GatedRepoError: "is gated: accept its terms on its Hub page, then run `hf auth login` or pass `token`.",
    errors.RevisionNotFoundError: "has no such `revision`: name one of its branches, tags or commits.",
    (errors.RepositoryNotFoundError, errors.HFValidationError): (
        "is neither a folder nor a model on the Hub: check the spelling, or pass `token` if it is private."
    ),
    errors.LocalEntryNotFoundError: (
        "is not a folder, is not in the cache, and cannot be downloaded: "
        "check the network and that offline mode (HF_HUB_OFFLINE, `local_files_only`) is off."
    ),
}


@dataclass(frozen=True)
class Source:
    name: str  # Of the base model.
    config: PreTrainedConfig  # Its `dtype` is the one to load in, or None for that of the weights.
    options: dict[str, object]  # For transformers' `from_pretrained`.
    adapter: str | None
    adapter_options: dict[str, object]
    vision: bool  # The vision tower is wanted, also where the text has a class of its own.
    task: Task


@contextmanager
def clear_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, errors.HFValidationError) as error:
        for kind, message in _CAUSES.items():
            if isinstance(error, kind) or isinstance(error.__cause__, kind):
                raise OSError(f"{name!r} {message}") from error
        raise


def find_file(name: str, file: str, hub: dict[str, object]) -> str | None:
    """None also if the Hub refuses or cannot be reached: a model in the cache must still load then."""
    kinds = ("missing_entries", "gated_repo", "connection_errors")
    return cached_file(name, file, **hub, **{f"_raise_exceptions_for_{kind}": False for kind in kinds})


def find_source(
    name_or_path: str | os.PathLike[str],
    *,
    vision: object = False,
    auto_class: object = None,
    peft_config: "PeftConfig | None" = None,
    **hf_kwargs: object,
) -> Source:
    name, adapter, task_type = os.path.expanduser(name_or_path), None, adapter_task(peft_config)
    hub = adapter_hub = {key: hf_kwargs.pop(key) for key in _HUB_KEYWORDS & set(hf_kwargs)}
    with clear_hub_errors(name):
        adapter_file = find_file(name, "adapter_config.json", hub)
    if adapter_file is not None:
        adapter, settings = name, json.loads(Path(adapter_file).read_bytes())
        task_type = settings.get("task_type")
        # As in transformers, an adapter that was saved beside a model belongs to that model.
        if not (os.path.isdir(name) and Path(adapter_file).with_name("config.json").exists()):
            name = settings.get("base_model_name_or_path")
            hub = {**hub, "revision": settings.get("revision"), "subfolder": ""}
            if not name:
                raise ValueError(f"{adapter_file} names no base model: fill in its `base_model_name_or_path`.")
    options = {key: hf_kwargs.pop(key) for key in _WEIGHT_KEYWORDS & set(hf_kwargs)}
    options |= {**hub, "trust_remote_code": hf_kwargs.pop("trust_remote_code", False)}
    options.setdefault("use_kernels", False)  # They are code from the Hub, chosen for a single device.
    with clear_hub_errors(name):
        config = _read_config(name, hub, options["trust_remote_code"], hf_kwargs)
    _check_causal(name, config)
    task = choose_task(name, config, auto_class, task_type)
    check_vision(config, bool(vision))
    return Source(name, config, options, adapter, adapter_hub, bool(vision), task)


def _read_config(
    name: str, hub: dict[str, object], trust_remote_code: object, changes: dict[str, object]
) -> PreTrainedConfig:
    if "torch_dtype" in changes:  # A config would take it for one of its fields, without the checks below.
        raise TypeError("torch_dtype: not an option of `from_pretrained`. Pass `dtype`.")
    dtype = changes.pop("dtype", None) or "auto"
    config: PreTrainedConfig | str = changes.pop("config", None) or name
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
        for key in {"attn_implementation", "experts_implementation"} & set(changes):
            setattr(config, f"_{key}", changes.pop(key))
    elif not os.path.isfile(config) and cached_file(config, "config.json", **hub) is None:
        if os.path.isfile(os.path.join(config, "prompt_layout.json")):
            raise OSError(
                f"{name!r} holds a prompt that PEFT cannot place: load its model by name, and use the folder with "
                "`SoftPrompt.from_pretrained` or `shardpipe generate --prompt`."
            )
        raise OSError(f"{name!r} has no config.json: name the folder that `save_pretrained` wrote, or a `subfolder`.")
    else:
        config, changes = AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **hub, **changes
        )
    if unknown := sorted(set(changes) - _HUB_KEYWORDS - {"name_or_path", "_from_auto"}):
        raise TypeError(
            f"{', '.join(unknown)}: neither an option of `from_pretrained` nor a field of {type(config).__name__}. "
            "Check the spelling; devices are chosen with `stages`."
        )
    if dtype != "auto":
        config.dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if not (isinstance(config.dtype, torch.dtype) and config.dtype.is_floating_point):
            raise ValueError(f'`dtype` is {dtype!r}: use "float32", "bfloat16", "float16" or "auto".')
    return config


def check_vision(config: PreTrainedConfig, vision: bool) -> None:
    if vision and not sees_images(config):
        raise ValueError(f"`vision` is set, but a {config.model_type} model takes no images: leave it out.")


def _check_causal(name: str, config: PreTrainedConfig) -> None:
    if not is_causal(config):
        raise ValueError(
            f"{name!r} is a {config.model_type} model, not a causal LM: "
            "name a model that predicts the next token, such as GPT-2 or Llama."
        )
