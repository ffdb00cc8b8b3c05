"""How often weights have been written to, counting the steps of fused optimizers, which leave `_version` alone."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from shardpipe.partition.model.snapshots import versions


def count_writes(values: Iterable[object]) -> dict[int, int]:
    """By the id of each tensor. Only a change in a count means something."""
    steps = _fused_steps()
    return {id(x): version + steps.get(id(x), 0) for x, version in versions(values).items()}


@cache
def _fused_steps() -> Counter[int]:
    steps = Counter[int]()

    def count(optimizer: Optimizer, *_: object) -> None:
        weights: list[Tensor] = [x for group in optimizer.param_groups if group.get("fused") for x in group["params"]]
        steps.update(id(x) for x in weights if x.grad is not None)

    register_optimizer_step_post_hook(count)
    return steps
