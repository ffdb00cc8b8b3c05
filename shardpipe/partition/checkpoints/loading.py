"""Loading a model straight onto its stages."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardpipe.compat.quantizers import is_quantized
from shardpipe.compat.vision import auto_class
from shardpipe.partition.anatomy import Anatomy, base_model, find_anatomy
from shardpipe.partition.checkpoints.outlines import (
    Trainable,
    Wishes,
    check_adapter,
    packed_outline,
    set_trainable,
    with_new_adapter,
)
from shardpipe.partition.checkpoints.reading import IN_FILE, Move, outlines_in, read_model, stored_dtype
from shardpipe.partition.checkpoints.sources import Source, find_file, find_source
from shardpipe.partition.checkpoints.steps import LoadingSteps
from shardpipe.partition.placement import Placement
from shardpipe.partition.waiting import HOST

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_META = torch.device("meta")


class Loading(TypedDict, total=False):
    """The keywords of `load_model` that we read ourselves. Any others are transformers'."""

    trainable: Trainable
    peft_config: "PeftConfig | None"
    vision: bool
    dtype: object


def load_config(name_or_path: str | os.PathLike[str], **hf_kwargs: object) -> PreTrainedConfig:
    """The config of a causal LM, or of a PEFT adapter's base model. No weights are read."""
    return find_source(name_or_path, **hf_kwargs).config


def load_model(
    name_or_path: str | os.PathLike[str],
    choose: Callable[[Anatomy], Placement],
    *,
    trainable: Trainable = False,
    peft_config: "PeftConfig | None" = None,
    move: Move,
    only_stage: int | None = None,
    offload: str | None = None,
    **hf_kwargs: object,
) -> nn.Module:
    """`choose` is shown the model on `meta`, before any weight is read.

    With `only_stage`, the parameters of other stages' parts stay on `meta`, unless they are tied to this stage's.
    """
    source = find_source(name_or_path, **hf_kwargs)
    check_adapter(peft_config, bool(source.adapter) or trainable is not False)
    trainable = trainable if isinstance(trainable, bool | str) else list(trainable)
    saved_config = _adapter_config(source, trainable) if source.adapter else None
    wishes = Wishes(
        source.options.get("quantization_config"), not source.adapter and trainable, peft_config or saved_config
    )
    if source.config.dtype is None:
        outline = _on_meta(source)
        plain = _without_quantization(source)
        source.config.dtype = stored_dtype(type(outline), plain, _config_for(outline, plain))
    outline, quantization = packed_outline(partial(_on_meta, source), source.config, wishes)
    planned = outline
    if wishes.peft_config is not None:
        planned = packed_outline(partial(_on_meta, source), source.config, wishes)[0]
    if saved_config is not None:
        with _META:
            planned = _with_adapter(planned, saved_config)
    set_trainable(planned, trainable)
    if peft_config is not None:
        with suppress(Exception):  # Some adapters cannot be made on `meta`. A fault in its config is raised below.
            planned = with_new_adapter(planned, peft_config)
    anatomy = find_anatomy(planned.eval())
    placement = choose(anatomy)
    if only_stage is not None and only_stage not in range(len(placement.devices)):
        raise ValueError(f"there is no stage {only_stage}: the model has {len(placement.devices)} stages.")

    stages = placement.stage_of_parts(anatomy)
    devices = {part: placement.devices[i] if only_stage in (None, i) else _META for part, i in stages.items()}
    home = placement.devices[only_stage or 0]
    visiting = [anatomy.blocks[i] for i in sorted(placement.visiting) if devices[anatomy.blocks[i]] != _META]
    device_map = {"": home, **devices, **_exceptions(outline, devices, anatomy.blocks, home)}
    if (
        quantization is None or quantization.is_stored
    ):  # Otherwise each block is quantized on its device, and then leaves.
        device_map |= dict.fromkeys(visiting, IN_FILE if offload == "disk" else HOST)
    ours = quantization if quantization and quantization.has_our_layers and not source.options["use_kernels"] else None
    absent = {part: outline.get_submodule(part) for part, device in devices.items() if device == _META}
    absent = {part: module for part, module in absent.items() if any(map(is_quantized, module.modules()))}
    steps = LoadingSteps(source, ours, absent, visiting, offload)
    read = source if ours is None else _without_quantization(source)
    if quantization is not None and getattr(quantization.config, "dequantize", False):
        read = replace(source, options=source.options | {"quantization_config": quantization.config})
    model = read_model(type(outline), read, _config_for(outline, read), device_map, move, steps)
    steps.finish(model)
    _settle(model, {"": home, **devices, **_exceptions(model, devices, anatomy.blocks, home)}, move, visiting)
    if saved_config is not None:
        model = _load_adapter(_with_adapter(model, saved_config), source, home)
    set_trainable(model, trainable)
    if peft_config is not None:
        from peft import get_peft_model

        model = get_peft_model(model, peft_config)
    return model.eval()


def _on_meta(source: Source) -> PreTrainedModel:
    with _META:
        config = copy.deepcopy(source.config)
        return auto_class(config, source.vision).from_config(
            config, trust_remote_code=source.options["trust_remote_code"]
        )


def _without_quantization(source: Source) -> Source:
    config = copy.deepcopy(source.config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return replace(source, config=config, options=source.options | {"quantization_config": None})


def _config_for(outline: PreTrainedModel, source: Source) -> PreTrainedConfig:
    """The causal LM of some models of text and images takes the text's config alone."""
    config = source.config
    if type(outline.config) is not type(config):
        config = copy.deepcopy(config.get_text_config())
        config.dtype = source.config.dtype
        if getattr(source.config, "quantization_config", None):
            config.quantization_config = source.config.quantization_config
    return config


def _exceptions(
    model: nn.Module, devices: dict[str, torch.device], blocks: Iterable[str], home: torch.device
) -> dict[str, torch.device]:
    """The tensors that do not go where their part does: tied weights, and buffers that every rank needs."""
    owners: dict[Tensor, torch.device] = {}
    for part, device in devices.items():
        if device != _META:
            owners.update({weight: device for weight in model.get_submodule(part).parameters() if weight not in owners})
    exceptions: dict[str, torch.device] = {}
    for part, device in devices.items():
        module = model.get_submodule(part)
        weights = module.named_parameters(part, remove_duplicate=False)
        exceptions |= {name: owners[weight] for name, weight in weights if owners.get(weight, device) != device}
        if device == _META and part not in blocks:
            exceptions |= {name: home for name, _ in module.named_buffers(part)}
    return exceptions


def _settle(model: nn.Module, device_map: dict[str, torch.device], move: Move, visiting: list[str]) -> None:
    """Place what transformers computed on the host, and the weights that it found not to be tied after all."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers(remove_duplicate=False)]:
        entry = name
        while entry not in device_map:
            entry = entry.rpartition(".")[0]
        device = device_map[entry]
        if tensor.device != device and entry not in visiting:
            moved = tensor.detach().to(_META) if device == _META else move(tensor.detach(), device)
            owner, _, field = name.rpartition(".")
            is_weight = isinstance(tensor, nn.Parameter)
            setattr(model.get_submodule(owner), field, nn.Parameter(moved, False) if is_weight else moved)


def _adapter_config(source: Source, trainable: Trainable) -> "PeftConfig":
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{source.adapter!r} is a PEFT adapter: run `pip install 'shardpipe[peft]'`.") from error
    config = peft.PeftConfig.from_pretrained(source.adapter, **source.adapter_options)
    config.base_model_name_or_path = None  # PEFT fills it in.
    config.inference_mode = config.is_prompt_learning or not trainable  # A saved prompt needs no initial text.
    return config


def _with_adapter(model: PreTrainedModel, config: "PeftConfig") -> "PeftModel":
    from peft import get_peft_model

    return get_peft_model(model, copy.deepcopy(config))


def _load_adapter(model: "PeftModel", source: Source, home: torch.device) -> "PeftModel":
    # PEFT does not name a damaged file, and looks on the Hub for one that a folder lacks.
    name, usual = str(source.adapter), "adapter_model.safetensors"
    files = (find_file(name, file, source.adapter_options) for file in (usual, "adapter_model.bin"))
    outlines_in(next(filter(None, files), f"{name}/{usual}"))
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
