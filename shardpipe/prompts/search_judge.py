"""The best prompt so far, judged on the examples that a search sets aside."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.search_loss import Marks, SearchLoss

# After this share of the examples, a challenger that is behind by more than this many standard errors is dropped.
_ROUNDS = ((0.25, 0.5), (0.5, 0.0))
_FEWEST_TO_DROP = 8  # examples


@dataclass(frozen=True)
class SetAside:
    """How a search's prompt does on the training examples that were set aside to choose it.

    Attributes:
        examples: How many there are. With 0, the data's only example stood in.
        loss: The loss that the search lowers, with the prompt.
        loss_before: The same with no prompt.
        accuracy: The share of labels that it gets right with the prompt, or None if the targets are not labels.
        accuracy_before: The same with no prompt.
    """

    examples: int
    loss: float
    loss_before: float
    accuracy: float | None
    accuracy_before: float | None


class Judge:
    """Holds the best prompt. Its marks are kept, so a challenger is compared with it example by example."""

    def __init__(self, loss: SearchLoss, examples: Sequence[Example], no_prompt: Marks, start: list[int]) -> None:
        self._loss = loss
        self._examples = examples
        self._no_prompt = no_prompt
        self._tried = {tuple(start)}
        self.best = start
        (self._marks,) = loss.marks([start], examples)

    @property
    def beats_no_prompt(self) -> bool:
        return self._helps(self._marks)

    def figures(self, examples: int) -> SetAside:
        marks, before = self._marks, self._no_prompt
        return SetAside(examples, marks.loss, before.loss, marks.accuracy, before.accuracy)

    def challenge(self, ids: list[int]) -> bool:
        """Whether `ids` becomes the best. Most challengers lose, so they are scored on a growing sample."""
        if tuple(ids) in self._tried:
            return False
        self._tried.add(tuple(ids))
        marks = Marks()
        for share, errors in _ROUNDS:
            if (count := int(share * len(self._examples))) >= _FEWEST_TO_DROP:
                marks = self._extended(marks, ids, count)
                if self._is_behind(marks, errors):
                    return False
        marks = self._extended(marks, ids, len(self._examples))
        if wins := self._rank(marks) < self._rank(self._marks):
            self.best, self._marks = ids, marks
        return wins

    def _extended(self, marks: Marks, ids: list[int], count: int) -> Marks:
        return marks + self._loss.marks([ids], self._examples[len(marks.losses) : count])[0]

    def _is_behind(self, marks: Marks, errors: float) -> bool:
        gaps = [ours - best for ours, best in zip(marks.losses, self._marks.losses, strict=False)]
        if not all(map(math.isfinite, gaps)):
            return math.isinf(marks.loss)
        return fmean(gaps) > errors * stdev(gaps) / math.sqrt(len(gaps))

    def _rank(self, marks: Marks) -> tuple[bool, float]:
        """A prompt that helps is never given up for one that has a lower loss but gets fewer right than none."""
        return not self._helps(marks), marks.loss

    def _helps(self, marks: Marks) -> bool:
        return marks.loss < self._no_prompt.loss and sum(marks.hits) >= sum(self._no_prompt.hits)
