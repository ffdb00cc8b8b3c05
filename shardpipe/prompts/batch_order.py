"""Which examples each step takes."""

from collections.abc import Iterator, Sequence

import torch

from shardpipe.prompts.data.examples import Example


class BatchOrder:
    """Shuffled passes over the examples, cut into batches. The same seed gives the same batches on every rank."""

    def __init__(self, examples: Sequence[Example], batch_size: int, seed: int) -> None:
        self._examples = examples
        self._batch_size = min(batch_size, len(examples))
        self._seed = seed

    def batches(self, start_step: int = 0) -> Iterator[list[Example]]:
        """Without end. A batch runs on into the next pass, so no example is left out."""
        to_skip = start_step * self._batch_size
        batch: list[Example] = []
        for shuffled in self._passes():
            for index in shuffled[to_skip:].tolist():
                batch.append(self._examples[index])
                if len(batch) == self._batch_size:
                    yield batch
                    batch = []
            to_skip = max(to_skip - len(shuffled), 0)

    def visited(self, steps: int) -> list[Example]:
        """The examples that a run of this length uses, in the order they were given."""
        first_pass = next(self._passes())[: steps * self._batch_size]
        return [self._examples[index] for index in first_pass.sort().values.tolist()]

    def _passes(self) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(self._seed)
        while True:
            yield torch.randperm(len(self._examples), generator=generator)
