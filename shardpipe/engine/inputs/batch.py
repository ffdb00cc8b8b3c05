"""One call's inputs as arrays on the host, still in the caller's rows and columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from shardpipe.engine.inputs.caches import cached_columns
from shardpipe.engine.inputs.past import Past
from shardpipe.engine.inputs.splice import Splice

IGNORED = -100


@dataclass(frozen=True)
class Batch:
    """Arrays are [rows, columns], in the caller's order."""

    ids: np.ndarray | None
    embeds: Tensor | None
    prompt: Tensor | None  # [tokens, hidden]: a prefix's last token, and then each of the prompts.
    splice: Splice  # Where the prompt goes.
    mask: object  # As given, but with columns for a prompt that the cache holds.
    real: np.ndarray  # False at padding.
    positions: np.ndarray | None  # `position_ids`.
    labels: np.ndarray | None  # IGNORED under padding, and where nothing predicts them.
    kept: np.ndarray  # The columns whose logits are wanted: of all rows, or [rows, k].
    keywords: dict[str, object]  # What else is for the model; only the direct path passes these on.
    cache: Cache | None
    kept_count: int = 0  # `logits_to_keep`, if it is a count.
    labels_are_shifted: bool = False  # Each is predicted by its own column's logits.
    first_labels: np.ndarray | None = None  # [rows]: column 0's labels as given, or IGNORED under padding.
    past: Past | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.real.shape

    @property
    def prompt_length(self) -> int:
        return self.splice.length

    @property
    def past_length(self) -> int:
        return 0 if self.past is None else self.past.length

    @cached_property
    def counts(self) -> np.ndarray:
        return self.real.sum(1)

    @cached_property
    def first(self) -> np.ndarray:
        """Each row's first real column."""
        return self.real.argmax(1)

    @cached_property
    def kept_by_row(self) -> np.ndarray:
        """[rows, kept columns]. A count of 1 asks for the next token, which each row's last token predicts."""
        if self.kept_count == 1:
            return self.shape[1] - 1 - self.real[:, ::-1].argmax(1)[:, None]
        return np.broadcast_to(self.kept, (self.shape[0], self.kept.shape[-1]))

    @cached_property
    def predictors(self) -> np.ndarray:
        """For each column, the real column before it, whose logits predict its label; -1 if there is none."""
        return previous_real(self.real)

    @cached_property
    def has_holes(self) -> bool:
        return bool((self.real & (self.predictors >= 0) & (self.predictors != np.arange(self.shape[1]) - 1)).any())

    @cached_property
    def restarts(self) -> np.ndarray:
        """True at the first token of each document but a row's first."""
        return restarts(self.positions, self.real)

    @cached_property
    def has_documents(self) -> bool:
        """Whether it has packed rows."""
        return self.positions is not None and bool(self.restarts.any())

    @cached_property
    def documents(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each: its row, how many of the row's tokens come before it, and how many it has. A plain row is one."""
        rows = np.arange(self.shape[0])
        if not self.has_documents:
            return rows, np.zeros_like(rows), self.counts
        begins = self.restarts.copy()
        begins[rows, self.first] = True
        owners, columns = np.nonzero(begins)
        before = (self.real.cumsum(1)[owners, columns] - 1).clip(0)
        is_last = np.append(owners[1:] != owners[:-1], True)
        return owners, before, np.where(is_last, self.counts[owners], np.roll(before, -1)) - before

    @cached_property
    def positions_skip(self) -> bool:
        """Whether `position_ids` ever go on by other than 1 within a document."""
        if self.positions is None:
            return False
        steps = self.positions - np.take_along_axis(self.positions, self.predictors.clip(0), 1)
        return bool((self.real & (self.predictors >= 0) & (steps != 1) & ~self.restarts).any())

    @property
    def has_irregular_positions(self) -> bool:
        return self.has_documents or self.positions_skip

    @property
    def plain_mask(self) -> Tensor | None:
        """The mask, if it is [rows, tokens]."""
        return self.mask if isinstance(self.mask, Tensor) and self.mask.ndim == 2 else None

    @property
    def has_custom_mask(self) -> bool:
        return self.mask is not None and self.plain_mask is None

    @property
    def uses_cache(self) -> bool:
        return self.cache is not None or bool(self.keywords.get("use_cache"))

    @property
    def longest(self) -> int:
        """One more than the last position in any row."""
        if self.positions is None and self.cache is not None:
            if self.plain_mask is not None:
                return int(self.plain_mask.long().sum(1).max())
            return cached_columns(self.cache) + self.shape[1]
        if self.positions is None:
            return self.past_length + self.prompt_length + int(self.counts.max())
        return self.prompt_length + int(self.positions[self.real].max()) + 1

    def with_last_id(self, ids: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """For a model that needs each token's id: that of a prefix's last token, wherever `sources` names it."""
        return np.where(sources == -1, self.past.ids[-1], ids) if self.past is not None and self.splice.lead else ids

    def finite_embeds(self) -> Tensor:
        """NaN under padding would spread through a masked attention, or into the gradients of weights."""
        assert self.embeds is not None
        if self.real.all():
            return self.embeds
        real = torch.from_numpy(self.real).to(self.embeds.device)
        return torch.where(real[..., None] | self.embeds.isfinite(), self.embeds, 0)


def previous_real(real: np.ndarray) -> np.ndarray:
    latest = np.maximum.accumulate(np.where(real, np.arange(real.shape[1]), -1), axis=1)
    return np.concatenate([np.full((len(real), 1), -1), latest[:, :-1]], axis=1)


def restarts(positions: np.ndarray | None, real: np.ndarray) -> np.ndarray:
    """True where `positions` start again within a row. Those that only jump ahead are of one document."""
    if positions is None:
        return np.zeros_like(real)
    before = previous_real(real)
    return ((positions < np.take_along_axis(positions, before.clip(0), 1)) | (positions == 0)) & real & (before >= 0)
