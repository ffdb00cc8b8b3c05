"""shardpipe tune"""

from typing import Unpack

import click

from shardpipe.cli.options import (
    COUNT,
    DEFAULT_MODEL,
    PROMPT_LENGTH,
    STEPS,
    RunFlags,
    file_options,
    learning_rate,
    model_options,
    run_options,
)
from shardpipe.cli.run import prepared_run


@model_options
@file_options
@run_options
@click.command(short_help="Tune a soft prompt on examples.")
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--prompt-length", type=PROMPT_LENGTH, default=20, metavar="N", help="Tokens in the prompt.")
@click.option("--steps", type=STEPS, default=50, metavar="N", help="Batches to train on.")
@click.option("--batch-size", type=COUNT, default=16, metavar="N", help="Examples per step.")
@click.option("--lr", default=0.02, callback=learning_rate, metavar="X", help="Adam's learning rate, before it decays.")
@click.option("--checkpoint-every", type=COUNT, default=20, metavar="N", help="Steps between checkpoints.")
@click.option("--resume", is_flag=True, help="Continue the run in --out, or the latest under out/.")
def tune(model: str, lr: float, checkpoint_every: int, resume: bool, **flags: Unpack[RunFlags]) -> None:
    """Tune a soft prompt that makes MODEL (by default GPT-2) give each text's target, and save it."""
    with prepared_run("tune", model, flags, resume=resume) as arguments:
        from shardpipe import tune_prompt

        tune_prompt(**arguments, lr=lr, checkpoint_every=checkpoint_every, resume=resume)
