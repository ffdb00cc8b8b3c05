"""Choosing the cuts."""

from itertools import pairwise
from typing import Any

from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.placement import check_ranges, read_stages
from shardpipe.partition.plan import Plan, StagePlan, Step


def plan_for(anatomy: Anatomy, *, stages: Any, max_memory: Any, recompute: bool, micro_batch_size: int | None) -> Plan:
    count = len(anatomy.blocks)
    if isinstance(stages, Plan):
        check_ranges(stages.placement.blocks, count)
        return stages
    devices, blocks = read_stages(stages, anatomy)
    cuts = [count * i // len(devices) for i in range(len(devices) + 1)]
    blocks = blocks or tuple(range(*pair) for pair in pairwise(cuts))
    planned = tuple(StagePlan(device, each, 0, 0, 2**60, 1.0) for device, each in zip(devices, blocks, strict=True))
    return Plan(planned, type(anatomy.model).__name__, str(anatomy.dtype), Step(), 1, recompute, micro_batch_size)


def make_plan(model: Any, **options: Any) -> Plan:
    raise NotImplementedError
