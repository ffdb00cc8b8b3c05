"""Keeping the host from waiting for the device in flash attention.

Given one row, transformers reads its positions on the host in every layer, to learn if it is several laid end to end.
It does not if it is told where the rows start and stop. Several rows are told of alike, so that the probes try this.
"""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from shardpipe.partition.model.stage_cache import StageCache


def takes_row_bounds(model: PreTrainedModel) -> bool:
    """Recurrent and compressing layers would read the bounds as their own, so models that have them get none."""
    config = model.config.get_text_config()
    if not is_flash_attention_requested(config):
        return False
    has_only_attention = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    return has_only_attention and inspect.getfullargspec(inspect.unwrap(type(model).forward)).varkw is not None


def row_bounds(shape: Sequence[int], device: torch.device, stage_cache: object) -> dict[str, Tensor | int]:
    """Keywords for the model's forward. A cache that is not ours may hold fewer keys in some layers, and gets none."""
    rows, width = shape
    if not isinstance(stage_cache, StageCache | None):
        return {}
    keys = width if stage_cache is None else stage_cache.get_mask_sizes(width, 0)[0]
    ends = torch.arange(rows + 1, dtype=torch.int32, device=device)  # A copy from the host would itself wait.
    return {"cu_seq_lens_q": ends * width, "cu_seq_lens_k": ends * keys, "max_length_q": width, "max_length_k": keys}
