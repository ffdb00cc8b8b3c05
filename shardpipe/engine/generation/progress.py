"""How far transformers' loop has got: which rows have ended, which forwards a capture keeps, and the tokens so far."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from shardpipe.engine.observers.capture import Capture
from shardpipe.engine.observers.observer import Observers
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.runtime.frames import LoopRows, upload


@dataclass
class Progress:
    observers: Observers
    row_count: int  # The caller's.
    output_device: torch.device
    ended: np.ndarray | None = None  # [the loop's rows]: True once the loop fills the row with padding.
    is_aside: bool = False
    tokens_given: int = 0  # These two leave out the calls that are reported by themselves.
    tokens_computed: int = 0
    last_logits: Tensor | None = None  # Of the latest forward that made a token.
    endings: dict[int, tuple[np.ndarray, Tensor]] = field(default_factory=dict)  # See `end`.

    @property
    def has_ended(self) -> bool:
        """A loop that checks for the end a step late then runs a forward that makes no token."""
        return self.ended is not None and bool(self.ended.all())

    @property
    def acting(self) -> Observers:
        """In the next forward."""
        makes_token = not self.is_aside and not self.has_ended
        return [each for each in self.observers if makes_token or not isinstance(each, Capture)]

    def loop(self, count: int, first_column: int) -> LoopRows:
        """For a forward on `count` rows. Beams and samples repeat each of the caller's."""
        return LoopRows(np.arange(count) * self.row_count // count, first_column, None if self.is_aside else self.ended)

    def note(self, logits: Tensor) -> None:
        if not self.is_aside and not self.has_ended:
            self.last_logits = logits[:, -1]

    def end(self, is_done: np.ndarray, width: int) -> None:
        """The rows that end at this width of the loop's ids are kept, with the logits of their last token."""
        earlier = np.zeros_like(is_done) if self.ended is None else self.ended
        self.ended, rows = is_done | earlier, np.flatnonzero(is_done & ~earlier)
        if len(rows) and self.last_logits is not None:
            self.endings[width] = rows, self.last_logits[upload(rows, self.last_logits.device)]

    def count(self, given: int, computed: int) -> None:
        self.tokens_given += given
        self.tokens_computed += computed

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a forward on other tokens than the rows' own, as guidance makes."""
        self.is_aside = True
        try:
            yield
        finally:
            self.is_aside = False


class Stopping(StoppingCriteriaList):
    """The first rank's criteria decide for all. With a `progress`, it is told which rows have ended."""

    def __init__(self, criteria: list[Callable[..., Tensor]], group: RankGroup, progress: Progress | None) -> None:
        super().__init__(criteria)
        self._group, self._progress = group, progress

    def __call__(self, input_ids: Tensor, scores: tuple[Tensor] | None, **keywords: object) -> Tensor:
        is_done = self._group.of_first_rank("stopping", super().__call__(input_ids, scores, **keywords))
        if self._progress is not None:
            self._progress.end(is_done.cpu().numpy(), input_ids.shape[1])
        return is_done
