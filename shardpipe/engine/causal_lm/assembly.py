"""A language model placed on its devices, made callable across them, and probed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardpipe.engine.runtime.gates import Gate
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive, check_routes, move_weight
from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.past import KeysValues, Past
from shardpipe.partition.placement import Placement, place
from shardpipe.partition.probing.probes import Probes, Randomness
from shardpipe.partition.stage import Shell

_RANDOM_SETTINGS = ("drop", "jitter", "noise")


class Assembly:
    """Valid until the model's modules or weights are replaced."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, placement: Placement) -> None:
        self.anatomy, self.placement = anatomy, placement
        self.devices = placement.devices
        self.last_stage = len(self.devices) - 1
        self.stage_of_parts = placement.stage_of_parts(anatomy)
        self.ties = self._place(model)
        self.probes = self._probe_and_wire()
        self._rates = [(vars(module), name) for module in anatomy.model.modules() for name in random_settings(module)]
        self._randomness: dict[tuple[Any, ...], Randomness] = {}

    def _place(self, model: nn.Module) -> Ties:
        parts = [(self.anatomy.module(name), i, self.devices[i]) for name, i in self.stage_of_parts.items()]
        place([*((module, device) for module, _, device in parts), (model, self.devices[0])], move_weight)
        check_routes(self.devices)
        return Ties(parts)

    def _probe_and_wire(self) -> Probes:
        """If the model's own code mixes its blocks' outputs with other tensors, they all return to one device."""
        for home in (None, self.devices[0]):
            connect = partial(wire, self.stage_of_parts, self.devices, self.ties, home)
            try:
                probes = Probes(self.anatomy, self.placement, connect, arrive)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if home is not None or len(set(self.devices)) == 1:
                    name = type(self.anatomy.model).__name__
                    raise ValueError(f"{name} cannot be split: its own forward raised {error!r}.") from error
            else:
                break
        connect(self.anatomy)
        return probes

    @property
    def device_map(self) -> dict[str, int | str | torch.device]:
        """As accelerate writes one, with a number for a GPU. To PEFT the string "cpu" would mean offloaded."""
        devices = {name: self.devices[stage] for name, stage in self.stage_of_parts.items()}
        spelt = {name: d.index if d.type == "cuda" else d if d.type == "cpu" else str(d) for name, d in devices.items()}
        # Spelt in a second way: unless `Trainer` counts two values, it wraps the model in `DataParallel`.
        return spelt | {self.anatomy.embedding: self.devices[0]}

    def randomness(self, training: list[bool]) -> Randomness:
        if not any(training):
            return Randomness()
        key = (*training, *(state[name] for state, name in self._rates))
        if key not in self._randomness:
            self._randomness = {key: self._probe_randomness()}
        return self._randomness[key]

    def _probe_randomness(self) -> Randomness:
        return self.probes.randomness()

    def shell(self, stage: int, *, replays: bool = False) -> Shell:
        arities, blocks = self.probes.structure.arities, self.placement.blocks[stage]
        # In inference mode tensors keep no count of changes, which a replay needs to check.
        replays = replays and self.probes.may_replay and not torch.is_inference_mode_enabled()
        return Shell(self.anatomy, arities, blocks, self.devices[stage], arrive, replays=replays)

    def shell_after_blocks(self, *, after_head: bool = False) -> Callable[[Tensor], Tensor]:
        arities = self.probes.structure.arities
        shell = Shell.after_blocks(self.anatomy, arities, self.devices[-1], arrive, after_head=after_head)
        return partial(shell, past=self.past())

    def past(self, length: int = 0, earlier: Sequence[KeysValues] = (), *, keep: bool = False) -> Past | None:
        """Even an empty one keeps transformers from looking for packed rows, which syncs with the host."""
        return Past(length, earlier, keep=keep) if self.probes.sharing_objection is None else None


def random_settings(module: nn.Module) -> list[str]:
    """The attributes that may hold a rate of dropout or noise."""
    numbers = (name for name, value in vars(module).items() if type(value) in (int, float))
    return [name for name in numbers if name == "p" or any(word in name for word in _RANDOM_SETTINGS)]


def wire(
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
