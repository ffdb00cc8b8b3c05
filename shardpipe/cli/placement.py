"""The values of --stages and --max-memory."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import click

if TYPE_CHECKING:
    from shardpipe import Plan

Stages = list[str] | list[tuple[str, range]] | Path  # devices, devices with their blocks, or a saved plan

_STAGE = re.compile(r"(?P<device>[a-z_]+(:\d+)?)(=(?P<first>\d+)(-(?P<last>\d+))?)?")


def parse_stages(ctx: click.Context, param: click.Parameter, value: str | None) -> Stages | None:
    if value is None:
        return None
    parts = [_STAGE.fullmatch(part.replace(" ", "").lower()) for part in value.split(",")]
    matches = [match for match in parts if match]
    if len(matches) < len(parts) or (len(parts) == 1 and Path(value).is_file()):
        if Path(value).suffix or Path(value).is_file():
            return Path(value)
        raise click.BadParameter(f"{value!r} is not like cuda:0,cuda:1 or cuda:0=0-5,cuda:1=6-11, nor a plan's file.")
    if not any(match["first"] for match in matches):
        return [match["device"] for match in matches]
    if not all(match["first"] for match in matches):
        raise click.BadParameter(f"{value!r} gives blocks for only some stages: give them for all, or for none.")
    return [
        (match["device"], range(int(match["first"]), int(match["last"] or match["first"]) + 1)) for match in matches
    ]


def parse_max_memory(ctx: click.Context, param: click.Parameter, value: str | None) -> str | dict[str, str] | None:
    """One size for every device, or a size for each. The planner reads the sizes."""
    if value is None or "=" not in value:
        return value
    pairs = [part.replace(" ", "").split("=") for part in value.split(",")]
    if any(len(pair) != 2 for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise click.BadParameter(f"{value!r} is not like 24GiB or cuda:0=10GiB,cuda:1=24GiB, with each device once.")
    return dict(pairs)


class Placing(TypedDict):
    max_memory: str | dict[str, str] | None
    stages: "list[str] | list[tuple[str, range]] | Plan | None"


def budgets_and_stages(max_memory: str | dict[str, str] | None, stages: Stages | None) -> Placing:
    """The two flags as the keywords `max_memory` and `stages`."""
    if isinstance(stages, Path):
        from shardpipe import Plan

        if max_memory is not None:
            raise ValueError(f"the plan {stages} has its own budgets: drop --max-memory, or name the devices.")
        return {"max_memory": None, "stages": Plan.load(stages)}
    return {"max_memory": max_memory, "stages": stages}
