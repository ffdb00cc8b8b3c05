"""shardpipe plan"""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import click

from shardpipe.cli.options import COUNT, PATH, ModelFlags, model_options
from shardpipe.cli.placement import budgets_and_stages
from shardpipe.cli.quantize import quantization_config


@model_options
@click.command(short_help="Show where a model's blocks would go, and the memory of a step.")
@click.argument("model")
@click.option("--batch-size", type=COUNT, default=8, metavar="N", help="Rows per step.")
@click.option("--seq-len", type=COUNT, default=512, metavar="N", help="Tokens per row.")
@click.option("--prompt-length", type=click.IntRange(min=0), default=0, metavar="N", help="Tokens in a soft prompt.")
@click.option("--prefix-len", type=click.IntRange(min=0), default=0, metavar="N", help="First tokens that rows share.")
@click.option("--group-size", type=COUNT, metavar="N", help="Rows that share them; by default all.")
@click.option("--new-tokens", type=click.IntRange(min=0), default=0, metavar="N", help="Tokens to generate per row.")
@click.option("--trainable", metavar="NAMES", help="'all', or patterns of module names with commas between.")
@click.option("--optimizer", default="adamw", metavar="NAME", help="Whose state to count for trainable weights.")
@click.option("--vision", is_flag=True, help="Count the vision tower, also where the text alone could be loaded.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--save", type=PATH, metavar="FILE", help="Write the plan to a file that --stages accepts.")
def plan(
    model: str,
    trainable: str | None,
    optimizer: str,
    vision: bool,
    as_json: bool,
    save: Path | None,
    batch_size: int,
    seq_len: int,
    prompt_length: int,
    prefix_len: int,
    group_size: int | None,
    new_tokens: int,
    **flags: Unpack[ModelFlags],
) -> None:
    """Plan MODEL's stages from its config alone. With --max-memory, the devices need not be on this machine."""

    from shardpipe import Plan, describe_fast_paths, make_plan

    if save is not None and save.is_file() and save.absolute().parent.resolve() == Path(model).expanduser().resolve():
        try:
            Plan.load(save)
        except ValueError:
            raise FileExistsError(f"{save} is a file of the model, and not a plan: choose another --save.") from None
    patterns = [pattern.strip() for pattern in trainable.split(",")] if trainable else False
    planned = make_plan(
        model,
        batch_size=batch_size,
        seq_len=seq_len,
        prompt_length=prompt_length,
        prefix_len=prefix_len,
        group_size=group_size,
        new_tokens=new_tokens,
        dtype=flags["dtype"],
        trainable=trainable == "all" or patterns,
        optimizer=None if optimizer.lower() == "none" else optimizer,
        vision=vision,
        recompute=flags["recompute"],
        offload=flags["offload"],
        quantization_config=quantization_config(model, flags),
        micro_batch_size=flags["micro_batch_size"],
        virtual_stages=flags["virtual_stages"],
        **budgets_and_stages(flags["max_memory"], flags["stages"]),
    )
    planned = replace(planned, notes=(*planned.notes, describe_fast_paths(model, vision=vision)))
    click.echo(planned.to_json() if as_json else str(planned))
    if save is not None:
        planned.save(save)
