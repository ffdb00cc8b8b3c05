"""shardpipe search"""

from typing import Unpack

import click

from shardpipe.cli.job import say
from shardpipe.cli.options import (
    COUNT,
    DEFAULT_MODEL,
    PROMPT_LENGTH,
    STEPS,
    RunFlags,
    file_options,
    model_options,
    run_options,
)
from shardpipe.cli.run import prepared_run


@model_options
@file_options
@run_options
@click.command(short_help="Search for a prompt of readable tokens.")
@click.argument("model", default=DEFAULT_MODEL)
@click.option(
    "--prompt-length", type=PROMPT_LENGTH, default=8, metavar="N", help="Tokens, unless --init-text is given."
)
@click.option("--steps", type=STEPS, default=12, metavar="N", help="Each swaps at most one token.")
@click.option("--batch-size", type=COUNT, default=8, metavar="N", help="Examples per step.")
@click.option("--candidates", type=COUNT, default=12, metavar="N", help="Swaps scored per step.")
@click.option("--top-k", type=COUNT, default=32, metavar="N", help="Tokens per position that swaps are drawn from.")
def search(model: str, candidates: int, top_k: int, **flags: Unpack[RunFlags]) -> None:
    """Search for readable tokens that make MODEL (by default GPT-2) give each text's target."""
    with prepared_run("search", model, flags) as arguments:
        from shardpipe import search_prompt

        say(f"Prompt: {search_prompt(**arguments, candidates=candidates, top_k=top_k).text!r}")
