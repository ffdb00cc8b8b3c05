"""The plain attributes of a model's modules and configs. What the probes found holds only while these stay the same."""

from collections.abc import Collection, Hashable

from torch import nn
from transformers import PreTrainedConfig

from shardpipe.compat.calls import WRAPPER_SLOT

Settings = dict[str, object]  # By dotted name.

_PLAIN = (bool, int, float, str, type(None))
# torch's own tables, the mode and the gate, which are all followed elsewhere, and a copy of `forward` that PEFT swaps.
_NOT_SETTINGS = {*vars(nn.Module()), WRAPPER_SLOT, "forward", "prepare_inputs_for_generation"}


def read_settings(model: nn.Module, blocks: Collection[str]) -> Settings:
    """In a block, a float counts only as zero or not: schedules change rates and scales at every step."""
    settings: Settings = {}
    in_blocks = {module for name in blocks for module in model.get_submodule(name).modules()}
    seen: set[int] = set()

    def read(prefix: str, holder: object, is_in_block: bool) -> None:
        for name, value in vars(holder).items():
            if name in _NOT_SETTINGS or name.endswith("_cached"):  # Dynamic RoPE's memory of the longest call.
                continue
            if not isinstance(value, PreTrainedConfig):
                settings[prefix + name] = _frozen(value, is_in_block)
            elif id(value) not in seen:
                seen.add(id(value))
                read(f"{prefix}{name}.", value, False)

    for name, module in model.named_modules():
        read(f"{name}." if name else "", module, module in in_blocks)
        settings[f"{name}.__class__"] = type(module), type(module).forward
    return settings


def changed_settings(old: Settings, new: Settings) -> set[str]:
    return set() if old == new else {name for name, _ in old.items() ^ new.items()}


def _frozen(value: object, is_in_block: bool, depth: int = 3) -> object:
    if isinstance(value, _PLAIN):
        return bool(value) if is_in_block and isinstance(value, float) else repr(value)  # `repr`: NaN equals NaN.
    if isinstance(value, dict) and depth:
        return tuple((key, _frozen(item, is_in_block, depth - 1)) for key, item in value.items())
    if isinstance(value, list | tuple | set | frozenset) and depth:
        return tuple(_frozen(item, is_in_block, depth - 1) for item in value)
    return value if callable(value) and isinstance(value, Hashable) else type(value)
