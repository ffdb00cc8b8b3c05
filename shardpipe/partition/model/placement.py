"""Reading and checking `stages`, and putting each part of a model on its stage's device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from shardpipe.compat.quantizers import (
    follow_contents,
    is_quantized,
    is_torchao,
    keep_deepgemm_to_one_device,
    move_state,
    undo_cpu_order,
)
from shardpipe.partition.model.anatomy import Anatomy

Device = torch.device | str | int
Blocks = Sequence[int] | Sequence[nn.Module] | nn.Module  # A range, a slice of the model's list, or a hand-built stage.
Stages = Sequence[Device | tuple[Device, Blocks]]
Move = Callable[[Tensor, torch.device], Tensor]
_FORMS = 'a list of devices, ["cuda:0", "cuda:1"], or of devices with blocks, [("cuda:0", range(0, 6)), ...]'


class VirtualStage(NamedTuple):
    """Consecutive blocks that a stage runs in one go. A stage has one, unless it is interleaved or offloaded."""

    stage: int
    blocks: range


@dataclass(frozen=True)
class Placement:
    """Which blocks run on which device."""

    devices: tuple[torch.device, ...]
    blocks: tuple[Sequence[int], ...]
    offloaded: frozenset[int] = frozenset()
    prefetches: bool = True  # An offloaded block arrives while the one before computes.

    @cached_property
    def virtual_stages(self) -> tuple[VirtualStage, ...]:
        """In order. None has two offloaded blocks."""
        virtual_stages: list[VirtualStage] = []
        for i, stage in sorted((i, stage) for stage, blocks in enumerate(self.blocks) for i in blocks):
            goes_on = virtual_stages and virtual_stages[-1].stage == stage
            if goes_on and (i not in self.offloaded or self.offloaded.isdisjoint(virtual_stages[-1].blocks)):
                virtual_stages[-1] = VirtualStage(stage, range(virtual_stages[-1].blocks.start, i + 1))
            else:
                virtual_stages.append(VirtualStage(stage, range(i, i + 1)))
        return tuple(virtual_stages)

    @property
    def by_virtual_stage(self) -> "Placement":
        """With each virtual stage as a stage."""
        return Placement(
            tuple(self.devices[virtual_stage.stage] for virtual_stage in self.virtual_stages),
            tuple(virtual_stage.blocks for virtual_stage in self.virtual_stages),
        )

    def stage_of_parts(self, anatomy: Anatomy) -> dict[str, int]:
        if len(anatomy.blocks) != (count := sum(map(len, self.blocks))):
            raise ValueError(
                f"the model has {len(anatomy.blocks)} blocks now, but its stages were cut for {count}: "
                "shard it again, with `ShardedModel(model.module)`."
            )
        stages = dict.fromkeys(anatomy.prelude, 0)
        stages.update({anatomy.blocks[i]: stage for stage, blocks in enumerate(self.blocks) for i in blocks})
        stages.update(dict.fromkeys(anatomy.epilogue, len(self.devices) - 1))
        return stages


def dealt(counts: Sequence[int], rounds: int) -> tuple[Sequence[int], ...]:
    """Each stage's blocks, if it has `counts` of them and gets a share in each round.

    Later rounds get no more than earlier ones, since the last also has the head.
    """
    sizes = [count // rounds + (turn < count % rounds) for turn in range(rounds) for count in counts]
    owners = [i % len(counts) for i, size in enumerate(sizes) for _ in range(size)]
    return tuple(as_blocks([i for i, owner in enumerate(owners) if owner == stage]) for stage in range(len(counts)))


def as_blocks(numbers: Sequence[int]) -> Sequence[int]:
    """A range if they are consecutive."""
    whole = range(numbers[0], numbers[-1] + 1)
    return whole if len(whole) == len(numbers) and list(whole) == list(numbers) else tuple(numbers)


def as_device(name: object) -> torch.device:
    """A device in the form that tensors report, so that `==` works. It need not exist on this machine."""
    try:
        device = torch.device(cast(Device, name))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'{name!r} is not a device: write it like "cuda:0" or "cpu".') from error
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device(device.type, device.index or 0)


def check_present(devices: Iterable[torch.device]) -> None:
    present = ["cpu", *map(str, _accelerators())]
    for device in devices:
        if str(device) not in present:
            raise ValueError(f"{device} is not on this machine, which has {', '.join(present)}: change `stages`.")


def _accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [torch.device(kind.type, i) for i in range(torch.accelerator.device_count())] if kind else []


def read_stages(stages: Stages | None, anatomy: Anatomy) -> tuple[tuple[torch.device, ...], tuple[range, ...] | None]:
    """The devices, and the blocks of each unless they are left to the planner."""
    count = len(anatomy.blocks)
    if stages is None:
        return tuple(_accelerators() or [torch.device("cpu")] * 2)[:count], None
    if isinstance(stages, str) or not isinstance(stages, Sequence) or not stages:
        raise ValueError(f"`stages` is {stages!r}, but must be {_FORMS}.")
    if len(stages) > count:
        raise ValueError(f"{len(stages)} stages are named but the model has {count} blocks: name at most {count}.")
    is_pair = [isinstance(stage, tuple | list) and len(stage) == 2 for stage in stages]
    if not any(is_pair):
        return tuple(map(as_device, stages)), None
    if not all(is_pair):
        raise ValueError(f"stage {is_pair.index(False)} has no blocks, while others have: `stages` must be {_FORMS}.")
    pairs = [stage for stage in stages if isinstance(stage, tuple | list)]
    ranges = tuple(_as_range(i, blocks, anatomy) for i, (_, blocks) in enumerate(pairs))
    check_ranges(ranges, count)
    return tuple(as_device(device) for device, _ in pairs), ranges


def _as_range(stage: int, blocks: object, anatomy: Anatomy) -> range:
    if isinstance(blocks, range) and blocks and blocks.step == 1:  # Not listed, since it may be of any length.
        return blocks
    numbers = {anatomy.module(name): i for i, name in enumerate(anatomy.blocks)}
    listed = list(blocks) if isinstance(blocks, range | list | tuple | nn.ModuleList) else [None]
    indices = [numbers.get(block) if isinstance(block, nn.Module) else block for block in listed]
    if not indices:
        raise ValueError(f"stage {stage} has no block: give it one, or leave the stage out.")
    whole = [i for i in indices if isinstance(i, int)]
    if whole != indices:
        raise ValueError(f"the blocks of stage {stage} must be a range, or a slice of `model.{anatomy.block_list}`.")
    if any(after != before + 1 for before, after in pairwise(whole)):
        raise ValueError(f"stage {stage} has blocks {whole}: a stage's blocks must be consecutive and rising.")
    return range(whole[0], whole[-1] + 1)


def check_ranges(ranges: Sequence[range], count: int) -> None:
    """Each of `count` blocks runs once, in order."""
    for stage, (before, after) in enumerate(pairwise(ranges), 1):
        place = f"stage {stage} starts at block {after.start} but stage {stage - 1} ends at block {before.stop - 1}"
        if after.start < before.start:
            raise ValueError(f"{place}: list the stages in the order of their blocks.")
        if after.start > before.stop:
            raise ValueError(f"{place}: add {_named(before.stop, after.start)} to one of them.")
        if after.start < before.stop:
            raise ValueError(f"{place}: remove {_named(after.start, before.stop)} from one of them.")
    if ranges[0].start != 0:
        raise ValueError(f"stage 0 starts at block {ranges[0].start}: it must start at block 0.")
    if ranges[-1].stop != count:
        raise ValueError(
            f"the last stage ends at block {ranges[-1].stop - 1} but the model has {count} blocks: "
            f"it must end at block {count - 1}."
        )


def _named(start: int, stop: int) -> str:
    return f"block {start}" if stop - start == 1 else f"blocks {start} to {stop - 1}"


def place(modules: Iterable[tuple[nn.Module, torch.device]], move: Move, skipped: Iterable[nn.Module] = ()) -> None:
    """Move modules in place. A tensor that several of them hold stays with the first."""
    placed: dict[nn.Module, torch.device] = {}
    seen: set[Tensor] = set()
    left = {part for module in skipped for part in module.modules()}
    for module, device in modules:
        for part in (part for part in module.modules() if part not in placed):
            placed[part] = device
            weights = [weight for weight in part.parameters(recurse=False) if weight not in seen]
            seen.update(weights)
            if part not in left:
                _move_own(part, weights, device, move)
    keep_deepgemm_to_one_device(placed)


def _move_own(part: nn.Module, weights: Sequence[nn.Parameter], device: torch.device, move: Move) -> None:
    """With a quantized layer go its scales, and its other names for its weight, which must not become copies."""
    moved: list[tuple[Tensor, Tensor]] = []

    def move_attribute(x: Tensor) -> Tensor:
        if x.device == device or x.is_meta:
            return x
        aliases = [new for old, new in moved if _is_same_memory(old, x)]
        return aliases[0] if aliases else move(x, device)

    for weight in (weight for weight in weights if weight.device != device and not is_torchao(weight)):
        undo_cpu_order(weight)
        moved.append((weight.data, move(weight.data, device)))
        weight.data = moved[-1][1]
        if weight.grad is not None:
            weight.grad.data = move(weight.grad.data, device)
    part._buffers.update({name: move(b, device) for name, b in part._buffers.items() if b is not None})
    subclassed = [weight for weight in weights if type(weight) is not nn.Parameter]
    move_state([*subclassed, *[part] * is_quantized(part)], move_attribute)
    follow_contents(part)


def _is_same_memory(x: Tensor, y: Tensor) -> bool:
    return x.untyped_storage() is y.untyped_storage() and (x.shape, x.dtype) == (y.shape, y.dtype)
