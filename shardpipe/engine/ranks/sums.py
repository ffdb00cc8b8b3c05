"""Adding up, across ranks, the gradients that one call gave."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardpipe.engine.ranks.communicator import Communicator
from shardpipe.engine.runtime.gradients import Gradients, is_scaffold, leaves_of
from shardpipe.engine.runtime.transfer import arrive

_BUCKET_BYTES = 2**22  # Smaller tensors travel together: each sum costs a round trip, however small.


class RankGradients(Gradients):
    """Sorts out the tensors that `loss_fn` or an intervention brought to this rank's stage."""

    def known_to_all(self, given: Sequence[Tensor], replicated: Sequence[Tensor], weights: set[Tensor]) -> list[Tensor]:
        """Leaves that every rank can list in the same order, and whose gradients can thus be summed over all.

        They are one for each replicated tensor, and those that it, the prompt or the inputs were computed from.
        """
        sources = [(x, x) for x in (*given, *replicated) if x.requires_grad]
        leaves = [x for x in leaves_of(sources, stop_at_replicas=False) if x not in weights and not is_scaffold(x)]
        self.set_aside(leaves)
        for tensor in replicated:
            leaves.append(self.proxy(tensor, tensor))
            for grad in (gathered.pop(tensor) for gathered in self._gathered.values() if tensor in gathered):
                leaves[-1].grad = arrive(grad, tensor.device).to(tensor.dtype, copy=True)
        return list(dict.fromkeys(leaves))

    def closed_over(self, known: set[Tensor]) -> dict[Tensor, Tensor]:
        """The others, with their new gradients."""
        for gathered in self._gathered.values():
            gathered.update({tensor: grad.clone() for tensor, grad in gathered.items()})  # They may be views.
        found = {leaf: leaf.grad for leaf in self._set_aside if leaf not in known and leaf.grad is not None}
        return found | {tensor: grad for gathered in self._gathered.values() for tensor, grad in gathered.items()}


def filled_gradients(leaves: Sequence[Tensor], anyone_has: Sequence[bool]) -> list[Tensor]:
    """The gradients to sum. One that only other ranks have, as of an expert that no row here chose, is zeros."""
    grads = []
    for leaf in (leaf for leaf, has in zip(leaves, anyone_has, strict=True) if has):
        leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
        grads.append(leaf.grad)
    return grads


def sum_all_(communicator: Communicator, tensors: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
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
        if len(bucket) == 1 and bucket[0].is_contiguous() and bucket[0].device == communicator.device:
            communicator.sum_(bucket[0], group)
            continue
        flat = torch.cat([arrive(x, communicator.device).flatten() for x in bucket])
        communicator.sum_(flat, group)
        for x, part in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            x.copy_(part.view(x.shape))
