"""Saving a model whose weights are spread over devices or ranks, as one ordinary checkpoint."""

import copy
import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TypedDict

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from shardpipe.compat.peft_models import LanguageModel
from shardpipe.compat.quantizers import make_savable, misshapes_expert_scales
from shardpipe.partition.weights.offloaded import files_of

Folder = str | os.PathLike[str]

SHARD_SIZE = "2GB"  # A shard passes through host memory whole.


class SaveOptions(TypedDict, total=False):
    """The keywords of `save_pretrained` that we read ourselves. Any others are transformers' or PEFT's."""

    state_dict: Mapping[str, Tensor] | None
    max_shard_size: int | str
    variant: str | None
    is_main_process: bool
    safe_serialization: bool


def save_model(
    model: LanguageModel,
    folder: Folder,
    *,
    state_dict: Mapping[str, Tensor] | None = None,
    max_shard_size: int | str = SHARD_SIZE,
    variant: str | None = None,
    is_main_process: bool = True,
    **hf_kwargs: object,
) -> None:
    """As `model.save_pretrained`. The folder's earlier files are replaced only once all the new ones are written."""
    known = {*inspect.signature(model.save_pretrained).parameters, "safe_serialization"}
    if unknown := sorted(set(hf_kwargs) - known):
        raise TypeError(f"{', '.join(unknown)}: not an option of `save_pretrained`. Check the spelling.")
    if hf_kwargs.get("push_to_hub") or not hf_kwargs.pop("safe_serialization", True):
        raise ValueError("`save_pretrained` only writes safetensors to a folder. To upload, call `push_to_hub`.")
    if not is_main_process:
        return
    staging = staging_folder(model, folder)
    try:
        if _is_adapter(model) or getattr(model, "hf_quantizer", None):  # These have formats of their own.
            if Path(folder, "README.md").exists():  # PEFT adds to it.
                shutil.copy(Path(folder, "README.md"), staging)
            model.save_pretrained(staging, state_dict=state_dict, variant=variant, **hf_kwargs)
        else:
            tensors = _to_save(model, model.state_dict() if state_dict is None else state_dict)
            original = hf_kwargs.get("save_original_format", True)
            pairs = _as_saved(model, tensors) if original else tensors.items()
            _describe(model, _write_shards(pairs, staging, "all", max_shard_size), staging, variant)
        _publish(staging, Path(folder), variant)
    finally:
        shutil.rmtree(staging)


def staging_folder(model: LanguageModel, folder: Folder) -> Path:
    """A new hidden folder inside `folder`, so that publishing is a rename on one file system."""
    if os.path.isfile(folder):
        raise NotADirectoryError(f"{folder} is a file: a model is saved to a folder.")
    if Path(folder, "adapter_config.json").exists() and not _is_adapter(model):
        raise FileExistsError(f"{folder} holds a PEFT adapter, which would be loaded over the model: save elsewhere.")
    if not _is_adapter(model) and any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise ValueError("PEFT has wrapped this model's layers: save the PEFT model, or merge its adapter first.")
    for file in () if _is_adapter(model) else files_of(model):
        file.check_unchanged()
        if file.path and os.path.isdir(folder) and os.path.samefile(os.path.dirname(file.path), folder):
            raise FileExistsError(f"offloaded weights are read from {folder}, so it must not change: save elsewhere.")
    if not _is_adapter(model) and misshapes_expert_scales(model):
        raise ValueError("this transformers cannot save FP8 experts: upgrade it, or save only an adapter.")
    make_savable(model)
    os.makedirs(folder, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))


def save_part(
    model: LanguageModel, names: Iterable[str], folder: Folder, prefix: str, max_shard_size: int | str = SHARD_SIZE
) -> dict[str, str]:
    """Write the named modules or tensors of one rank to a staging folder, and return the file of each saved key.

    Of a PEFT model, whatever this rank holds of the adapter is written.
    """
    if _is_adapter(model):
        held = [(key, tensor) for key, tensor in _adapter_tensors(model).items() if not tensor.is_meta]
        return _write_shards(held, Path(folder), prefix, max_shard_size)
    inside = tuple(f"{name}." for name in names)
    tensors = {key: t for key, t in _to_save(model, model.state_dict()).items() if f"{key}.".startswith(inside)}
    return _write_shards(_as_saved(model, tensors), Path(folder), prefix, max_shard_size)


def finish_parts(
    model: LanguageModel, weight_maps: Iterable[Mapping[str, str]], staging_folder: Folder, folder: Folder
) -> None:
    """On one rank, after every `save_part`: add what belongs to no part, publish, and remove the staging folder."""
    staging = Path(staging_folder)
    try:
        files = {key: file for weight_map in weight_maps for key, file in weight_map.items()}
        if absent := sorted(file for file in set(files.values()) if not (staging / file).exists()):
            raise FileNotFoundError(f"{absent[0]} is not in {staging}: save to a folder that all the hosts share.")
        if _is_adapter(model):
            _join_adapter(model, files, staging)
        else:
            rest = _as_saved(model, _to_save(model, model.state_dict()), skip=files)
            _describe(model, files | _write_shards(rest, staging, "rest", SHARD_SIZE), staging, None)
        _publish(staging, Path(folder), None)
    finally:
        shutil.rmtree(staging)


def _is_adapter(model: LanguageModel) -> bool:
    return hasattr(model, "active_peft_config") or getattr(model, "_hf_peft_config_loaded", False)


def _adapter_tensors(model: LanguageModel) -> dict[str, Tensor]:
    import peft

    return peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter)


def _join_adapter(model: LanguageModel, files: dict[str, str], staging: Path) -> None:
    tensors = {key: t for file in set(files.values()) for key, t in load_file(staging / file).items()}
    if missing := sorted(set(_adapter_tensors(model)) - set(tensors)):
        raise ValueError(f"no rank saved {missing[0]}: every stage must save its part.")
    save_file(tensors, staging / "adapter_model.safetensors", metadata={"format": "pt"})
    config = copy.deepcopy(model.active_peft_config)
    config.inference_mode = True
    config.save_pretrained(staging)


def _to_save(model: LanguageModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the second name of a tied weight."""
    tensors = model.state_dict(keep_vars=True)
    ties = model.all_tied_weights_keys.items()
    dropped = {key for key, first in ties if first in state and tensors.get(key) is tensors.get(first)}
    dropped.update(model._keys_to_ignore_on_save or ())
    return {key: tensor for key, tensor in state.items() if key not in dropped}


def _as_saved(
    model: LanguageModel, tensors: dict[str, Tensor], skip: Iterable[str] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Undo what transformers renamed and merged on loading: a block at a time and on the host, because it copies."""
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        block = re.match(r".*?\.\d+\.", key)
        groups.setdefault(block[0] if block else "", {})[key] = tensor
    skip = set(skip)
    for group in groups.values():
        if skip and skip.issuperset(revert_weight_conversion(model, {key: t.to("meta") for key, t in group.items()})):
            continue
        on_host = {key: tensor if tensor.is_meta else tensor.cpu() for key, tensor in group.items()}
        yield from (pair for pair in revert_weight_conversion(model, on_host).items() if pair[0] not in skip)


def _write_shards(pairs: Iterable[tuple[str, Tensor]], folder: Path, prefix: str, size: int | str) -> dict[str, str]:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"{prefix}-{len(files):08}.part"
        save_file(shard, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for key, tensor in pairs:
        if tensor.is_meta:
            raise ValueError(f"{key} has no data in this process: the rank that holds it must save it.")
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > convert_file_size_to_int(size):
            flush()
        is_shared = any(held.data_ptr() == tensor.data_ptr() for held in shard.values())  # safetensors refuses those.
        shard[key] = tensor.detach().to("cpu", copy=is_shared).contiguous()
    if shard:
        flush()
    return files


def _describe(model: LanguageModel, files: dict[str, str], staging: Path, variant: str | None) -> None:
    """Give the shards their usual names, and write the configs and the index."""
    model.save_pretrained(staging, state_dict={})
    stem = f"model.{variant}" if variant else "model"
    parts = list(dict.fromkeys(files.values()))
    names = {part: f"{stem}-{i:05}-of-{len(parts):05}.safetensors" for i, part in enumerate(parts, 1)}
    if len(parts) == 1:
        names[parts[0]] = f"{stem}.safetensors"
    else:
        total = sum(tensor.nbytes for tensor in _to_save(model, model.state_dict()).values())
        index = {"metadata": {"total_size": total}, "weight_map": {key: names[part] for key, part in files.items()}}
        index_name = f"model.safetensors.index.{variant}.json" if variant else "model.safetensors.index.json"
        (staging / index_name).write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")
    for part, name in names.items():
        (staging / part).replace(staging / name)


def _publish(staging: Path, folder: Path, variant: str | None) -> None:
    """Swap the new files for the old, by renames that are undone if one fails."""
    new = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file() and file.suffix != ".part"]
    old = {folder / file for file in new if (folder / file).is_file()}
    if Path("config.json") in new:  # An earlier `model.safetensors` would be loaded in place of the new shards.
        tag = re.escape(f".{variant}") if variant else ""
        weights = re.compile(rf"model{tag}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json")
        old.update(file for file in folder.iterdir() if weights.fullmatch(file.name))
    # Not into the staging folder, which is removed even if undoing fails.
    aside = {file: file.with_name(f"{staging.name}-{file.name}") for file in old}
    with ExitStack() as undo:
        for before, after in [*aside.items(), *((staging / file, folder / file) for file in new)]:
            after.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(_rename_back, before, after)  # First, because Ctrl-C can land just after the rename.
            os.replace(before, after)
        undo.pop_all()
    for file in aside.values():
        file.unlink()


def _rename_back(before: Path, after: Path) -> None:
    if not os.path.lexists(before):
        os.replace(after, before)
