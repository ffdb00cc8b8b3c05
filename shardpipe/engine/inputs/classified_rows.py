"""A classifier's rows: the position at which each is scored, and its labels, which are by row."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Call
from shardpipe.engine.inputs.batch import IGNORED, Batch
from shardpipe.engine.inputs.reading import as_tensors
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.tasks import pad_id

_REGRESSION, _SINGLE, _MULTI = "regression", "single_label_classification", "multi_label_classification"


@dataclass(frozen=True)
class RowLabels:
    values: Tensor  # [rows] of classes, or [rows, labels] of targets.
    problem_type: str

    @property
    def counts(self) -> np.ndarray:
        """[rows]: how many terms of the mean each has."""
        if self.problem_type == _SINGLE:
            return (self.values != IGNORED).long().numpy()
        return np.full(len(self.values), self.values.shape[1])

    def losses(self, logits: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Each row's sum. `logits` are those of the caller's `rows`."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        targets = arrive(self.values[rows], logits.device)
        if self.problem_type == _SINGLE:
            return functional.cross_entropy(logits, targets, reduction="none")
        loss = functional.mse_loss if self.problem_type == _REGRESSION else functional.binary_cross_entropy_with_logits
        return loss(logits, targets.to(logits.dtype), reduction="none").sum(1)


class ClassifiedRows(TokenRows):
    def __init__(
        self, call: Call, assembly: Assembly, batch: Batch, output_device: torch.device, *, has_dropout: bool
    ) -> None:
        super().__init__(call, assembly, batch, output_device, has_dropout=has_dropout)
        if batch.has_documents:
            raise ValueError(
                "`position_ids` start again within a row, but a classifier gives one result a row: "
                "give each document a row."
            )
        for row in np.flatnonzero(self.lengths == 0)[:1]:
            raise ValueError(f"row {row} is all padding, so it has no token to be scored at: leave it out.")
        model, given = assembly.anatomy.model, as_tensors({"labels": call.inputs.get("labels")})["labels"]
        self.labels = None if given is None else _read_labels(given, self.count, model.config)
        self.scored = self._scored_positions(pad_id(model))  # [rows]

    def _scored_positions(self, pad: int | None) -> np.ndarray:
        """As transformers pools a row alone. With embeddings in place of ids, it knows of no pad id."""
        batch = self.batch
        if batch.ids is None or pad is None or batch.splice.length > batch.splice.lead:
            return self.lengths - 1
        ids = self.by_position(batch.ids, pad)
        if batch.past is not None and batch.splice.lead:
            ids[:, 0] = batch.past.ids[-1]
        for row in np.flatnonzero((ids == pad).all(1) & (batch.past_length > 0))[:1]:
            raise ValueError(f"row {row} has only the pad id, so it would be scored inside `prefix`: add a token.")
        return ((ids != pad) * np.arange(ids.shape[1])).argmax(1)

    def at_scored(self, values: np.ndarray) -> np.ndarray:
        """[rows, positions]: each row's value at the position that is scored, and -1 elsewhere."""
        return np.where(np.arange(self.is_token.shape[1]) == self.scored[:, None], values[:, None], -1)

    def contents(self) -> Mapping[str, object]:
        return {**super().contents(), "`labels`": None if self.labels is None else self.labels.values}


def as_for_tokens(inputs: dict[str, object]) -> dict[str, object]:
    """A classifier's arguments, as those of a language model that keeps one column and has no labels."""
    keep = inputs.get("logits_to_keep", 0)
    if not isinstance(keep, int) or keep:
        raise TypeError(
            "a classifier gives one result a row, so it takes no `logits_to_keep`: `capture` its head for each token's."
        )
    return inputs | {"labels": None, "logits_to_keep": 1}


def _read_labels(given: object, rows: int, config: PreTrainedConfig) -> RowLabels:
    if not isinstance(given, Tensor):
        raise TypeError(f"`labels` is a {type(given).__name__}: pass a tensor with a label for each row.")
    values, count = arrive(given, torch.device("cpu")), config.num_labels
    are_classes = values.dtype in (torch.long, torch.int)
    problem = config.problem_type or (_REGRESSION if count == 1 else _SINGLE if are_classes else _MULTI)
    width = 1 if problem == _SINGLE else count
    if values.shape != (rows, width) and (width > 1 or values.shape != (rows,)):
        raise ValueError(
            f"`labels` has shape {tuple(values.shape)}, but {problem} with `num_labels={count}` needs "
            f"{[rows] if width == 1 else [rows, width]}: a classifier's labels are by row, not by token."
        )
    if problem != _SINGLE:
        return RowLabels(values.reshape(rows, width), problem)
    if values.is_floating_point():
        raise TypeError(f"`labels` is {values.dtype}, but {problem} needs each row's class as an integer.")
    values = values.flatten().long()
    for row in ((values != IGNORED) & ((values < 0) | (values >= count))).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"`labels` has {int(values[row])} in row {row}, but the classes are 0 to {count - 1}: "
            f"use {IGNORED} to ignore a row."
        )
    return RowLabels(values, problem)
