"""Which forwards of transformers' loop a capture keeps, and for which rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from transformers import StoppingCriteriaList

from shardpipe.engine.observers.capture import Capture
from shardpipe.engine.observers.observer import Observers


@dataclass
class Progress:
    observers: Observers
    ended: np.ndarray | None = None  # [the loop's rows]: True once the loop fills the row with padding.
    _is_aside: bool = False

    @property
    def acting(self) -> Observers:
        """In the next forward. A loop that checks for the end a step late runs one that makes no token."""
        makes_token = not self._is_aside and (self.ended is None or not self.ended.all())
        return [each for each in self.observers if makes_token or not isinstance(each, Capture)]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a forward on other tokens than the rows' own, as guidance makes."""
        self._is_aside = True
        try:
            yield
        finally:
            self._is_aside = False


class NotingEnds(StoppingCriteriaList):
    def __init__(self, criteria: list[Callable[..., Tensor]], progress: Progress) -> None:
        super().__init__(criteria)
        self._progress = progress

    def __call__(self, input_ids: Tensor, scores: tuple[Tensor] | None, **keywords: object) -> Tensor:
        is_done, earlier = super().__call__(input_ids, scores, **keywords), self._progress.ended
        self._progress.ended = is_done.cpu().numpy() | (False if earlier is None else earlier)
        return is_done
