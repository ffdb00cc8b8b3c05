"""A plan as it is printed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from shardpipe.partition.planning.units import format_bytes

if TYPE_CHECKING:
    from shardpipe.partition.planning.plan import Plan

_BAR_WIDTH = 24


def as_text(plan: "Plan") -> str:
    rows = [("stage", "device", "blocks", "resident" if plan.offload else "weights", "peak", "busy")]
    for i, stage in enumerate(plan.stages):
        sizes = format_bytes(stage.weight_bytes), format_bytes(stage.peak_bytes)
        rows.append((str(i), str(stage.device), _listed(stage.blocks), *sizes, f"{stage.busy:.0%}"))
    bars = [_bar(plan, device) for device in plan.budgets]
    legend = "# weights   + the rest of the step   . unused"
    return "\n".join([_title(plan), "", *_table(rows), "", *_loads(plan), *_table(bars), legend, *plan.notes])


def _loads(plan: "Plan") -> list[str]:
    rows: list[Sequence[str]] = [
        ("stage", "resident blocks", "visiting blocks", "visiting weights", "tokens that hide them")
    ]
    for i, stage in enumerate(plan.stages):
        counts = len(stage.blocks) - len(stage.visiting), len(stage.visiting)
        hiding = f"{stage.hiding_tokens:,}" if stage.visiting and plan.prefetches else "-"
        rows.append((str(i), *map(str, counts), format_bytes(stage.visiting_bytes), hiding))
    where = f"They wait {'on disk' if plan.offload == 'disk' else 'on the host'}."
    return [*_table(rows), f"{where} Host memory needed: {format_bytes(plan.host_bytes)}.", ""] * bool(plan.offload)


def _title(plan: "Plan") -> str:
    step = plan.step
    prompt = f" after a prompt of {step.prompt_length}" if step.prompt_length else ""
    parts = f"{plan.micro_batches} micro-batch{'es' if plan.micro_batches != 1 else ''}"
    common = f", {step.prefix_len} common to {step.group_size or 'all'} rows" if step.prefix_len else ""
    shape = f"{step.batch_size} x {step.seq_len} tokens{prompt}{common}"
    return f"{plan.model}, {plan.dtype}: {shape}, in {parts}{', with recompute' if plan.recompute else ''}"


def _bar(plan: "Plan", device: torch.device) -> tuple[str, ...]:
    stages = [stage for stage in plan.stages if stage.device == device]
    weights, peak = sum(stage.weight_bytes for stage in stages), sum(stage.peak_bytes for stage in stages)
    budget = stages[0].budget_bytes
    filled = [min(round(_BAR_WIDTH * size / budget), _BAR_WIDTH) for size in (weights, peak)]
    bar = ("#" * filled[0]).ljust(filled[1], "+").ljust(_BAR_WIDTH, ".")
    return str(device), f"[{bar}]", f"{format_bytes(peak)} of {format_bytes(budget)}"


def _listed(blocks: Sequence[int]) -> str:
    if isinstance(blocks, range):
        return f"{blocks[0]}-{blocks[-1]}"
    return ", ".join(map(str, blocks if len(blocks) < 6 else [*blocks[:3], "...", blocks[-1]]))


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
