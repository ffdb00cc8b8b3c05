"""Running the caller's `loss_fn` on whole rows and whole groups, which may lie in several micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from shardpipe.compat.lazy_output import LazyOutput
from shardpipe.compat.pytrees import tree_map_only
from shardpipe.engine.inputs.classified_rows import RowLabels
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.readouts.logits import KeptColumns
from shardpipe.engine.readouts.losses import Labels, LossReadout
from shardpipe.engine.readouts.own_loss import model_output
from shardpipe.engine.readouts.readout import Needs, Piece
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.joiner import Joiner, PendingRows
from shardpipe.engine.runtime.switches import users_code
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.layout.demand import loss_fn_tokens
from shardpipe.partition.model.tasks import Task


class LossFn(LossReadout):
    """Hand-built stages use it as it is: each of their pieces is whole rows, and `out` is the last stage's output."""

    def __init__(self, rows: Rows, dtype: torch.dtype = torch.float64, labels: RowLabels | None = None) -> None:
        """A classifier's `labels` take the place of the caller's function."""
        loss_fn = rows.call.loss_fn if labels is None else lambda out, some: labels.losses(out.logits, some)
        if loss_fn is None:
            raise ValueError("hand-built stages have no built-in loss: pass a `loss_fn`.")
        counts = np.ones(rows.count, dtype=np.int64) if labels is None else labels.counts
        super().__init__(rows, (rows.count,), counts, dtype)
        self._loss_fn: Callable[..., object] = loss_fn

    def read(self, piece: Piece) -> Roots:
        for rows, out in self.outputs(piece):
            with users_code():
                losses = self._loss_fn(out, torch.from_numpy(rows.copy()))
            losses = _checked(losses, len(rows), piece.states.device)
            self.keep(piece, rows, losses)
            piece.go_back(self.roots(piece, losses.sum()))
            del out, losses  # They hold this call's logits.
        return []

    def outputs(self, piece: Piece) -> Iterator[tuple[np.ndarray, object]]:
        """The rows and the `out` for each call of `loss_fn` that this piece makes possible."""
        yield piece.placing.rows, piece.output


@dataclass
class _Held:
    """A piece whose rows have not all reached `loss_fn`. Its results go there cut from its graph, by `share`."""

    piece: Piece
    labels: Labels | None

    @cached_property
    def states(self) -> Tensor:
        return self.piece.share(self.piece.states)

    @cached_property
    def token_losses(self) -> tuple[np.ndarray, Tensor]:
        assert self.labels is not None
        places, _, losses = self.labels.losses(self.piece)
        return places, self.piece.share(losses)


class LanguageLossFn(LossFn):
    """`out` has logits and token losses, each computed only if it is read."""

    def __init__(self, rows: TokenRows, labels: RowLabels | None = None) -> None:
        super().__init__(rows, rows.assembly.anatomy.dtype, labels)
        self._rows = rows
        self._owners, self._groups, self._kept = rows.owners, rows.groups, KeptColumns(rows)
        self._labels = None if rows.batch.labels is None else Labels(rows, rows.batch.labels)
        self._pending = PendingRows[_Held](np.bincount(rows.owners), rows.groups)
        losses = None if self._labels is None else self._labels.places
        self.needs = Needs(logits=self._kept.places, losses=losses, loss_fn_columns=rows.batch.kept.shape[-1])

    def outputs(self, piece: Piece) -> Iterator[tuple[np.ndarray, object]]:
        held, owners = _Held(piece, self._labels), self._owners[piece.placing.rows]
        if piece.ended is None:
            yield self._at_once(held, np.unique(owners))
            return
        most = self._call.micro_batch_size or loss_fn_tokens(len(piece.states)) // self.needs.loss_fn_columns
        for rows, parts in self._pending.add(held, owners, piece.ended, most):
            yield rows, self._lazily(rows, parts)

    def _at_once(self, held: _Held, rows: np.ndarray) -> tuple[np.ndarray, ModelOutput]:
        """With whatever else the model's own output has, and the rows of a group next to each other."""
        own, device = cast(ModelOutput | None, held.piece.output), held.piece.states.device
        out = model_output(self._rows, own, device, None, self._logits(rows, [held]), self._token_losses(rows, [held]))
        if self._groups is None:
            return rows, out
        rows = np.argsort(self._groups, kind="stable")

        def ordered(x: Tensor) -> Tensor:
            return x[upload(rows, x.device)] if x.shape[:1] == rows.shape else x

        fields, token_losses = tree_map_only(Tensor, ordered, (dict(out), out.token_losses))
        out = type(out)(**fields)
        out.token_losses = token_losses
        return rows, out

    def _lazily(self, rows: np.ndarray, held: list[_Held]) -> ModelOutput:
        if self._rows.assembly.anatomy.task is not Task.LM:  # Its result is small, and `loss_fn` has no other to read.
            return model_output(self._rows, None, held[0].piece.states.device, None, self._logits(rows, held), None)
        in_our_modes = _present_modes(held[0].piece.states.device)
        logits, token_losses = partial(self._logits, rows, held), partial(self._token_losses, rows, held)
        out = LazyOutput.of(in_our_modes(logits), in_our_modes(token_losses))
        if not held[0].piece.head.is_plain:  # `loss_fn` could switch the head's adapter off before it reads them.
            _ = out.logits, out.token_losses
        return out

    def _logits(self, rows: np.ndarray, held: list[_Held]) -> Tensor:
        first, width = held[0].piece, self._kept.width
        found = [each.piece.placing.find(self._kept.places) for each in held]
        places, picks = zip(*(_among(rows, width, places) for places, _ in found), strict=True)
        slots = [own[pick] for (_, own), pick in zip(found, picks, strict=True)]
        joiner = Joiner((len(rows), width))
        if first.ended is None:
            joiner.adopt(places[0], first.head.logits(first.states), slots[0])
        else:
            picked = [
                x.states.index_select(0, upload(own, x.states.device)) for x, own in zip(held, slots, strict=True)
            ]
            logits = first.head.logits(torch.cat(picked))
            joiner.adopt(np.concatenate(places), logits, np.arange(len(logits)))
        return self._kept.repeated(joiner.whole(), rows)

    def _token_losses(self, rows: np.ndarray, held: list[_Held]) -> Tensor | None:
        if self._labels is None:
            return None
        width, device = self._labels.shape[1], held[0].piece.states.device
        joiner = Joiner((len(rows), width), device)
        for places, losses in (each.token_losses for each in held):
            places, picks = _among(rows, width, places)
            joiner.add(places, losses[upload(picks, device)])
        return joiner.whole()


def _checked(losses: object, rows: int, device: torch.device) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != (rows,):
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise ValueError(f"`loss_fn` returned {found} for {rows} rows: return one loss a row, not their mean.")
    return arrive(losses, device).to(torch.promote_types(losses.dtype, torch.float32))


def _among(rows: np.ndarray, width: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of `places` in all of the caller's rows, those in `rows`: as places in these alone, and their indices."""
    row, column = np.divmod(places, width)
    picks, order = np.flatnonzero(np.isin(row, rows)), np.argsort(rows)
    return order[np.searchsorted(rows, row[picks], sorter=order)] * width + column[picks], picks


def _present_modes(device: torch.device) -> ContextDecorator:
    """A decorator: what `loss_fn` first reads under its own `no_grad` or `autocast` must still be the call's result."""
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    cast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextmanager
    def restored() -> Iterator[None]:
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]), torch.autocast(device.type, *cast):
            yield

    return restored()
