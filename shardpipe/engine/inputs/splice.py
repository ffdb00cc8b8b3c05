"""Where a soft prompt goes in each row. Every call, on every path, places it with this code."""

from dataclasses import dataclass, replace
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
    length: int  # Of the prompt and the lead; 0 if there is neither.
    at: np.ndarray  # [rows]: how many of the row's own tokens come before the prompt.
    index: np.ndarray | None = None  # [rows]: which of several prompts each has.
    lead: int = 0  # 1 if a prefix's last token comes before each row.

    def of_rows(self, rows: np.ndarray, real: np.ndarray | None = None) -> "Splice":
        """For some of the rows, in other columns if `real` is given."""
        index = None if self.index is None else self.index[rows]
        return replace(self, real=self.real[rows] if real is None else real, at=self.at[rows], index=index)

    @property
    def arguments(self) -> dict[str, Tensor]:
        """Those of a call that place the prompt so."""
        index = {} if self.index is None else {"prompt_index": torch.from_numpy(self.index)}
        return {"prompt_at": torch.from_numpy(self.at), **index}

    @cached_property
    def starts(self) -> np.ndarray:
        """[rows]: the caller's column before which the prompt goes."""
        after_last_before = (self.real.cumsum(1) < self.at[:, None]).sum(1) + 1
        return np.where(self.at > 0, after_last_before, self.real.argmax(1))

    @cached_property
    def sources(self) -> np.ndarray:
        """The caller's column, or `-1 - i` for token `i` of the lead and all prompts, laid end to end."""
        spliced = np.arange(self.real.shape[1] + self.length)
        if not self.length:
            return np.broadcast_to(spliced, self.real.shape)
        firsts, length = self.real.argmax(1)[:, None], self.length - self.lead
        columns = spliced - self.lead * (spliced > firsts)
        offsets = columns - self.starts[:, None]
        in_prompt = -1 - self.lead - offsets - (0 if self.index is None else self.index[:, None] * length)
        sources = np.where(offsets < 0, columns, np.where(offsets < length, in_prompt, columns - length))
        return np.where(spliced == firsts, -1, sources) if self.lead else sources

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
        after_lead = self.lead * (columns >= self.real.argmax(1)[:, None])
        return columns + after_lead + (self.length - self.lead) * (columns >= self.starts[:, None])

    @property
    def follow_soft_tokens(self) -> np.ndarray:
        """[rows, columns]: True at the token that comes straight after the prompt, or the lead."""
        counts = self.real.cumsum(1)
        follows_prompt = (counts == self.at[:, None] + 1) & (self.length > self.lead)
        return self.real & (follows_prompt | ((counts == 1) & bool(self.lead)))

    @cached_property
    def positions(self) -> np.ndarray:
        """The default `position_ids`. Padding repeats a neighbour's."""
        return (self.mask.cumsum(1) - 1).clip(0)

    def spread(self, values: np.ndarray, at_prompt: int) -> np.ndarray:
        """An array in the caller's columns, in the spliced ones."""
        if not self.length:
            return values
        return np.where(self.sources < 0, at_prompt, np.take_along_axis(values, self.sources.clip(0), 1))

    def without_lead(self, x: Tensor) -> Tensor:
        """Of values in the spliced columns."""
        columns = np.nonzero(self.sources != -1)[1].reshape(len(self.real), -1)
        return x[torch.arange(len(x), device=x.device)[:, None], upload(columns, x.device)]

    def embeds(self, prompt: Tensor, embeds: Tensor) -> Tensor:
        """The rows' embeddings, [rows, columns, hidden], with the prompt put in."""
        columns = upload(self.sources.clip(0), embeds.device)[..., None].expand(-1, -1, embeds.shape[2])
        return put_prompt(arrive(prompt, embeds.device), self.sources, embeds.gather(1, columns))


def put_prompt(prompt: Tensor, sources: np.ndarray, embeds: Tensor) -> Tensor:
    """`embeds`, with the prompt's tokens wherever `sources` names one. Their gradient is summed in their own dtype."""
    index = upload(-1 - sources, embeds.device)
    return torch.where(index[..., None] >= 0, functional.embedding(index.clamp(min=0), prompt).to(embeds.dtype), embeds)
