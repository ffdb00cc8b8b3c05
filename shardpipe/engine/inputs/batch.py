"""One call's rows, as arrays on the host."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from shardpipe.engine.inputs.caches import cached_columns
from shardpipe.engine.inputs.splice import Splice

IGNORED = -100


@dataclass(frozen=True)
class Batch:
    """Arrays are [rows, columns], in the caller's order."""

    ids: np.ndarray | None
    embeds: Tensor | None
    prompt: Tensor | None
    splice: Splice  # Where the prompt goes.
    mask: object  # As given, but with columns for a prompt that the cache holds.
    real: np.ndarray  # False at padding.
    positions: np.ndarray | None  # `position_ids`.
    labels: np.ndarray | None  # IGNORED wherever the one rule ignores them.
    kept: np.ndarray  # The columns whose logits are wanted.
    keywords: dict[str, object]  # What else is for the model; only the direct path passes these on.
    cache: Cache | None
    kept_count: int = 0  # `logits_to_keep`, if it is a count.
    labels_are_shifted: bool = False  # Each is predicted by its own column's logits.
    first_labels: np.ndarray | None = None  # [rows]: column 0's labels as given, or IGNORED under padding.

    @property
    def shape(self) -> tuple[int, int]:
        return self.real.shape

    @property
    def prompt_length(self) -> int:
        return 0 if self.prompt is None else len(self.prompt)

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
        return np.broadcast_to(self.kept, (self.shape[0], len(self.kept)))

    @cached_property
    def predictors(self) -> np.ndarray:
        """For each column, the real column before it, whose logits predict its label; -1 if there is none."""
        return previous_real(self.real)

    @cached_property
    def has_holes(self) -> bool:
        return bool((self.real & (self.predictors >= 0) & (self.predictors != np.arange(self.shape[1]) - 1)).any())

    @cached_property
    def is_packed(self) -> bool:
        if self.positions is None:
            return False
        steps = self.positions - np.take_along_axis(self.positions, self.predictors.clip(0), 1)
        return bool((self.real & (self.predictors >= 0) & (steps != 1)).any())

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
            return self.prompt_length + int(self.counts.max())
        return self.prompt_length + int(self.positions[self.real].max()) + 1

    def irregularity(self, handled: Collection[str]) -> str | None:
        """What about this batch only the model's own forward can take. Stages take the keywords that are `handled`."""
        if self.has_custom_mask:
            return "the attention mask is not [rows, tokens]"
        if self.has_holes:
            return "the attention mask has holes"
        if self.is_packed:
            return "`position_ids` are packed"
        if self.positions is not None and self.prompt is not None:
            return "`position_ids` are given together with a prompt"
        return next((f"`{name}` is set" for name in self.keywords if name not in handled), None)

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
