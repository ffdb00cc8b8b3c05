"""What a call returns, and the gathering of micro-batches' results into the caller's rows and columns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional
from transformers.utils import ModelOutput

from shardpipe.compat.transforms import active_transform
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.switches import users_code
from shardpipe.engine.runtime.transfer import arrive

Value = Tensor | tuple[Tensor, ...]  # What a hand-built stage takes and gives.
LossFunction = Callable[[ModelOutput, Tensor], Tensor] | Callable[[Value, Tensor], Tensor]


@dataclass(frozen=True)
class LossOutput:
    """What `forward_backward` and `score` return. All is detached, and fp32 or integer.

    Attributes:
        loss: The mean over labelled tokens, or with a `loss_fn` over rows.
        row_losses: `[rows]`: each row's sum, or what `loss_fn` returned.
        row_counts: `[rows]`: each row's labelled tokens, or 1 with a `loss_fn`.
        token_losses: `[rows, tokens]`, in the columns of `labels` and 0 where ignored. None with a `loss_fn`.
    """

    loss: Tensor
    row_losses: Tensor
    row_counts: Tensor
    token_losses: Tensor | None


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="none"
    )


def call_loss_fn(
    loss_fn: Callable[..., object], out: ModelOutput | Value, rows: np.ndarray, device: torch.device
) -> Tensor:
    with users_code():
        losses = loss_fn(out, torch.from_numpy(rows.copy()))
    if not isinstance(losses, Tensor) or losses.shape != (len(rows),):
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise ValueError(f"`loss_fn` returned {found} for {len(rows)} rows: return one loss a row, not their mean.")
    return arrive(losses, device).to(torch.promote_types(losses.dtype, torch.float32))


def rows_by_group(groups: np.ndarray) -> list[list[int]]:
    """For groups that are counted from 0."""
    result: list[list[int]] = [[] for _ in range(groups.max() + 1)]
    for row, group in enumerate(groups.tolist()):
        result[group].append(row)
    return result


def whole_groups(groups: Iterable[list[int]], most_rows: int) -> list[list[int]]:
    """The rows of each call of `loss_fn`: as many groups as fit, and at least one."""
    calls: list[list[int]] = []
    for rows in groups:
        if not calls or len(calls[-1]) + len(rows) > most_rows:
            calls.append([])
        calls[-1] += rows
    return calls


class Losses:
    """Losses by token or by row, which arrive in parts on one device."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self._shape, self._device = shape, device
        self._places: list[np.ndarray] = [np.empty(0, dtype=np.int64)]
        self._parts: list[Tensor] = []

    def add(self, flat_places: np.ndarray, losses: Tensor) -> None:
        self._places.append(flat_places)
        self._parts.append(losses)

    def whole(self) -> Tensor:
        losses = torch.cat(self._parts) if self._parts else torch.zeros(0, device=self._device)
        places = upload(np.concatenate(self._places), self._device)
        return losses.new_zeros(int(np.prod(self._shape))).index_copy(0, places, losses).view(self._shape)


class Gathered:
    """Logits or hidden states, [rows, columns, features], which arrive in parts. 0 wherever nothing is written."""

    def __init__(self, rows: int, columns: int) -> None:
        self._shape = (rows, columns)
        self._flat: Tensor | None = None

    def add(self, flat_places: np.ndarray, values: Tensor, sources: np.ndarray | None = None) -> None:
        """`sources` gives each place's row of `values`, unless they are in step."""
        if sources is not None:
            # All at once, their copy would be as large as the result.
            for start in range(0, len(sources), len(values)):
                part = slice(start, start + len(values))
                self.add(flat_places[part], functional.embedding(upload(sources[part], values.device), values))
            return
        if self._flat is None:
            self._flat = values.new_zeros(self._shape[0] * self._shape[1], values.shape[-1])
        write = _index_copy if active_transform() else _Write.apply
        self._flat = write(self._flat, upload(flat_places, values.device), values)

    def whole(self) -> Tensor:
        assert self._flat is not None
        return self._flat.view(*self._shape, -1)


def _index_copy(flat: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    return flat.index_copy(0, places, rows)


class _Context(FunctionCtx):
    places: Tensor


class _Write(torch.autograd.Function):
    """`index_copy_` into rows that held nothing, whose backward thus need not copy the whole gradient to clear them."""

    @staticmethod
    def forward(ctx: _Context, flat: Tensor, places: Tensor, rows: Tensor) -> Tensor:
        ctx.places = places
        ctx.mark_dirty(flat)
        ctx.set_materialize_grads(False)
        return flat.index_copy_(0, places, rows)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor | None) -> tuple[Tensor | None, None, Tensor | None]:
        return grad, None, None if grad is None else grad.index_select(0, ctx.places)
