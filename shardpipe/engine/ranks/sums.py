"""Adding up, across ranks, the gradients that one call gave."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardpipe.engine.gradients import Gradients
from shardpipe.engine.ranks.team import Team
from shardpipe.engine.transfer import arrive

_BUCKET_BYTES = 2**22  # Smaller tensors travel together: each sum costs a round trip, however small.


class RankGradients(Gradients):
    def closed_over(self, weights: set[Tensor]) -> list[Tensor]:
        """The new gradients of tensors that `loss_fn` or an intervention brought to this rank's stage."""
        leaves = [leaf for leaf in self._set_aside if leaf not in weights and leaf.grad is not None]
        for gathered in self._gathered.values():
            gathered.update({tensor: grad.clone() for tensor, grad in gathered.items()})  # They may be views.
        grads: list[Any] = [leaf.grad for leaf in leaves]
        return grads + [grad for gathered in self._gathered.values() for grad in gathered.values()]


def filled_gradients(leaves: Sequence[Tensor], anyone_has: Sequence[bool]) -> list[Tensor]:
    """The gradients to sum. One that only other ranks have, as of an expert that no row here chose, is zeros."""
    grads = []
    for leaf in (leaf for leaf, has in zip(leaves, anyone_has, strict=True) if has):
        leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
        grads.append(leaf.grad)
    return grads


def sum_all_(team: Team, tensors: Sequence[Tensor], group: Any) -> None:
    if group is None:
        return
    buckets: list[list[Tensor]] = []
    size = 0
    for x in tensors:
        size += x.nbytes
        if not buckets or size > _BUCKET_BYTES or x.dtype != buckets[-1][0].dtype:
            buckets.append([])
            size = x.nbytes
        buckets[-1].append(x)
    for bucket in buckets:
        if len(bucket) == 1 and bucket[0].is_contiguous() and bucket[0].device == team.device:
            team.sum_(bucket[0], group)
            continue
        flat = torch.cat([arrive(x, team.device).flatten() for x in bucket])
        team.sum_(flat, group)
        for x, part in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            x.copy_(part.view(x.shape))
