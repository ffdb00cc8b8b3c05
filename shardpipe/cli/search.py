"""shardpipe search"""

from typing import TYPE_CHECKING, Unpack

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

if TYPE_CHECKING:
    from shardpipe.prompts.search import SearchResult


@model_options
@file_options
@run_options
@click.command(short_help="Search for a prompt of readable tokens.")
@click.argument("model", default=DEFAULT_MODEL)
@click.option(
    "--prompt-length", type=PROMPT_LENGTH, default=8, metavar="N", help="Tokens, unless --init-text is given."
)
@click.option("--steps", type=STEPS, default=10, metavar="N", help="Each swaps at most one token.")
@click.option("--batch-size", type=COUNT, default=16, metavar="N", help="Examples per step.")
@click.option("--candidates", type=COUNT, default=8, metavar="N", help="Swaps scored per step.")
@click.option("--top-k", type=COUNT, default=32, metavar="N", help="Tokens per position that swaps are drawn from.")
@click.option(
    "--set-aside", type=COUNT, default=192, metavar="N", help="Training examples that judge prompts, up to a third."
)
def search(model: str, candidates: int, top_k: int, set_aside: int, **flags: Unpack[RunFlags]) -> None:
    """Search for readable tokens that make MODEL (by default GPT-2) give each text's target."""
    with prepared_run("search", model, flags) as arguments:
        from shardpipe import search_prompt

        _report(search_prompt(**arguments, candidates=candidates, top_k=top_k, set_aside=set_aside))


def _report(result: "SearchResult") -> None:
    aside = result.set_aside
    count = f"{aside.examples:,} training example{'s' * (aside.examples > 1)} set aside"
    say(f"Chosen on {count if aside.examples else 'the only training example, with none to set aside'}:")
    for name, loss, accuracy in (
        ("no prompt:", aside.loss_before, aside.accuracy_before),
        ("the prompt:", aside.loss, aside.accuracy),
    ):
        figures = f"loss {loss:.4f}" if accuracy is None else f"loss among labels {loss:.4f}  accuracy {accuracy:.3f}"
        say(f"  {name:<11} {figures}")
    say(f"Prompt: {result.text!r}")
    if not result.beats_no_prompt:
        say("It is the best that was tried, but it does not beat having no prompt.")
