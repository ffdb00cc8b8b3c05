"""The loss that a search lowers.

With labels it is the cross-entropy among them, as evaluation chooses among them. The targets' own loss would fall most
by teaching the model that some label comes next, which makes no answer more right. Other targets have their own loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers.utils import ModelOutput

from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.encoding import Encoded
from shardpipe.prompts.fixed_context import FixedContext
from shardpipe.prompts.label_scores import extensions, label_scores
from shardpipe.prompts.ranks import on_first_rank
from shardpipe.prompts.task import Task
from shardpipe.prompts.text_prompt import TextPrompts

# Where the labels' scores hardly differ between examples, a lean to one label decides most answers and yet costs almost
# no cross-entropy. So such scores are multiplied up to this standard deviation, which changes no answer.
_LEAST_SPREAD = 0.6
_MOST_SCALE = 4.0


@dataclass(frozen=True)
class Marks:
    """One prompt's results, with an entry for each example. They are plain numbers, the same on every rank."""

    losses: tuple[float, ...] = ()
    weights: tuple[int, ...] = ()  # 1 with labels, and otherwise the target's tokens, over which its loss is summed
    hits: tuple[bool, ...] = ()  # only with labels

    def __add__(self, other: Self) -> "Marks":
        return Marks(self.losses + other.losses, self.weights + other.weights, self.hits + other.hits)

    @property
    def loss(self) -> float:
        """Infinite rather than NaN, so that such a prompt loses every comparison."""
        return math.fsum(self.losses) / sum(self.weights) if all(map(math.isfinite, self.losses)) else math.inf

    @property
    def accuracy(self) -> float | None:
        return sum(self.hits) / len(self.hits) if self.hits else None


class SearchLoss:
    """Scores prompts, given as token ids, on examples with one reply each. `tokens` counts those of all rows so far."""

    def __init__(self, task: Task, prompts: TextPrompts, labels: list[str]) -> None:
        self._model, self._encoder = task.model, task.encoder
        self._prompts = prompts
        self._labels = labels
        self._scale = 1.0
        self._context = FixedContext(task.model)
        self.tokens = 0

    def asked(self, examples: Sequence[Example]) -> list[Example]:
        """Each example with every label in turn, or as it is."""
        return [each._replace(target=target) for each in examples for target in self._labels or [each.target]]

    def calibrate(self, examples: Sequence[Example]) -> Marks:
        """Fixes the scale of the labels' scores from those with no prompt, and returns the marks with no prompt."""
        rows = [self._encoder.encode(each) for each in self.asked(examples)]
        losses = self._row_losses(rows)
        if self._labels:
            self._scale = on_first_rank(lambda: _scale_for(self._scores(rows, losses)))
        return on_first_rank(lambda: self._marks(rows, losses, examples))

    def marks(self, prompts: Sequence[list[int]], examples: Sequence[Example]) -> list[Marks]:
        """From one call, in which the token tree computes each prompt once, and each text once for all its labels."""
        asked = self.asked(examples)
        rows = [[self._prompts.encode(ids, each) for each in asked] for ids in prompts]
        losses = self._row_losses([row for part in rows for row in part]).view(len(prompts), -1)
        # Devices may round a near tie differently, and every rank must make the same choices.
        return on_first_rank(lambda: [self._marks(*each, examples) for each in zip(rows, losses, strict=True)])

    def gradient(self, ids: list[int], examples: Sequence[Example]) -> Tensor:
        """To the prompt's embeddings, `[length, hidden]`."""
        rows = [self._prompts.around_prompt(ids, each) for each in self.asked(examples)]
        self.tokens += sum(len(row.ids) + len(ids) for row in rows)
        self._context.narrow_to(rows)
        with torch.no_grad():
            embeds = self._model.embed(torch.tensor(ids)).float()
        with torch.enable_grad():
            if self._labels:
                self._backward_among_labels(rows, examples, embeds.requires_grad_())
            else:
                self._context.call(self._model.forward_backward, rows, prompt_embeds=embeds.requires_grad_())
        assert embeds.grad is not None
        return embeds.grad

    def _backward_among_labels(self, rows: list[Encoded], examples: Sequence[Example], embeds: Tensor) -> None:
        count = len(self._labels)
        groups, extends, truth = torch.arange(len(rows)) // count, extensions(rows, count), self._truth(examples)

        def among_labels(out: ModelOutput, indices: Tensor) -> Tensor:
            which = groups[indices[::count]]
            scores = label_scores(out.token_losses.sum(dim=1).view(-1, count), extends[which])
            return self._cross_entropy(scores, truth[which]).repeat_interleave(count)

        self._context.call(
            self._model.forward_backward, rows, prompt_embeds=embeds, loss_fn=among_labels, groups=groups
        )

    def _row_losses(self, rows: list[Encoded]) -> Tensor:
        self.tokens += sum(len(row.ids) for row in rows)
        return self._context.call(self._model.score, rows).row_losses.cpu().double()

    def _marks(self, rows: list[Encoded], losses: Tensor, examples: Sequence[Example]) -> Marks:
        if not self._labels:
            return Marks(tuple(losses.tolist()), tuple(len(row.ids) - row.target_start for row in rows))
        scores, truth = self._scores(rows, losses), self._truth(examples)
        hits = scores.argmax(dim=1) == truth
        return Marks(tuple(self._cross_entropy(scores, truth).tolist()), (1,) * len(truth), tuple(hits.tolist()))

    def _scores(self, rows: list[Encoded], losses: Tensor) -> Tensor:
        return label_scores(losses.view(-1, len(self._labels)), extensions(rows, len(self._labels)))

    def _cross_entropy(self, scores: Tensor, truth: Tensor) -> Tensor:
        return cross_entropy(scores * self._scale, truth.to(scores.device), reduction="none")

    def _truth(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([self._labels.index(example.target) for example in examples])


def _scale_for(scores: Tensor) -> float:
    """`scores` is `[examples, labels]`. What a whole example or a whole label has in common tells no examples apart."""
    centred = scores - scores.mean(dim=1, keepdim=True)
    spread = (centred - centred.mean(dim=0)).square().mean().sqrt().item()
    return min(max(_LEAST_SPREAD / spread, 1.0), _MOST_SCALE) if spread > 0 else 1.0
