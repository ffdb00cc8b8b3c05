"""Loading a model straight onto its stages."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardpipe.compat.quantizers import is_quantized
from shardpipe.partition.model.anatomy import Anatomy, find_anatomy
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.model.tasks import AutoClass
from shardpipe.partition.weights.heads import check_task
from shardpipe.partition.weights.offloaded import HOST
from shardpipe.partition.weights.outlines import (
    Trainable,
    Wishes,
    check_adapter,
    packed_outline,
    set_trainable,
    with_new_adapter,
)
from shardpipe.partition.weights.quantized_formats import Quantization
from shardpipe.partition.weights.reading import IN_FILE, Move, read_model, stored_dtype
from shardpipe.partition.weights.saved_adapters import adapter_config, load_adapter, saved_label_count, with_adapter
from shardpipe.partition.weights.sources import Source, find_source
from shardpipe.partition.weights.steps import LoadingSteps

if TYPE_CHECKING:
    from peft import PeftConfig

_META = torch.device("meta")


class Loading(TypedDict, total=False):
    """The keywords of `load_model` that we read ourselves. Any others are transformers'."""

    trainable: Trainable
    peft_config: "PeftConfig | None"
    vision: bool
    auto_class: AutoClass | None
    dtype: object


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
    source = find_source(name_or_path, peft_config=peft_config, **hf_kwargs)
    if peft_config is not None:
        check_task(peft_config, source.task)
    if labels := saved_label_count(source):
        source.config.num_labels = labels
    check_adapter(peft_config, bool(source.adapter) or trainable is not False)
    trainable = trainable if isinstance(trainable, bool | str) else list(trainable)
    saved_config = adapter_config(source, trainable) if source.adapter else None
    wishes = Wishes(
        source.options.get("quantization_config"), not source.adapter and trainable, peft_config or saved_config
    )
    if source.config.dtype is None:
        outline, plain = _on_meta(source), _without_quantization(source)
        source.config.dtype = stored_dtype(type(outline), plain, _config_for(outline, plain))
    make_outline = partial(packed_outline, partial(_on_meta, source), source.config, wishes)
    outline, quantization = make_outline()
    # An adapter changes an outline in place, and the checkpoint's names are those of the plain one.
    planned = outline if wishes.peft_config is None else make_outline()[0]
    planned, is_unplanned = _as_it_will_be(planned, trainable, saved_config, peft_config)
    anatomy = find_anatomy(planned.eval())
    placement = choose(anatomy)
    if only_stage is not None and only_stage not in range(len(placement.devices)):
        raise ValueError(f"there is no stage {only_stage}: the model has {len(placement.devices)} stages.")

    with torch.random.fork_rng(devices=[], enabled=only_stage is not None):
        if only_stage is not None:  # A new head must be the same on every rank, whatever their seeds are.
            torch.default_generator.manual_seed(0)
        model = _read_onto(source, outline, quantization, _Places.of(anatomy, placement, only_stage), move, offload)
    if saved_config is not None:
        model = load_adapter(with_adapter(model, saved_config), source, placement.devices[only_stage or 0])
    set_trainable(model, trainable)
    if peft_config is not None:
        from peft import get_peft_model

        model = get_peft_model(model, peft_config)
    if is_unplanned:
        warnings.warn(
            "this adapter cannot be made without the model's weights, so the plan leaves out its memory and its "
            "backward: leave room for them with `max_memory`.",
            stacklevel=2,
        )
    return model.eval()


def _as_it_will_be(
    outline: PreTrainedModel, trainable: Trainable, saved_config: "PeftConfig | None", new_config: "PeftConfig | None"
) -> tuple[nn.Module, bool]:
    """The outline with its adapter and its flags, and whether a new adapter had to be left out."""
    if saved_config is not None:
        with _META:
            outline = with_adapter(outline, saved_config)
    set_trainable(outline, trainable)
    try:
        return outline if new_config is None else with_new_adapter(outline, new_config), False
    except Exception:  # Some adapters cannot be made on `meta`. A fault in the config is raised for the real model.
        return outline, True


class _Places(NamedTuple):
    """Where this process puts each part. Those of other ranks are on `meta`."""

    devices: dict[str, torch.device]
    home: torch.device  # For all that is in no part.
    blocks: tuple[str, ...]
    offloaded: list[str]

    @classmethod
    def of(cls, anatomy: Anatomy, placement: Placement, only_stage: int | None) -> "_Places":
        stages = placement.stage_of_parts(anatomy)
        devices = {part: placement.devices[i] if only_stage in (None, i) else _META for part, i in stages.items()}
        offloaded = [anatomy.blocks[i] for i in sorted(placement.offloaded) if devices[anatomy.blocks[i]] != _META]
        return cls(devices, placement.devices[only_stage or 0], anatomy.blocks, offloaded)

    def device_map(self, model: nn.Module) -> dict[str, torch.device]:
        return {"": self.home, **self.devices, **_exceptions(model, self.devices, self.blocks, self.home)}


def _read_onto(
    source: Source,
    outline: PreTrainedModel,
    quantization: Quantization | None,
    places: _Places,
    move: Move,
    offload: str | None,
) -> PreTrainedModel:
    device_map = places.device_map(outline)
    if quantization is None or quantization.is_stored:  # Otherwise a block is quantized on its device, and then leaves.
        device_map |= dict.fromkeys(places.offloaded, IN_FILE if offload == "disk" else HOST)
    ours = quantization if quantization and quantization.has_our_layers and not source.options["use_kernels"] else None
    absent = {part: outline.get_submodule(part) for part, device in places.devices.items() if device == _META}
    absent = {part: module for part, module in absent.items() if any(map(is_quantized, module.modules()))}
    steps = LoadingSteps(
        source, ours, absent, places.offloaded, offload, adapter_has_head=bool(saved_label_count(source))
    )
    read = source if ours is None else _without_quantization(source)
    if quantization is not None and getattr(quantization.config, "dequantize", False):
        read = replace(source, options=source.options | {"quantization_config": quantization.config})
    model = read_model(type(outline), read, _config_for(outline, read), device_map, move, steps)
    steps.finish(model)
    _settle(model, places.device_map(model), move, places.offloaded)
    return model


def _on_meta(source: Source) -> PreTrainedModel:
    with _META:
        config = copy.deepcopy(source.config)
        return source.task.auto_class(config, source.vision).from_config(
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


def _settle(model: nn.Module, device_map: dict[str, torch.device], move: Move, offloaded: list[str]) -> None:
    """Place what transformers computed on the host, and the weights that it found not to be tied after all."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers(remove_duplicate=False)]:
        entry = name
        while entry not in device_map:
            entry = entry.rpartition(".")[0]
        device = device_map[entry]
        if tensor.device != device and entry not in offloaded:
            moved = tensor.detach().to(_META) if device == _META else move(tensor.detach(), device)
            owner, _, field = name.rpartition(".")
            is_weight = isinstance(tensor, nn.Parameter)
            setattr(model.get_submodule(owner), field, nn.Parameter(moved, False) if is_weight else moved)
