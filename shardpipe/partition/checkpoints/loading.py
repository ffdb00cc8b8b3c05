"""Loading a model straight onto its stages."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable
from itertools import chain
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardpipe.compat.peft_models import LanguageModel, train_only_adapters
from shardpipe.compat.vision import auto_class
from shardpipe.partition.anatomy import Anatomy, base_model, find_anatomy
from shardpipe.partition.checkpoints.reading import Move, outlines_in, read_model, stored_dtype
from shardpipe.partition.checkpoints.sources import Source, find_file, find_source
from shardpipe.partition.patterns import matching_modules
from shardpipe.partition.placement import Placement

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

Trainable = bool | str | Iterable[str]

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
    for weight in chain.from_iterable(module.parameters() for module in modules):
        weight.requires_grad_(weight.is_floating_point())


def load_model(
    name_or_path: str | os.PathLike[str],
    choose: Callable[[Anatomy], Placement],
    *,
    trainable: Trainable = False,
    peft_config: "PeftConfig | None" = None,
    move: Move,
    only_stage: int | None = None,
    **hf_kwargs: object,
) -> nn.Module:
    """`choose` is shown the model on `meta`, before any weight is read.

    With `only_stage`, the parameters of other stages' parts stay on `meta`, unless they are tied to this stage's.
    """
    source = find_source(name_or_path, **hf_kwargs)
    if peft_config is not None and (source.adapter or trainable is not False):
        raise ValueError(
            "`peft_config` adds a new adapter and trains only that: give a base model, and no `trainable`."
        )
    trainable = trainable if isinstance(trainable, bool | str) else list(trainable)
    outline = _on_meta(source)
    if source.config.dtype is None:
        source.config.dtype = stored_dtype(type(outline), source, _config_for(outline, source))
        outline = _on_meta(source)
    with _META:
        planned = _with_adapter(_on_meta(source), source, trainable) if source.adapter else outline
    set_trainable(planned, trainable)
    anatomy = find_anatomy(planned.eval())
    placement = choose(anatomy)
    if only_stage is not None and only_stage not in range(len(placement.devices)):
        raise ValueError(f"there is no stage {only_stage}: the model has {len(placement.devices)} stages.")

    stages = placement.stage_of_parts(anatomy)
    devices = {part: placement.devices[i] if only_stage in (None, i) else _META for part, i in stages.items()}
    home = placement.devices[only_stage or 0]
    device_map = {"": home, **devices, **_exceptions(outline, devices, anatomy.blocks, home)}
    model = read_model(type(outline), source, _config_for(outline, source), device_map, move)
    _settle(model, {"": home, **devices, **_exceptions(model, devices, anatomy.blocks, home)}, move)
    if source.adapter:
        model = _load_adapter(_with_adapter(model, source, trainable), source, home)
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


def _settle(model: nn.Module, device_map: dict[str, torch.device], move: Move) -> None:
    """Place what transformers computed on the host, and the weights that it found not to be tied after all."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers(remove_duplicate=False)]:
        entry = name
        while entry not in device_map:
            entry = entry.rpartition(".")[0]
        device = device_map[entry]
        if tensor.device != device:
            moved = tensor.detach().to(_META) if device == _META else move(tensor.detach(), device)
            owner, _, field = name.rpartition(".")
            is_weight = isinstance(tensor, nn.Parameter)
            setattr(model.get_submodule(owner), field, nn.Parameter(moved, False) if is_weight else moved)


def _with_adapter(model: PreTrainedModel, source: Source, trainable: Trainable) -> "PeftModel":
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{source.adapter!r} is a PEFT adapter: run `pip install 'shardpipe[peft]'`.") from error
    config = peft.PeftConfig.from_pretrained(source.adapter, **source.adapter_options)
    config.base_model_name_or_path = None  # PEFT fills it in.
    config.inference_mode = config.is_prompt_learning or not trainable  # A saved prompt needs no initial text.
    return peft.get_peft_model(model, config)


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
