"""Weights that more than one stage uses, such as an embedding tied to the head."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from shardpipe.compat.transforms import active_transform, plain_move
from shardpipe.engine.runtime.gradients import Gradients, connected
from shardpipe.engine.runtime.transfer import Route, route

TiedWeights = Mapping[Tensor, Tensor]  # For each tied weight, the tensor that a stage computes with.
_Copies = dict[tuple[Tensor, torch.device], Route]  # By weight and target: those that may still be running.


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

    def weights_of(self, stage: int) -> TiedWeights:
        """What `stage` computes with in place of each tied weight, up to date at once."""
        with self.for_call([stage]) as by_stage:
            return by_stage[stage]

    @contextmanager
    def for_call(self, stages: Iterable[int], gradients: Gradients | None = None) -> Iterator[dict[int, TiedWeights]]:
        """Each stage's tied weights. Replicas are copied meanwhile, and no device waits for one until it is looked up.

        They are copied every time: a write through `.data` leaves no trace by which to tell that one is stale.
        """
        copies: _Copies = {}
        try:
            values = {stage: self._values(stage, gradients, copies) for stage in stages}
            yield {stage: _Arriving(each, partial(self._await, copies, stage)) for stage, each in values.items()}
        finally:
            while copies:
                copies.popitem()[1].finish()

    def _values(self, stage: int, gradients: Gradients | None, copies: _Copies) -> TiedWeights:
        """Each stage sums its own gradient, even on a shared device.

        The order in which threads would add to one tensor changes from run to run, and with it the last bits.
        """
        if active_transform():
            used = ((weight, stages[stage]) for weight, stages in self._users.items() if stage in stages)
            return {weight: plain_move(weight, device) for weight, device in used if device != weight.device}
        result = {}
        for weight, stages in self._users.items():
            if stage not in stages:
                continue
            value = weight if stages[stage] == weight.device else self._replica(weight, stages[stage], copies)
            if not (weight.requires_grad and torch.is_grad_enabled()):
                result[weight] = value
            elif gradients is None:
                result[weight] = connected(weight, value)
            elif stage != min(stages):
                result[weight] = gradients.proxy(weight, value)
        return {weight: value for weight, value in result.items() if value is not weight}

    def _replica(self, weight: Tensor, device: torch.device, copies: _Copies) -> Tensor:
        replica = self._replicas[weight, device]
        if (weight, device) not in copies:
            way = copies[weight, device] = route(weight.device, device).background
            way.start(weight, replica.data)  # `.data`: an earlier call's graph stays valid.
        return replica

    def _await(self, copies: _Copies, stage: int, weight: Tensor) -> None:
        key = weight, self._users[weight][stage]
        if (way := copies.get(key)) is not None:
            way.finish()
            copies.pop(key, None)  # Only now: another stage on that device must not get ahead of the wait.


class _Arriving(TiedWeights):
    def __init__(self, values: TiedWeights, wait_for: Callable[[Tensor], None]) -> None:
        self._values, self._wait_for = values, wait_for

    def __getitem__(self, weight: Tensor) -> Tensor:
        value = self._values[weight]
        self._wait_for(weight)
        return value

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
