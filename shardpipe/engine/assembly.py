"""A language model placed on its devices, made callable across them, and probed."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from shardpipe.engine.gates import Gate
from shardpipe.engine.ties import Ties
from shardpipe.engine.transfer import arrive, move_weight, route
from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.placement import Placement, place
from shardpipe.partition.probes import Probes, Randomness
from shardpipe.partition.stage import Shell

_RANDOM_SETTINGS = ("drop", "jitter", "noise")


class Assembly:
    """Valid until the model's modules or weights are replaced."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, placement: Placement) -> None:
        self.anatomy, self.placement = anatomy, placement
        self.devices = placement.devices
        self.last_stage = len(self.devices) - 1
        self.stage_of_parts = placement.stage_of_parts(anatomy)
        parts = [(anatomy.module(name), stage, self.devices[stage]) for name, stage in self.stage_of_parts.items()]
        place([*((module, device) for module, _, device in parts), (model, self.devices[0])], move_weight)
        check_routes(self.devices)
        self.ties = Ties(parts)
        self.probes = self._probe_and_wire()
        self._rates = [
            (vars(module), name)
            for module in anatomy.model.modules()
            for name, value in vars(module).items()
            if type(value) in (int, float) and (name == "p" or any(word in name for word in _RANDOM_SETTINGS))
        ]
        self._randomness: dict[tuple[Any, ...], Randomness] = {}

    def _probe_and_wire(self) -> Probes:
        """If the model's own code mixes its blocks' outputs with other tensors, they all return to one device."""
        for home in (None, self.devices[0]):
            wire = partial(_wire, self.stage_of_parts, self.devices, self.ties, home)
            try:
                probes = Probes(self.anatomy, self.placement, wire, arrive)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if home is not None or len(set(self.devices)) == 1:
                    name = type(self.anatomy.model).__name__
                    raise ValueError(f"{name} cannot be split: its own forward raised {error!r}.") from error
            else:
                break
        wire(self.anatomy)
        return probes

    @property
    def device_map(self) -> dict[str, int | str]:
        """As accelerate writes one, with a number for a GPU."""
        devices = {name: self.devices[stage] for name, stage in self.stage_of_parts.items()}
        return {name: device.index if device.type == "cuda" else str(device) for name, device in devices.items()}

    def randomness(self, training: list[bool]) -> Randomness:
        if not any(training):
            return Randomness()
        key = (*training, *(state[name] for state, name in self._rates))
        if key not in self._randomness:
            self._randomness = {key: self.probes.randomness()}
        return self._randomness[key]

    def shell(self, stage: int) -> Shell:
        arities = self.probes.structure.arities
        return Shell(self.anatomy, arities, self.placement.blocks[stage], self.devices[stage], arrive)

    def shell_after_blocks(self, *, after_head: bool = False) -> Shell:
        none = range(len(self.anatomy.blocks), len(self.anatomy.blocks))
        return Shell(self.anatomy, self.probes.structure.arities, none, self.devices[-1], arrive, after_head=after_head)


def _wire(
    stages: dict[str, int], devices: tuple[torch.device, ...], ties: Ties, home: torch.device | None, anatomy: Anatomy
) -> None:
    for name, stage in stages.items():
        is_block, has_rope = name in anatomy.blocks, anatomy.rope_limit is not None
        Gate(
            anatomy.module(name),
            stage,
            devices[stage],
            ties,
            site=name,
            is_block=is_block,
            home=home,
            has_rope=has_rope,
        )


def check_routes(devices: tuple[torch.device, ...]) -> None:
    """Now, because a check waits for the devices, which no stage should."""
    for a, b in {*pairwise(devices), *((devices[0], device) for device in devices)}:
        if a != b:
            route(a, b)
