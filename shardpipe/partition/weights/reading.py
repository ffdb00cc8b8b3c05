"""Reading a checkpoint through transformers, one tensor at a time, each straight to its device.

transformers' own `device_map` needs accelerate, leaves hooks behind, and keeps every file mapped to the end, so that
the whole model counts as resident. So the step of `from_pretrained` that reads the weights is ours.
"""

import copy
import dataclasses
import mmap
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Protocol, cast

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import get_state_dict_dtype, load_state_dict

from shardpipe.compat.pretrained import drop_ignored_keys, load_with
from shardpipe.partition.model.anatomy import SCORE_NAMES, Reached
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.weights.heads import check_unused
from shardpipe.partition.weights.mapped import MappedFile
from shardpipe.partition.weights.sources import Source, clear_hub_errors

if TYPE_CHECKING:
    from transformers.modeling_utils import LoadStateDictConfig
    from transformers.utils.loading_report import LoadStateDictInfo

Move = Callable[[Tensor, torch.device], Tensor]

IN_FILE = torch.device("cpu", 1)  # In a device map: stay in the checkpoint's file, where that is possible.
_MAPPED_BYTES = 2**28  # Read from a `.bin` file before it is mapped afresh, which means parsing it again.


def outlines_in(file: str, weights_only: bool = True) -> dict[str, Tensor]:
    """A file's tensors, on `meta`."""
    try:
        return load_state_dict(file, map_location="meta", weights_only=weights_only)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{file} is missing from the checkpoint: copy or download it again.") from error
    except PermissionError:
        raise
    except Exception as error:
        raise OSError(f"{file} is cut off, or is not a file of weights: copy or download it again.") from error


class _Files:
    """Pages that were read stay resident while their file is mapped, so no mapping is kept for long."""

    def __init__(self, weights_only: bool) -> None:
        self._weights_only = weights_only
        self._file, self._read_bytes = "", 0
        self._tensors: dict[str, Tensor] = {}
        self._mapped: dict[str, MappedFile] = {}

    def mapped(self, file: str, key: str, outline: Tensor) -> Tensor:
        if file not in self._mapped:
            with open(file, "rb") as opened:
                self._mapped[file] = MappedFile(opened, file)
        return self._mapped[file].tensor(self._mapped[file].offset_of(key), outline)

    def drop_pages(self) -> None:
        """Those of mapped tensors that transformers has read, to merge them into others."""
        for file in self._mapped.values():
            file.madvise(mmap.MADV_DONTNEED)

    def read(self, file: str, key: str) -> Tensor:
        if file.endswith(".safetensors"):
            with safe_open(file, framework="pt") as opened:
                return opened.get_tensor(key)
        if file != self._file or (self._read_bytes > _MAPPED_BYTES and zipfile.is_zipfile(file)):
            self._file, self._read_bytes, self._tensors = file, 0, {}
            self._tensors = load_state_dict(file, weights_only=self._weights_only)
        self._read_bytes += self._tensors[key].nbytes
        return self._tensors[key]


@dataclasses.dataclass
class _Stored:
    """A tensor still in its file. transformers fetches one with `stored[...].to(device=, dtype=)`."""

    files: _Files
    file: str
    key: str
    outline: Tensor  # On `meta`.
    move: Move
    before_reading: Callable[[str], None]

    def __getitem__(self, _everything: EllipsisType) -> "_Stored":
        return self

    def __getattr__(self, name: str) -> object:  # Quantizers ask for its dtype and shape.
        return getattr(self.outline, name)

    def to(self, device: torch.device | str, dtype: torch.dtype | None) -> Tensor:
        device = torch.device(device)
        if device.type == "meta":
            return self.outline.to(dtype=dtype)
        self.before_reading(self.key)
        if device == IN_FILE:
            if self.file.endswith(".safetensors") and dtype in (None, self.outline.dtype) and self.outline.numel():
                return self.files.mapped(self.file, self.key, self.outline)
            device = torch.device("cpu")
        # A weight left mapped would change, or crash the process, when its file is written over.
        tensor = self.files.read(self.file, self.key).to(dtype=dtype, copy=device.type == "cpu")
        return self.move(tensor, device)


class Steps(Protocol):
    """What is done to the model while transformers loads it."""

    def before_weights(self, model: PreTrainedModel, settings: "LoadStateDictConfig") -> "LoadStateDictConfig": ...

    def between_blocks(self, model: PreTrainedModel) -> None: ...

    def after_weights(self, model: PreTrainedModel, report: "LoadStateDictInfo") -> None: ...

    def new_weights(self, names: set[str]) -> None: ...


def read_model(
    model_class: type[PreTrainedModel],
    source: Source,
    config: PreTrainedConfig,
    devices: dict[str, torch.device],
    move: Move,
    steps: Steps,
) -> PreTrainedModel:
    """`devices` is keyed by the names of modules or tensors, and the longest name that fits counts."""

    def read_weights(
        model: PreTrainedModel, _state: None, paths: list[str], settings: "LoadStateDictConfig"
    ) -> tuple["LoadStateDictInfo", object]:
        files, settings, block = _Files(settings.weights_only), steps.before_weights(model, settings), [""]

        def before_reading(key: str) -> None:
            if (match := re.match(r".*?\.\d+\.", key)) and match[0] != block[0]:
                block[0] = match[0]
                steps.between_blocks(model)
                files.drop_pages()

        stored = {
            key: _Stored(files, path, key, outline, move, before_reading)
            for path in paths
            for key, outline in outlines_in(path, settings.weights_only).items()
        }
        # With any entry on "disk" transformers reads in order. Its threads would run ahead of the merging of experts.
        settings = dataclasses.replace(settings, device_map={**devices, "no such module": "disk"})
        report, offloaded = convert_and_load_state_dict_in_model(model=model, state_dict=stored, load_config=settings)
        steps.after_weights(model, report)
        files.drop_pages()
        faults = copy.copy(report)
        drop_ignored_keys(model, faults)
        if source.task is not Task.BACKBONE:  # Then no head is wanted.
            check_unused(source.name, _shapes_of(faults.unexpected_keys, stored), model)
        if source.task is Task.CLASSIFIER:  # transformers initialises the head.
            new = {key for key in faults.missing_keys if key.partition(".")[0] in SCORE_NAMES}
            faults.missing_keys = faults.missing_keys - new
            steps.new_weights(new)
        _check_complete(model, source.name, faults)
        return report, offloaded

    model = _from_pretrained(model_class, source, config, config.dtype, read_weights)
    model.tie_weights(recompute_mapping=False)  # transformers leaves a pair untied if both are on `meta`.
    return model


def stored_dtype(model_class: type[PreTrainedModel], source: Source, config: PreTrainedConfig) -> torch.dtype:
    """For an old checkpoint, whose config does not say."""

    def stop(_model: PreTrainedModel, _state: None, paths: list[str], settings: "LoadStateDictConfig") -> None:
        raise Reached(get_state_dict_dtype(outlines_in(paths[0], settings.weights_only)))

    try:
        return _from_pretrained(model_class, source, config, torch.float32, stop)
    except Reached as reached:
        return cast(torch.dtype, reached.value)


def _from_pretrained(
    model_class: type[PreTrainedModel],
    source: Source,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    read_weights: Callable[..., object],
) -> PreTrainedModel:
    with clear_hub_errors(source.name):
        return load_with(model_class, read_weights, source.name, config=config, dtype=dtype, **source.options)


def _shapes_of(keys: Iterable[str], stored: Mapping[str, _Stored]) -> dict[str, tuple[int, ...]]:
    """transformers may have changed the start of a key. One that it made up of several has no shape."""
    by_end = {tuple(key.split(".")[-2:]): each for key, each in stored.items()}
    found = {key: stored.get(key) or by_end.get(tuple(key.split(".")[-2:])) for key in keys}
    return {key: tuple(each.outline.shape) if each else () for key, each in found.items()}


def _check_complete(model: PreTrainedModel, name: str, report: "LoadStateDictInfo") -> None:
    """Before transformers makes up random weights for what is missing."""
    if report.conversion_errors:
        key, reason = min(report.conversion_errors.items())
        raise ValueError(f"{name!r} has an incomplete or misshapen set of weights for {key}:\n{reason}")
    tied = model.all_tied_weights_keys
    present = {tied.get(key, key) for key in (*tied, *tied.values()) if key not in report.missing_keys}
    if missing := sorted(key for key in report.missing_keys if tied.get(key, key) not in present):
        more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
        raise ValueError(
            f"{name!r} lacks weights that {type(model).__name__} needs: {', '.join(missing[:8])}{more}. "
            "Load a checkpoint of the whole model, or one without a head with `auto_class=AutoModel`."
        )
    if report.mismatched_keys:
        key, found, wanted = min(report.mismatched_keys)
        raise ValueError(f"{key} is {list(found)} in {name!r}, but {list(wanted)} by its config: correct the config.")
