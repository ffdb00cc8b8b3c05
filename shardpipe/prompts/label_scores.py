"""How likely each label is, given the losses of the rows that end in them."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from shardpipe.prompts.encoding import Encoded


def extensions(rows: Sequence[Encoded], labels: int) -> Tensor:
    """`[examples, labels, labels]`: whether the second label's tokens go on from the first's, with none between.

    Each example has `labels` rows in turn.
    """
    targets = [tuple(row.ids[row.target_start :]) for row in rows]
    return torch.tensor([_extensions(tuple(targets[at : at + labels])) for at in range(0, len(rows), labels)])


def label_scores(losses: Tensor, extends: Tensor) -> Tensor:
    """Log-probabilities, `[examples, labels]` like the rows' summed `losses`.

    A label that starts another, as `1` does `10`, keeps only the probability that does not go on to the other.
    """
    ratios = (losses[:, :, None] - losses[:, None, :]).masked_fill(~extends.to(losses.device), -torch.inf).exp()
    return (1 - ratios.sum(dim=2)).clamp(min=torch.finfo(losses.dtype).eps).log() - losses


@lru_cache(maxsize=16)
def _extensions(targets: tuple[tuple[int, ...], ...]) -> list[list[bool]]:
    parents = [
        max((start for start in targets if start != target and target[: len(start)] == start), key=len, default=None)
        for target in targets
    ]
    return [[parent == start for parent in parents] for start in targets]
