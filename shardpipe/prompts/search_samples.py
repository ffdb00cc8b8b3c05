"""Which examples a search sets aside, and which each step takes. Both have the labels in the data's proportions.

A sample with too many of one label would favour any prompt that leans to that label.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardpipe.prompts.batch_order import BatchOrder
from shardpipe.prompts.data.examples import Example


def split(examples: list[Example], labels: list[str], most: int, seed: int) -> tuple[list[Example], list[Example]]:
    """Those to learn from, and up to a third set aside, any start of which is a fair sample too."""
    order = _even_shuffle(_kinds(examples, labels), torch.Generator().manual_seed(seed))
    count = min(most, max(len(examples) // 3, 1), len(examples) - 1)
    return [examples[i] for i in order[count:].sort().values.tolist()], [examples[i] for i in order[:count].tolist()]


class EvenBatchOrder(BatchOrder):
    """Each label is spread evenly over a pass."""

    def __init__(self, examples: Sequence[Example], labels: list[str], batch_size: int, seed: int) -> None:
        super().__init__(examples, batch_size, seed)
        self._kinds = _kinds(examples, labels)

    def _passes(self) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(self._seed)
        while True:
            yield _even_shuffle(self._kinds, generator)


def _kinds(examples: Sequence[Example], labels: list[str]) -> Tensor:
    """A conversation goes by its last reply. Without labels, all examples are of one kind."""
    numbers = {label: number for number, label in enumerate(labels)}
    return torch.tensor([numbers.get(example.target, 0) for example in examples])


def _even_shuffle(kinds: Tensor, generator: torch.Generator) -> Tensor:
    order = torch.randperm(len(kinds), generator=generator)
    places = torch.empty(len(kinds), dtype=torch.float64)
    for kind in kinds.unique():
        members = kinds[order] == kind
        count = int(members.sum())
        places[members] = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    return order[places.argsort(stable=True)]
