"""A plan: which blocks run where, and what a step is expected to cost there."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import TypedDict

import torch

from shardpipe.partition.files import replacing
from shardpipe.partition.model.placement import Device, Placement, Stages, as_blocks, as_device, check_ranges
from shardpipe.partition.planning.machine import Machine
from shardpipe.partition.planning.plan_text import BAR_LEGEND, format_blocks, memory_bar, table
from shardpipe.partition.planning.units import Size, format_bytes, parse_bytes

MaxMemory = Size | Mapping[str, Size] | Mapping[int, Size] | Mapping[torch.device, Size] | Mapping[Device, Size]

# Version 3 lacks interleaved stages and generation, 2 also offloading, and 1 also `prefix_len` and `group_size`.
FORMAT, VERSION = "shardpipe plan", 4
OFFLOADS = ("cpu", "disk")
MAX_PLANNED_ROWS = 2**20  # A larger batch is taken for a slip of the hand.
OPTIMIZER_COPIES = {"adamw": 2, "adam": 2, "momentum": 1, "sgd": 0, None: 0}  # Of each trained weight.
_JSON_TYPES = {list: "a list", dict: "an object", str: "text", bool: "true or false"}


@dataclass(frozen=True)
class StagePlan:
    """One stage of a plan.

    Attributes:
        device: Where it runs.
        blocks: The numbers of its blocks: a range, unless they are dealt out in rounds to interleave or offload.
        weight_bytes: The size of its resident weights.
        peak_bytes: The most that it holds during the planned step, weights included.
        budget_bytes: The device's budget. Stages on one device share it.
        busy: The simulated share of the step in which it computes.
        visiting: Those of its blocks whose frozen weights are offloaded.
        visiting_bytes: The size of those weights.
        hiding_tokens: How many tokens a call must compute for their transfers to cost no time.
        cache_bytes: Its part of the cache of `generate`, at the last new token.
    """

    device: torch.device
    blocks: Sequence[int]
    weight_bytes: int
    peak_bytes: int
    budget_bytes: int
    busy: float
    visiting: tuple[int, ...] = ()
    visiting_bytes: int = 0
    hiding_tokens: int = 0
    cache_bytes: int = 0


@dataclass(frozen=True)
class Step:
    """The calls of `forward_backward` and `generate` that a plan's figures describe.

    Attributes:
        batch_size: Rows in a call.
        seq_len: Tokens in a row.
        prompt_length: Tokens in a soft prompt.
        labels_per_row: Labelled tokens in a row, or None for all. Few labels make the head light.
        prefix_len: How many of their first tokens the rows of a group have in common. `seq_len` includes them.
        group_size: Rows in such a group, or None for all.
        optimizer: Whose state to count for trained weights: "adamw", "adam", "momentum", "sgd" or None.
        new_tokens: How many tokens `generate` adds to each row. With 0, it is not planned for.
    """

    batch_size: int = 8
    seq_len: int = 512
    prompt_length: int = 0
    labels_per_row: int | None = None
    optimizer: str | None = "adamw"
    prefix_len: int = 0
    group_size: int | None = None
    new_tokens: int = 0

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        if self.batch_size > MAX_PLANNED_ROWS:
            raise ValueError(
                f"`batch_size` is {self.batch_size:,}, but a plan is for at most {MAX_PLANNED_ROWS:,} rows."
            )
        check_count("seq_len", self.seq_len)
        check_count("prompt_length", self.prompt_length, least=0)
        check_count("labels_per_row", self.labels_per_row, may_be_none=True)
        check_count("prefix_len", self.prefix_len, least=0)
        check_count("group_size", self.group_size, may_be_none=True)
        check_count("new_tokens", self.new_tokens, least=0)
        if self.prefix_len > self.seq_len:
            raise ValueError(f"`prefix_len` is {self.prefix_len}, but must be at most `seq_len`, which includes it.")
        if self.optimizer not in list(OPTIMIZER_COPIES):
            raise ValueError(f"`optimizer` is {self.optimizer!r}, but must be one of {list(OPTIMIZER_COPIES)}.")


class StepFields(TypedDict, total=False):
    """A `Step` as users give it."""

    batch_size: int
    seq_len: int
    prompt_length: int
    labels_per_row: int | None
    optimizer: str | None
    prefix_len: int
    group_size: int | None
    new_tokens: int


@dataclass(frozen=True)
class Plan:
    """Which blocks go on which device, and what a step then costs. Print it, or pass it as `stages`.

    Attributes:
        stages: Each stage's device, blocks and figures.
        model: The name of the model's class.
        dtype: The name of the weights' dtype.
        step: What was planned for.
        micro_batches: How many that step has.
        recompute, micro_batch_size: The settings that a model takes from the plan.
        notes: What the planner had to assume.
        machine: The GPUs whose properties were read. It is not saved, since the next machine may differ.
        offload: Where offloaded blocks are kept, "cpu" or "disk". None if all are resident.
        prefetches: Whether there is room to load a block while the one before computes.
        host_bytes: The host memory that offloading takes in the step.
        host_budget_bytes: The most that it may take. With None, most of the machine's.
    """

    stages: tuple[StagePlan, ...]
    model: str
    dtype: str
    step: Step
    micro_batches: int
    recompute: bool = False
    micro_batch_size: int | None = None
    notes: tuple[str, ...] = ()
    machine: Machine | None = field(default=None, compare=False, repr=False)
    offload: str | None = None
    prefetches: bool = True
    host_bytes: int = 0
    host_budget_bytes: int | None = None

    @property
    def placement(self) -> Placement:
        devices, blocks = zip(*((stage.device, stage.blocks) for stage in self.stages), strict=True)
        return Placement(devices, blocks, frozenset(i for each in self.stages for i in each.visiting), self.prefetches)

    @property
    def cuts(self) -> Stages:
        """As `stages`. Interleaved ones keep their sizes, and offloaded ones that are dealt out are left open."""
        if self.offload is not None and not all(isinstance(stage.blocks, range) for stage in self.stages):
            return [stage.device for stage in self.stages]
        edges = pairwise(accumulate((len(stage.blocks) for stage in self.stages), initial=0))
        return [(stage.device, range(*ends)) for stage, ends in zip(self.stages, edges, strict=True)]

    @property
    def virtual_stages(self) -> int:
        """How many runs of blocks each stage has in an interleaved schedule. 1 if the schedule is another."""
        return 1 if self.offload else len(self.placement.virtual_stages) // len(self.stages)

    @property
    def blocks(self) -> int:
        """How many blocks the model has."""
        return self.stages[-1].blocks[-1] + 1

    @property
    def budgets(self) -> dict[torch.device, int]:
        return {stage.device: stage.budget_bytes for stage in self.stages}

    def to_json(self) -> str:
        """The text that `save` writes."""
        fields = asdict(replace(self, machine=None))
        del fields["machine"]
        for stage in fields["stages"]:
            stage["device"] = str(stage["device"])
            if isinstance(stage["blocks"], range):
                stage["blocks"] = {"start": stage["blocks"].start, "stop": stage["blocks"].stop}
        return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A failed save leaves an earlier file whole.

        Args:
            path: The file.
        """
        with replacing(path) as draft:
            draft.write_text(self.to_json() + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan of this release or an earlier one.

        Args:
            path: A file that `save` wrote.
        """
        try:
            return _from_fields(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError, KeyError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(f"{path} cannot be read as a plan: {cause}. Save a new one with `plan.save`.") from error

    def __str__(self) -> str:
        parts = _stage_lines(self), _offload_lines(self), [*_memory_lines(self), *self.notes]
        return "\n\n".join([_title(self), *("\n".join(lines) for lines in parts if lines)])


def _title(plan: Plan) -> str:
    step = plan.step
    prompt = f" after a prompt of {step.prompt_length}" if step.prompt_length else ""
    parts = f"{plan.micro_batches} micro-batch{'es' if plan.micro_batches != 1 else ''}"
    common = f", {step.prefix_len} common to {step.group_size or 'all'} rows" if step.prefix_len else ""
    shape = f"{step.batch_size} x {step.seq_len} tokens{prompt}{common}"
    shape += f", and {step.new_tokens} new" if step.new_tokens else ""
    parts += f", through {plan.virtual_stages} virtual stages a stage" if plan.virtual_stages > 1 else ""
    return f"{plan.model}, {plan.dtype}: {shape}, in {parts}{', with recompute' if plan.recompute else ''}"


def _stage_lines(plan: Plan) -> list[str]:
    cache = ["cache"] * bool(plan.step.new_tokens)
    rows = [("stage", "device", "blocks", "resident" if plan.offload else "weights", *cache, "peak", "busy")]
    for i, stage in enumerate(plan.stages):
        sizes = map(format_bytes, [stage.weight_bytes, *[stage.cache_bytes] * len(cache), stage.peak_bytes])
        rows.append(
            (
                str(i),
                str(stage.device),
                format_blocks(stage.blocks, is_whole=plan.offload is None),
                *sizes,
                f"{stage.busy:.0%}",
            )
        )
    return table(rows)


def _offload_lines(plan: Plan) -> list[str]:
    if plan.offload is None:
        return []
    rows = [["stage", "resident blocks", "offloaded blocks", "offloaded weights", "tokens that hide them"]]
    for i, stage in enumerate(plan.stages):
        counts = len(stage.blocks) - len(stage.visiting), len(stage.visiting)
        hiding = f"{stage.hiding_tokens:,}" if stage.visiting and plan.prefetches else "-"
        rows.append([str(i), *map(str, counts), format_bytes(stage.visiting_bytes), hiding])
    where = "on disk" if plan.offload == "disk" else "on the host"
    return [*table(rows), f"They wait {where}. Host memory needed: {format_bytes(plan.host_bytes)}."]


def _memory_lines(plan: Plan) -> list[str]:
    rows = []
    for device, budget in plan.budgets.items():
        stages = [stage for stage in plan.stages if stage.device == device]
        weights, peak = sum(stage.weight_bytes for stage in stages), sum(stage.peak_bytes for stage in stages)
        rows.append((str(device), *memory_bar(weights, peak, budget)))
    return [*table(rows), BAR_LEGEND]


def _from_fields(fields: object) -> Plan:
    if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
        raise ValueError(f'its "format" is not "{FORMAT}"')
    if (version := fields.pop("version")) not in range(1, VERSION + 1):
        raise ValueError(f"it has version {version}, and this release of shardpipe reads versions 1 to {VERSION}")
    _check_types(fields, stages=list, model=str, dtype=str, step=dict, notes=list)
    stages = tuple(map(_stage_from_fields, fields["stages"]))
    if not stages or not all(stage.blocks for stage in stages):
        raise ValueError("it needs at least one stage, and a block in each")
    fields.update(stages=stages, step=Step(**fields["step"]), notes=tuple(fields["notes"]))
    plan = Plan(**fields, machine=None)
    _check_blocks(plan)
    check_count("host_bytes", plan.host_bytes, least=0)
    check_count("host_budget_bytes", plan.host_budget_bytes, may_be_none=True)
    check_count("micro_batches", plan.micro_batches)
    check_count("micro_batch_size", plan.micro_batch_size, may_be_none=True)
    _check_types(vars(plan), recompute=bool, prefetches=bool)
    if not isinstance(dtype := getattr(torch, plan.dtype, None), torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f'`dtype` is {plan.dtype!r}, but must be a floating type, such as "bfloat16"')
    if not all(isinstance(note, str) for note in plan.notes):
        raise ValueError("each of `notes` must be text")
    return plan


def _check_blocks(plan: Plan) -> None:
    ranges = [stage.blocks for stage in plan.stages if isinstance(stage.blocks, range)]
    if len(ranges) == len(plan.stages):
        check_ranges(ranges, plan.blocks)
    else:
        virtual_stages = plan.placement.virtual_stages
        check_ranges([virtual_stage.blocks for virtual_stage in virtual_stages], plan.blocks)
        turns = [stage for stage, _ in groupby(virtual_stage.stage for virtual_stage in virtual_stages)]
        if turns != list(range(len(plan.stages))) * (len(turns) // len(plan.stages)):
            raise ValueError("a stage's blocks must be consecutive, or dealt out in rounds")
    if plan.offload not in (OFFLOADS if any(stage.visiting for stage in plan.stages) else [None]):
        raise ValueError(
            f'`offload` is {plan.offload!r}, but must be "cpu" or "disk" if a stage has offloaded blocks, and else null'
        )


def _stage_from_fields(fields: object) -> StagePlan:
    if not isinstance(fields, dict):
        raise ValueError(f"one of `stages` is {fields!r}, but must be an object")
    fields.update({"visiting": [], "visiting_bytes": 0, "hiding_tokens": 0, "cache_bytes": 0} | fields)
    blocks = fields["blocks"]
    _check_types(fields, blocks=list if isinstance(blocks, list) and blocks else dict, visiting=list)
    for name, number in (
        [("blocks", i) for i in blocks]
        if isinstance(blocks, list)
        else [(end, blocks[end]) for end in ("start", "stop")]
    ):
        check_count(name, number, least=0)
    for name in ("weight_bytes", "peak_bytes", "visiting_bytes", "hiding_tokens", "cache_bytes"):
        check_count(name, fields[name], least=0)
    if type(fields["busy"]) not in (int, float) or not 0 <= fields["busy"] <= 1:
        raise ValueError(f"`busy` is {fields['busy']!r}, but must be a number from 0 to 1")
    fields["blocks"] = as_blocks(blocks) if isinstance(blocks, list) else range(blocks["start"], blocks["stop"])
    fields["visiting"] = tuple(fields["visiting"])
    if not all(type(i) is int and i in fields["blocks"] for i in fields["visiting"]):
        raise ValueError("`visiting` must list some of the stage's own blocks")
    for name, parse in (("device", as_device), ("budget_bytes", parse_bytes)):
        try:
            fields[name] = parse(fields[name])
        except ValueError as error:
            raise ValueError(f"in `{name}`, {error}") from error
    return StagePlan(**fields)


def _check_types(fields: Mapping[str, object], **types: type) -> None:
    for name, kind in types.items():
        if not isinstance(fields[name], kind):
            raise ValueError(f"`{name}` is {fields[name]!r}, but must be {_JSON_TYPES[kind]}")


def check_count(name: str, value: object, *, least: int = 1, may_be_none: bool = False) -> None:
    if not (value is None and may_be_none) and (type(value) is not int or value < least):
        raise ValueError(f"`{name}` is {value!r}, but must be a whole number of at least {least}.")
