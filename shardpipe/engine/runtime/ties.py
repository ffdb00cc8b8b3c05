"""Weights that more than one stage uses, such as an embedding tied to the head."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shardpipe.engine.runtime.gradients import Gradients, connected
from shardpipe.engine.runtime.transfer import route

StandIns = dict[Tensor, Tensor]


class Ties:
    """The parameter lives with the first stage that uses it, and each other device has a replica."""

    def __init__(self, parts: Iterable[tuple[nn.Module, int, torch.device]]) -> None:
        users: dict[Tensor, dict[int, torch.device]] = {}
        for module, stage, device in parts:
            for weight in module.parameters():
                users.setdefault(weight, {})[stage] = device
        self._users = {weight: stages for weight, stages in users.items() if len(stages) > 1}
        self._replicas = {
            (weight, device): torch.empty_like(weight, device=device)
            for weight, stages in self._users.items()
            for device in set(stages.values()) - {weight.device}
        }

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._users

    def stand_ins(self, stage: int, gradients: Gradients | None = None) -> StandIns:
        """What `stage` computes with during one call, in place of each tied weight.

        Each stage sums its own gradient, even on a shared device: the order in which threads would add to one
        tensor changes from run to run, and with it the last bits.
        """
        result = {}
        for weight, stages in self._users.items():
            if stage not in stages:
                continue
            value = weight if stages[stage] == weight.device else self._refreshed(weight, stages[stage])
            if not (weight.requires_grad and torch.is_grad_enabled()):
                result[weight] = value
            elif gradients is None:
                result[weight] = connected(weight, value)
            elif stage != min(stages):
                result[weight] = gradients.stand_in(weight, value)
        return {weight: value for weight, value in result.items() if value is not weight}

    def _refreshed(self, weight: Tensor, device: torch.device) -> Tensor:
        """Copied every time: a write through `.data` leaves no trace by which to tell that it has changed."""
        replica = self._replicas[weight, device]
        route(weight.device, device).copy(weight, out=replica.data)  # `.data`: an earlier call's graph stays valid.
        return replica
