"""What the caller wants of a call, and reading it from a micro-batch's last hidden state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardpipe.engine.inputs.batch import IGNORED
from shardpipe.engine.inputs.rows import Tokens
from shardpipe.engine.joiner import LossFunction
from shardpipe.engine.readouts.head import Head
from shardpipe.engine.runtime.frames import upload
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.model.sites import Site


@dataclass(frozen=True)
class Readout:
    labels: np.ndarray | None = None  # Token losses for these, which are in the caller's columns.
    logits: bool = False
    loss_fn: LossFunction | None = None
    groups: np.ndarray | None = None  # [rows], counted from 0: rows that `loss_fn` must get together.
    loss_gradient: Tensor | None = None  # Set if backward follows at once.
    records: Sequence[Site] = ()  # Values to collect at every position.

    @property
    def needs_head(self) -> bool:
        return self.logits or self.labels is not None or self.loss_fn is not None


class Wanted(NamedTuple):
    """Results that a micro-batch has for the caller: the row and column of each, and its slot."""

    rows: np.ndarray
    columns: np.ndarray
    slots: np.ndarray


class Reader:
    def __init__(self, tokens: Tokens, head: Head, labels: np.ndarray | None) -> None:
        self.tokens, self.head, self._labels = tokens, head, labels
        # By position, the column that it predicts, if that has a label.
        self.predicted = None if labels is None else predicted_columns(tokens, labels)

    def wanted_logits(self, slots: Slots, among: np.ndarray | None = None) -> Wanted:
        """Columns count among the kept ones. `among` are some rows, if not all are wanted."""
        here = np.arange(len(slots.rows)) if among is None else np.flatnonzero(np.isin(slots.rows, among))
        offsets = self.tokens.kept[slots.rows[here]] - slots.start
        row, column = np.nonzero((offsets >= 0) & (offsets < slots.table.shape[1]))
        return Wanted(slots.rows[here[row]], column, slots.table[here[row], offsets[row, column]])

    def wanted_losses(self, slots: Slots) -> Wanted:
        assert self.predicted is not None
        columns = slots.of_rows(self.predicted, -1)
        row, offset = np.nonzero(columns >= 0)
        return Wanted(slots.rows[row], columns[row, offset], slots.table[row, offset])

    def losses(self, stage: int, states: Tensor, wanted: Wanted, *, summed: bool) -> tuple[Tensor, Tensor]:
        """As `Head.losses`. Rows that share a slot often share its label too, and the head then runs once."""
        assert self._labels is not None
        targets = self._labels[wanted.rows, wanted.columns]
        firsts, repeats = distinct(wanted.slots * (targets.max(initial=0) + 1) + targets)
        index, labels = upload(np.stack([wanted.slots[firsts], targets[firsts]]), states.device)
        total, losses = self.head.losses(stage, states, index, labels, summed=summed and repeats is None)
        if repeats is None:
            return total, losses
        losses = losses[upload(repeats, states.device)]
        return losses.sum(), losses.detach() if summed else losses


def predicted_columns(tokens: Tokens, labels: np.ndarray) -> np.ndarray:
    """[rows, positions]: the caller's column whose label each position predicts, or -1."""
    labelled = np.where(tokens.by_position(labels, IGNORED) != IGNORED, tokens.columns, -1)
    if tokens.batch.labels_are_shifted:
        return labelled
    return np.pad(labelled[:, 1:], ((0, 0), (0, 1)), constant_values=-1)


def distinct(values: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray | None]:
    """An index of the distinct values, and for each value its place among those; None if no value is repeated."""
    if (values[1:] > values[:-1]).all():
        return slice(None), None
    _, firsts, repeats = np.unique(values, return_index=True, return_inverse=True)
    return (slice(None), None) if len(firsts) == len(values) else (firsts, repeats)
