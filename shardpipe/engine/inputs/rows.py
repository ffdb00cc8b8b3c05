"""A call's rows, checked and read to the host: what they have for every kind of model."""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.call import Call
from shardpipe.engine.inputs.integers import read_by_row


class Rows:
    is_hand_built = False

    def __init__(self, call: Call, count: int, output_device: torch.device, *, has_dropout: bool) -> None:
        self.call, self.output_device = call, output_device
        self.count = count  # The caller's.
        self.groups = _read_groups(call, count)  # [count], counted from 0: rows that `loss_fn` must get together.
        self.seeds = _read_seeds(call, count, has_dropout)  # [count], if dropout is active.

    def contents(self) -> Mapping[str, object]:
        """What must be the same on every rank, by the name that an error gives it."""
        call = self.call
        return {
            "`groups`": self.groups,
            "`row_seeds`": call.row_seeds,
            "`num_items_in_batch`": None if call.num_items_in_batch is None else float(call.num_items_in_batch),
            "train or eval mode": self.seeds is None,
        }

    def with_seeds(self, seeds: Tensor) -> Self:
        rows = copy.copy(self)
        rows.seeds = seeds
        return rows


def _read_groups(call: Call, count: int) -> np.ndarray | None:
    if call.groups is None:
        return None
    if call.loss_fn is None:
        raise ValueError("`groups` says which rows reach `loss_fn` together: pass a `loss_fn`, or leave it out.")
    return np.unique(read_by_row("groups", call.groups, count), return_inverse=True)[1]


def _read_seeds(call: Call, count: int, has_dropout: bool) -> Tensor | None:
    given = None if call.row_seeds is None else torch.from_numpy(read_by_row("row_seeds", call.row_seeds, count))
    if not has_dropout:
        return None
    return torch.randint(2**62, (count,), device="cpu") if given is None else given
