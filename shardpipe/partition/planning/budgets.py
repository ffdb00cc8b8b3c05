"""How much memory a plan may use on each device."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.placement import Stages, as_device, check_present, read_stages
from shardpipe.partition.planning.plan import MaxMemory, Plan
from shardpipe.partition.planning.units import Size, format_bytes, parse_bytes
from shardpipe.partition.weights.offloaded import HOST

_USABLE_SHARE = 0.9  # The rest is for the driver's context, and for gaps between the allocator's blocks.


class Devices(NamedTuple):
    devices: tuple[torch.device, ...]
    blocks: tuple[range, ...] | None  # Unless the planner is to choose them.
    budgets: dict[torch.device, int]
    host_budget: int | None  # For offloading, if one is given.


def read_devices(
    anatomy: Anatomy, stages: Stages | Plan | None, max_memory: MaxMemory | None, offload: str | None = None
) -> Devices:
    given: dict[torch.device, Size] = {}
    if isinstance(max_memory, Mapping):
        given = {as_device(f"cuda:{key}" if isinstance(key, int) else key): size for key, size in max_memory.items()}
    host: Size | None = given.get(HOST) if offload else None
    if isinstance(stages, Plan):
        given, host, stages = {**stages.budgets, **given}, host or stages.host_budget_bytes, stages.cuts
    if stages is None and offload and (set(given) - {HOST} or offload == "cpu"):  # As in accelerate.
        given.pop(HOST, None)
    devices, blocks = read_stages((list(given) or None) if stages is None else stages, anatomy)
    if unused := [str(device) for device in given if device not in devices and not (offload and device == HOST)]:
        raise ValueError(f"`max_memory` names {', '.join(unused)}, where no stage runs: remove it, or change `stages`.")
    if offload == "cpu" and set(devices) == {HOST}:
        raise ValueError('every stage is on the CPU, so `offload="cpu"` would free nothing: use `offload="disk"`.')
    if max_memory is not None and not isinstance(max_memory, Mapping):
        given = dict.fromkeys(devices, max_memory)
    budgets = {each: parse_bytes(given[each]) if each in given else default_budget(each) for each in devices}
    return Devices(devices, blocks, budgets, None if host is None else parse_bytes(host))


def check_host(need: float, budget: float) -> None:
    if need > budget:
        raise ValueError(
            f"the offloaded weights need {format_bytes(need)} of host memory, but it has room for "
            f'{format_bytes(budget)}: use `offload="disk"`, or quantize them.'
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
