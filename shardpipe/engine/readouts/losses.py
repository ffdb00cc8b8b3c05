"""The readouts of `forward_backward` and `score`: what they share, and the cross-entropy of each labelled token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.call import Call
from shardpipe.engine.inputs.batch import IGNORED
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.own_loss import whole_loss
from shardpipe.engine.readouts.readout import Needs, Piece, Readout
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.joiner import Joiner
from shardpipe.engine.runtime.transfer import arrive


@dataclass(frozen=True)
class LossOutput:
    """What `forward_backward` and `score` return. All is detached, and fp32 or integer.

    Attributes:
        loss: The mean over labelled tokens, or with a `loss_fn` over rows.
        row_losses: `[rows]`: each row's sum, or what `loss_fn` returned.
        row_counts: `[rows]`: each row's labelled tokens, a classifier's labels, or 1 with a `loss_fn`.
        token_losses: `[rows, tokens]`, in the columns of `labels` and 0 where ignored. None with a `loss_fn`,
            and for a classifier.
    """

    loss: Tensor
    row_losses: Tensor
    row_counts: Tensor
    token_losses: Tensor | None


class Labels:
    """Some of a call's labels, in the caller's rows and columns, and the positions that predict them."""

    def __init__(self, rows: TokenRows, labels: np.ndarray) -> None:
        self.shape, self.places, self._flat = labels.shape, rows.label_places(labels), labels.ravel()

    def losses(self, piece: Piece, *, summed: bool = False) -> tuple[np.ndarray, Tensor, Tensor]:
        """The places of those that `piece` predicts, the sum of their losses, and the losses."""
        places, slots = piece.placing.find(self.places)
        return places, *piece.token_losses(slots, self._flat[places], summed=summed)


class LossReadout(Readout[LossOutput]):
    def __init__(self, rows: Rows, shape: tuple[int, ...], counts: np.ndarray, dtype: torch.dtype) -> None:
        """The losses have `shape`. `counts` is what each row adds to their divisor, and `dtype` the model's."""
        self._call, self._output_device, self._shape = rows.call, rows.output_device, shape
        self._counts, self._dtype = counts, torch.promote_types(dtype, torch.float32)
        self.divisor = divisor_of(rows.call, counts)
        self._joiners: dict[int, Joiner] = {}  # These two are by stage.
        self._gradients: dict[int, Tensor] = {}  # Of the call's loss to a sum of its parts.

    def start(self, devices: Mapping[int, torch.device], weight: float) -> None:
        self._joiners = {stage: Joiner(self._shape, device) for stage, device in devices.items()}
        if self._call.method == "forward_backward":
            gradient = torch.full((), weight / self.divisor, dtype=self._dtype, device=devices[max(devices)])
            gradient = gradient if self._call.grad_scaler is None else self._call.grad_scaler.scale(gradient)
            self._gradients = {stage: arrive(gradient, device) for stage, device in devices.items()}

    def keep(self, piece: Piece, places: np.ndarray, losses: Tensor) -> None:
        self._joiners[piece.stage].add(places, losses.detach())

    def roots(self, piece: Piece, total: Tensor, factor: float = 1.0) -> Roots:
        """For a sum of some of the losses."""
        if not self._gradients or not total.requires_grad:
            return []
        gradient = self._gradients[piece.stage]
        return [(total, (gradient if factor == 1 else gradient * factor).to(total.dtype))]

    def result(self, group: RankGroup) -> LossOutput:
        own, *lent = (joiner.whole() for joiner in self._joiners.values())
        losses = arrive(group.summed(own + arrive(lent[0], own.device) if lent else own), self._output_device)
        by_row = losses.sum(1) if losses.ndim == 2 else losses
        return LossOutput(
            loss=(by_row.sum() / self.divisor).float(),
            row_losses=by_row.float(),
            row_counts=arrive(torch.from_numpy(self._counts), self._output_device),
            token_losses=losses.float() if losses.ndim == 2 else None,
        )


class TokenLosses(LossReadout):
    def __init__(self, rows: TokenRows) -> None:
        labels, anatomy = rows.batch.labels, rows.assembly.anatomy
        if labels is None:
            raise ValueError("there is no loss to compute: pass `labels`, or a `loss_fn`.")
        super().__init__(rows, labels.shape, (labels != IGNORED).sum(1), anatomy.dtype)
        self._labels, self._model = Labels(rows, labels), anatomy.model
        self._whole_loss: Tensor | None = None
        self.needs = Needs(losses=self._labels.places, may_lend=True)

    def read(self, piece: Piece) -> Roots:
        if piece.may_skip(self._labels.places):
            return []
        places, total, losses = self._labels.losses(piece, summed=bool(self._gradients))
        self.keep(piece, places, losses)
        if piece.output is None:
            return self.roots(piece, total)
        loss = whole_loss(self._model, piece.output, total / self.divisor)
        self._whole_loss = loss.detach()
        return self.roots(piece, loss, self.divisor)

    def result(self, group: RankGroup) -> LossOutput:
        result = super().result(group)
        if self._whole_loss is None:
            return result
        return replace(result, loss=arrive(self._whole_loss, self._output_device).float())


def divisor_of(call: Call, counts: np.ndarray) -> float:
    if call.num_items_in_batch is None:
        if not counts.any():
            raise ValueError(
                f"the batch has no labelled token: each label is {IGNORED}, under padding, or on a row's first "
                "token, which nothing predicts. Label a token, or pass `num_items_in_batch` to let it add 0."
            )
        return float(counts.sum())
    items = float(call.num_items_in_batch)
    if not (items > 0 or (items == 0 and not counts.any())):
        raise ValueError(f"`num_items_in_batch` is {items:g}: it divides the loss, so it must be positive.")
    return items or 1.0
