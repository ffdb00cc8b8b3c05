"""The columns that one forward of `generate` covers. The loop counts the caller's, and never learns of the prompt."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.splice import Splice, put_prompt
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.transfer import arrive


@dataclass(frozen=True)
class Window:
    """The caller's columns from `start` to `stop`. One that starts at 0 is wider by the prompt's length.

    So a cache always holds that many columns more than the loop has sent. A chunk of the input that ends before the
    prompt fills them with the tokens that come next, and the chunk that reaches the prompt makes up for it.
    """

    given: Splice  # Of the input, before any new token.
    start: int
    stop: int

    @cached_property
    def _splice(self) -> Splice:
        given = self.given
        new_tokens = max(self.stop - given.real.shape[1], 0)
        return replace(given, real=np.pad(given.real, ((0, 0), (0, new_tokens)), constant_values=True))

    @property
    def span(self) -> slice:
        """In spliced columns."""
        return slice(self.start and self.start + self.given.length, self.stop + self.given.length)

    @cached_property
    def _sources(self) -> np.ndarray:
        return self._splice.sources[:, self.span]

    @cached_property
    def width(self) -> int:
        """How many of the caller's columns it reads, from `start` on."""
        return max(self.stop, int(self._sources.max()) + 1) - self.start

    @property
    def mask(self) -> np.ndarray:
        """Over the cache's columns and its own."""
        return self._splice.mask[:, : self.span.stop]

    @property
    def positions(self) -> np.ndarray:
        return self._splice.positions[:, self.span]

    @property
    def token_columns(self) -> np.ndarray:
        """For observers, before the prompt is put in: the caller's column counted from `start`, or -1 at padding."""
        return np.where(self._splice.real[:, self.start : self.start + self.width], np.arange(self.width), -1)

    @property
    def columns(self) -> np.ndarray:
        """The same afterwards, and -1 at the prompt."""
        columns = self._splice.columns[:, self.span]
        return np.where(columns < 0, -1, columns - self.start)

    @property
    def holds_input(self) -> bool:
        """If not, it has only new tokens, and no part of the prompt."""
        return self.start < self.given.real.shape[1]

    def embeds(self, prompt: Tensor | None, embeds: Tensor) -> Tensor:
        """From the embeddings of the `width` columns that it reads."""
        if prompt is None or not self.holds_input:
            return embeds
        columns = upload((self._sources - self.start).clip(0), embeds.device)
        return put_prompt(
            arrive(prompt, embeds.device), self._sources, torch.take_along_dim(embeds, columns[..., None], 1)
        )

    def ids(self, ids: Tensor, filler: int) -> Tensor:
        """From the ids of the `width` columns that it reads, with `filler` at the prompt."""
        columns = upload(self._sources - self.start, ids.device)
        return torch.where(columns < 0, filler, ids.gather(1, columns.clamp(min=0)))

    def types(self, types: Tensor) -> Tensor:
        """Token types for all columns so far get 0 at the prompt. Those for the new tokens alone stay as they are."""
        if types.shape[1] != self.stop:
            return types
        return Window(self.given, 0, self.stop).ids(types, 0)

    def moved(self, first: np.ndarray, axes: int) -> np.ndarray:
        """Positions that images have moved, from those of the input, [axes, rows, spliced columns].

        The loop of some models has one axis more, which comes first and counts the tokens.
        """
        new = first.max((0, 2))[:, None] + 1 + np.arange(max(self.span.stop - first.shape[2], 0))
        moved = np.concatenate([first, np.broadcast_to(new, (len(first), *new.shape))], 2)[..., self.span]
        return moved if axes == len(first) else np.concatenate([self.positions[None], moved])
