"""Rows laid end to end as one row, without padding. A mask keeps them apart, and positions start again in each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.stage import Move

_MOST_SLOTS = 1024  # Under a mask attention computes every pair of slots, which would soon cost more than padding.


def packing_limit(anatomy: Anatomy) -> int:
    """The most slots in a pack and the keys that it reads, if the probes agree; 0 if the model takes no mask."""
    takes_mask = anatomy.model.config._attn_implementation in ("eager", "sdpa") and "position_ids" in anatomy.keywords
    return min(_MOST_SLOTS, anatomy.padding_limit) * takes_mask


def packed_slots(start: int, widths: Sequence[int]) -> np.ndarray:
    """[2, slots]: each slot's part and position. Part 0 starts at `start`, and every other part follows on from it."""
    parts = np.repeat(np.arange(len(widths)), widths)
    offsets = np.arange(len(parts)) - (np.cumsum(widths) - widths)[parts]
    return np.stack([parts, start + offsets + widths[0] * (parts > 0)])


def packed_inputs(
    anatomy: Anatomy, start: int, widths: Sequence[int], device: torch.device, move: Move
) -> dict[str, Tensor]:
    """`position_ids` and `attention_mask` for a pack that reads the keys of `start` earlier positions."""
    parts, positions = move(torch.from_numpy(packed_slots(0, [start + widths[0], *widths[1:]])), device)
    mask = ((parts[start:, None] == parts) | (parts == 0)).tril_(start)[None, None]
    if anatomy.model.config._attn_implementation == "eager":  # It adds its mask to the scores.
        lowest = torch.finfo(anatomy.dtype).min
        mask = torch.full(mask.shape, lowest, dtype=anatomy.dtype, device=device).masked_fill_(mask, 0)
    return {"position_ids": positions[None, start:], "attention_mask": mask}
