"""The tables and bars that a plan is printed with."""

from collections.abc import Sequence
from itertools import groupby

from shardpipe.partition.planning.units import format_bytes

BAR_LEGEND = "# weights   + the rest of the step   . unused"
_BAR_WIDTH = 24


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def memory_bar(weight_bytes: int, peak_bytes: int, budget_bytes: int) -> tuple[str, str]:
    """Two cells of a table: the bar, and its figures."""
    filled = [min(round(_BAR_WIDTH * size / budget_bytes), _BAR_WIDTH) for size in (weight_bytes, peak_bytes)]
    bar = ("#" * filled[0]).ljust(filled[1], "+").ljust(_BAR_WIDTH, ".")
    return f"[{bar}]", f"{format_bytes(peak_bytes)} of {format_bytes(budget_bytes)}"


def format_blocks(blocks: Sequence[int], *, is_whole: bool) -> str:
    """Unless `is_whole`, a long list is cut short."""
    if isinstance(blocks, range):
        return f"{blocks[0]}-{blocks[-1]}"
    if not is_whole:
        return ", ".join(map(str, blocks if len(blocks) < 6 else [*blocks[:3], "...", blocks[-1]]))
    runs = ([block for _, block in run] for _, run in groupby(enumerate(blocks), lambda each: each[1] - each[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
