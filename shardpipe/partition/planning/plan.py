"""A plan: which blocks run where, and what a step is expected to cost there."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypedDict

import torch

from shardpipe.partition.placement import Device, Placement, as_device, check_ranges
from shardpipe.partition.planning.machine import Machine

Size = int | str  # Bytes, or text such as "24GiB".
MaxMemory = Size | Mapping[str, Size] | Mapping[int, Size] | Mapping[torch.device, Size] | Mapping[Device, Size]

FORMAT, VERSION = "shardpipe plan", 2  # Version 1 lacks the step's `prefix_len` and `group_size`.
MAX_PLANNED_ROWS = 2**20  # The planner lays out every row.
OPTIMIZER_COPIES = {"adamw": 2, "adam": 2, "momentum": 1, "sgd": 0, None: 0}  # Of each trained weight.
_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BINARY_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_BAR_WIDTH = 24
_JSON_TYPES = {list: "a list", dict: "an object", str: "text", bool: "true or false"}


@dataclass(frozen=True)
class StagePlan:
    """One stage of a plan.

    Attributes:
        device: Where it runs.
        blocks: The numbers of its blocks.
        weight_bytes: The size of its weights.
        peak_bytes: The most that it holds during the planned step, weights included.
        budget_bytes: The device's budget. Stages on one device share it.
        busy: The simulated share of the step in which it computes.
    """

    device: torch.device
    blocks: range
    weight_bytes: int
    peak_bytes: int
    budget_bytes: int
    busy: float


@dataclass(frozen=True)
class Step:
    """The call of `forward_backward` that a plan's figures describe.

    Attributes:
        batch_size: Rows in a call.
        seq_len: Tokens in a row.
        prompt_length: Tokens in a soft prompt.
        labels_per_row: Labelled tokens in a row, or None for all. Few labels make the head light.
        prefix_len: How many of their first tokens the rows of a group have in common. `seq_len` includes them.
        group_size: Rows in such a group, or None for all.
        optimizer: Whose state to count for trained weights: "adamw", "adam", "momentum", "sgd" or None.
    """

    batch_size: int = 8
    seq_len: int = 512
    prompt_length: int = 0
    labels_per_row: int | None = None
    optimizer: str | None = "adamw"
    prefix_len: int = 0
    group_size: int | None = None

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
        if self.prefix_len >= self.seq_len:
            raise ValueError(f"`prefix_len` is {self.prefix_len}, but must be less than `seq_len`, which includes it.")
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

    @property
    def placement(self) -> Placement:
        return Placement(tuple(stage.device for stage in self.stages), tuple(stage.blocks for stage in self.stages))

    @property
    def blocks(self) -> int:
        """How many blocks the model has."""
        return self.stages[-1].blocks.stop

    @property
    def budgets(self) -> dict[torch.device, int]:
        return {stage.device: stage.budget_bytes for stage in self.stages}

    def to_json(self) -> str:
        """The text that `save` writes."""
        fields = asdict(replace(self, machine=None))
        del fields["machine"]
        for stage in fields["stages"]:
            stage["device"] = str(stage["device"])
            stage["blocks"] = {"start": stage["blocks"].start, "stop": stage["blocks"].stop}
        return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A failed save leaves an earlier file whole.

        Args:
            path: The file.
        """
        draft = Path(f"{path}.partial")
        try:
            draft.write_text(self.to_json() + "\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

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
        rows = [("stage", "device", "blocks", "weights", "peak", "busy")]
        for i, stage in enumerate(self.stages):
            sizes = format_bytes(stage.weight_bytes), format_bytes(stage.peak_bytes)
            rows.append(
                (str(i), str(stage.device), f"{stage.blocks[0]}-{stage.blocks[-1]}", *sizes, f"{stage.busy:.0%}")
            )
        bars = [self._bar(device) for device in self.budgets]
        legend = "# weights   + the rest of the step   . unused"
        return "\n".join([self._title(), "", *_table(rows), "", *_table(bars), legend, *self.notes])

    def _title(self) -> str:
        step = self.step
        prompt = f" after a prompt of {step.prompt_length}" if step.prompt_length else ""
        parts = f"{self.micro_batches} micro-batch{'es' if self.micro_batches != 1 else ''}"
        common = f", {step.prefix_len} common to {step.group_size or 'all'} rows" if step.prefix_len else ""
        shape = f"{step.batch_size} x {step.seq_len} tokens{prompt}{common}"
        return f"{self.model}, {self.dtype}: {shape}, in {parts}{', with recompute' if self.recompute else ''}"

    def _bar(self, device: torch.device) -> tuple[str, ...]:
        stages = [stage for stage in self.stages if stage.device == device]
        weights, peak = sum(stage.weight_bytes for stage in stages), sum(stage.peak_bytes for stage in stages)
        budget = stages[0].budget_bytes
        filled = [min(round(_BAR_WIDTH * size / budget), _BAR_WIDTH) for size in (weights, peak)]
        bar = ("#" * filled[0]).ljust(filled[1], "+").ljust(_BAR_WIDTH, ".")
        return str(device), f"[{bar}]", f"{format_bytes(peak)} of {format_bytes(budget)}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _from_fields(fields: object) -> Plan:
    if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
        raise ValueError(f'its "format" is not "{FORMAT}"')
    if (version := fields.pop("version")) not in range(1, VERSION + 1):
        raise ValueError(f"it has version {version}, and this release of shardpipe reads versions 1 to {VERSION}")
    _check_types(fields, stages=list, model=str, dtype=str, step=dict, notes=list)
    stages = tuple(map(_stage_from_fields, fields["stages"]))
    if not stages or not all(stage.blocks for stage in stages):
        raise ValueError("it needs at least one stage, and a block in each")
    check_ranges([stage.blocks for stage in stages], stages[-1].blocks.stop)
    fields.update(stages=stages, step=Step(**fields["step"]), notes=tuple(fields["notes"]))
    plan = Plan(**fields, machine=None)
    check_count("micro_batches", plan.micro_batches)
    check_count("micro_batch_size", plan.micro_batch_size, may_be_none=True)
    _check_types(vars(plan), recompute=bool)
    if not isinstance(dtype := getattr(torch, plan.dtype, None), torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f'`dtype` is {plan.dtype!r}, but must be a floating type, such as "bfloat16"')
    if not all(isinstance(note, str) for note in plan.notes):
        raise ValueError("each of `notes` must be text")
    return plan


def _stage_from_fields(fields: object) -> StagePlan:
    if not isinstance(fields, dict):
        raise ValueError(f"one of `stages` is {fields!r}, but must be an object")
    _check_types(fields, blocks=dict)
    for name in ("start", "stop"):
        check_count(name, fields["blocks"][name], least=0)
    for name in ("weight_bytes", "peak_bytes"):
        check_count(name, fields[name], least=0)
    if type(fields["busy"]) not in (int, float) or not 0 <= fields["busy"] <= 1:
        raise ValueError(f"`busy` is {fields['busy']!r}, but must be a number from 0 to 1")
    fields["blocks"] = range(fields["blocks"]["start"], fields["blocks"]["stop"])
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


def parse_bytes(size: Size) -> int:
    """A number of bytes, or text such as "24GiB" or "1.5 GB"."""
    units = _UNITS | {name.upper(): factor for name, factor in _BINARY_UNITS.items()}
    match = re.fullmatch(r"(\d+\.?\d*) *([A-Z]*)", str(size).strip().upper())
    if match is None or match[2] not in units or float(match[1]) * units[match[2]] < 1:
        raise ValueError(
            f'{size!r} is not a size of memory: write it like "24GiB" or "500MB", or give a count of bytes.'
        )
    return int(float(match[1]) * units[match[2]])


def format_bytes(size: float) -> str:
    unit = next((name for name, factor in _BINARY_UNITS.items() if size >= factor), None)
    return f"{size / _BINARY_UNITS[unit]:.1f} {unit}" if unit else f"{size:.0f} B"
