"""What a call is asked to produce."""

from dataclasses import dataclass
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler

from shardpipe.engine.inputs.batch import IGNORED
from shardpipe.engine.inputs.reading import read_by_row
from shardpipe.engine.joiner import LossFunction, LossOutput
from shardpipe.engine.observers.capture import Observers
from shardpipe.engine.runtime.transfer import arrive


@dataclass(frozen=True)
class Options:
    """A call's arguments other than the batch itself, with the model's settings filled in."""

    micro_batch_size: int | None = None
    sets_micro_batch_size: bool = False  # The call did, and so agrees to plain hooks firing for each micro-batch.
    output_device: torch.device | None = None
    return_logits: bool = True
    num_items_in_batch: float | Tensor | None = None
    row_seeds: Tensor | None = None
    loss_fn: LossFunction | None = None
    grad_scaler: GradScaler | None = None
    groups: Tensor | None = None
    is_repeat: bool = False  # A first try found a NaN in a line that holds several rows.
    returns_output: bool = False  # The call is `model(...)` or a backbone's, whose output can hold hidden states.
    backbone: str | None = None  # The inner module that is called in place of the model.
    observers: Observers | None = None  # In place of the open ones, for a call that runs again on the direct path.

    def counts(self, rows: int, labels: np.ndarray | None) -> np.ndarray:
        """How much each row counts towards the divisor of the loss."""
        if self.loss_fn is not None:
            return np.ones(rows, dtype=np.int64)
        if labels is None:
            raise ValueError("there is no loss to compute: pass `labels`, or a `loss_fn`.")
        return (labels != IGNORED).sum(1)

    def divisor(self, counts: np.ndarray) -> float:
        if self.num_items_in_batch is None:
            if not counts.any():
                raise ValueError(
                    f"the batch has no labelled token: each label is {IGNORED}, under padding, or on a row's first "
                    "token, which nothing predicts. Label a token, or pass `num_items_in_batch` to let it add 0."
                )
            return float(counts.sum())
        items = float(self.num_items_in_batch)
        if not (items > 0 or (items == 0 and not counts.any())):
            raise ValueError(f"`num_items_in_batch` is {items:g}: it divides the loss, so it must be positive.")
        return items or 1.0

    def seeds(self, rows: int, has_dropout: bool) -> Tensor | None:
        given = None if self.row_seeds is None else torch.from_numpy(read_by_row("row_seeds", self.row_seeds, rows))
        if not has_dropout:
            return None
        return torch.randint(2**62, (rows,), device="cpu") if given is None else given

    def group_numbers(self, rows: int) -> np.ndarray | None:
        """`groups`, counted from 0."""
        if self.groups is None:
            return None
        if self.loss_fn is None:
            raise ValueError("`groups` says which rows reach `loss_fn` together: pass a `loss_fn`, or leave it out.")
        return np.unique(read_by_row("groups", self.groups, rows), return_inverse=True)[1]

    def loss_gradient(self, divisor: float, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The gradient of the call's loss to a sum of its parts."""
        gradient = torch.full((), 1 / divisor, dtype=torch.promote_types(dtype, torch.float32), device=device)
        return gradient if self.grad_scaler is None else self.grad_scaler.scale(gradient)


class CallSettings(TypedDict):
    """The keywords of a call that end up in its `Options`, and not in its batch."""

    micro_batch_size: int | None
    return_logits: bool | None
    num_items_in_batch: float | Tensor | None
    row_seeds: Tensor | None


def take_settings(arguments: dict[str, object]) -> CallSettings:
    return cast(CallSettings, {name: arguments.pop(name, None) for name in CallSettings.__annotations__})


def check_micro_batch_size(size: object) -> None:
    if size is not None and (not isinstance(size, int) or isinstance(size, bool) or size < 1):
        raise ValueError(f"`micro_batch_size` is {size!r}: give a number of rows from 1 up, or None to have it chosen.")


def loss_output(losses: Tensor, counts: np.ndarray, divisor: float, device: torch.device) -> LossOutput:
    """From losses by token, [rows, tokens], or by row."""
    losses = arrive(losses.detach(), device)
    by_row = losses.sum(1) if losses.ndim == 2 else losses
    return LossOutput(
        loss=(by_row.sum() / divisor).float(),
        row_losses=by_row.float(),
        row_counts=arrive(torch.from_numpy(counts), device),
        token_losses=losses.float() if losses.ndim == 2 else None,
    )
