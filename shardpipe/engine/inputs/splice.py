"""Where a soft prompt goes in each row. Every call, on every path, places it with this code."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.transfer import arrive


@dataclass(frozen=True)
class Splice:
    """The caller's padded rows, each with `length` more columns. Arrays are [rows, columns + length].

    The prompt always lies next to a token, never across padding from it: a sliding window would count the pads between.
    """

    real: np.ndarray  # [rows, columns]: False at padding.
    length: int  # Of the prompt; 0 if there is none.
    at: np.ndarray  # [rows]: how many of the row's own tokens come before the prompt.

    @cached_property
    def starts(self) -> np.ndarray:
        """[rows]: the spliced column of the prompt's first token."""
        after_last_before = (self.real.cumsum(1) < self.at[:, None]).sum(1) + 1
        return np.where(self.at > 0, after_last_before, self.real.argmax(1))

    @cached_property
    def sources(self) -> np.ndarray:
        """The caller's column, or `-1 - i` for token `i` of the prompt."""
        columns = np.arange(self.real.shape[1] + self.length)
        if not self.length:
            return np.broadcast_to(columns, self.real.shape)
        offsets = columns - self.starts[:, None]
        return np.where(offsets < 0, columns, np.where(offsets < self.length, -1 - offsets, columns - self.length))

    @cached_property
    def mask(self) -> np.ndarray:
        """The attention mask: True at tokens and at the prompt."""
        return self.spread(self.real, True)

    @cached_property
    def columns(self) -> np.ndarray:
        """The caller's column of each token, and -1 at padding and at the prompt."""
        return np.where(self.mask & (self.sources >= 0), self.sources, -1)

    @cached_property
    def places(self) -> np.ndarray:
        """[rows, columns]: the spliced column of each of the caller's."""
        columns = np.arange(self.real.shape[1])
        return columns + self.length * (columns >= self.starts[:, None])

    @cached_property
    def positions(self) -> np.ndarray:
        """The default `position_ids`. Padding repeats a neighbour's."""
        return (self.mask.cumsum(1) - 1).clip(0)

    def spread(self, values: np.ndarray, at_prompt: int) -> np.ndarray:
        """An array in the caller's columns, in the spliced ones."""
        if not self.length:
            return values
        return np.where(self.sources < 0, at_prompt, np.take_along_axis(values, self.sources.clip(0), 1))

    def embeds(self, prompt: Tensor, embeds: Tensor) -> Tensor:
        """The rows' embeddings, [rows, columns, hidden], with the prompt put in."""
        columns = upload(self.sources.clip(0), embeds.device)[..., None].expand(-1, -1, embeds.shape[2])
        return put_prompt(arrive(prompt, embeds.device), self.sources, embeds.gather(1, columns))


def put_prompt(prompt: Tensor, sources: np.ndarray, embeds: Tensor) -> Tensor:
    """`embeds`, with the prompt's tokens wherever `sources` names one. Their gradient is summed in their own dtype."""
    index = upload(-1 - sources, embeds.device)
    return torch.where(index[..., None] >= 0, functional.embedding(index.clamp(min=0), prompt).to(embeds.dtype), embeds)
