"""How much memory a plan may use on each device."""

import os
from collections.abc import Mapping, Sequence

import torch

from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.placement import Stages, as_device, check_present, read_stages
from shardpipe.partition.planning.plan import MaxMemory, Plan, Size, format_bytes, parse_bytes

_USABLE_SHARE = 0.9  # The rest is for the driver's context, and for gaps between the allocator's blocks.


def read_devices(
    anatomy: Anatomy, stages: Stages | Plan | None, max_memory: MaxMemory | None
) -> tuple[tuple[torch.device, ...], tuple[range, ...] | None, dict[torch.device, int]]:
    """The devices, their blocks unless the planner is to choose them, and their budgets."""
    given: dict[torch.device, Size] = {}
    if isinstance(max_memory, Mapping):
        given = {as_device(f"cuda:{key}" if isinstance(key, int) else key): size for key, size in max_memory.items()}
    if isinstance(stages, Plan):
        given = {**stages.budgets, **given}
        stages = [(stage.device, stage.blocks) for stage in stages.stages]
    devices, blocks = read_stages((list(given) or None) if stages is None else stages, anatomy)
    if unused := [str(device) for device in given if device not in devices]:
        raise ValueError(f"`max_memory` names {', '.join(unused)}, where no stage runs: remove it, or change `stages`.")
    if max_memory is not None and not isinstance(max_memory, Mapping):
        given = dict.fromkeys(devices, max_memory)
    return (
        devices,
        blocks,
        {each: parse_bytes(given[each]) if each in given else default_budget(each) for each in devices},
    )


def default_budget(device: torch.device) -> int:
    if device.type == "cpu":
        return int(_USABLE_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    try:
        check_present([device])
    except ValueError as error:
        remedy = f'To plan for it all the same, give its memory: max_memory={{"{device}": "24GiB"}}.'
        raise ValueError(f"{error} {remedy}") from None
    return int(_USABLE_SHARE * torch.accelerator.get_memory_info(device)[1])


def check_free(anatomy: Anatomy, devices: Sequence[torch.device], needs: Sequence[float]) -> None:
    """The host is not checked: what counts as free there depends on caches and swap."""
    for device in {device for device in devices if device.type != "cpu"}:
        need = sum(size for each, size in zip(devices, needs, strict=True) if each == device)
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        placed = sum(weight.nbytes for weight in anatomy.model.parameters() if weight.device == device)
        free = torch.accelerator.get_memory_info(device)[0] + cached + placed
        if free < need:
            raise ValueError(
                f"{device} has {format_bytes(free)} free, but its stages need {format_bytes(need)}: free some, "
                f'name other devices, or plan around it with max_memory={{"{device}": {free}}}.'
            )
