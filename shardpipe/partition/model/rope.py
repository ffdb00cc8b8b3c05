"""Rotary tables that depend on the length of a call: dynamic and long RoPE."""

from collections.abc import Iterator
from typing import Protocol, cast

from torch import nn
from transformers import PreTrainedConfig


class _Rotary(Protocol):
    config: PreTrainedConfig
    original_max_seq_len: int


def _scaled_tables(model: nn.Module) -> Iterator[tuple[_Rotary, str, str]]:
    """(module, layer type or "", RoPE type) for each such table."""
    for module in model.modules():
        kinds = vars(module).get("rope_type", {})
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [("", kinds)]:
            if "dynamic" in kind or kind == "longrope":
                yield cast(_Rotary, module), layer_type, kind


def rope_limit(model: nn.Module) -> int | None:
    """The longest call whose tables are those of every shorter call."""
    limits = []
    for module, layer_type, kind in _scaled_tables(model):
        parameters = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
        limit = parameters["original_max_position_embeddings"] if kind == "longrope" else module.original_max_seq_len
        limits.append(limit)
    return min(limits, default=None)


def reset_rope(model: nn.Module) -> None:
    """Dynamic RoPE remembers the longest call so far. Forget it, so that a row does not depend on earlier ones."""
    for module, layer_type, kind in _scaled_tables(model):
        if kind != "longrope":
            prefix = f"{layer_type}_" if layer_type else ""
            setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)
            setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
