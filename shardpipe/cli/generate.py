"""shardpipe generate"""

from pathlib import Path
from typing import Unpack

import click

from shardpipe.cli import job
from shardpipe.cli.options import COUNT, PATH, ModelFlags, model_options, unescape


@model_options
@click.command(short_help="Continue a text, with or without a prompt.")
@click.argument("model")
@click.argument("text", callback=unescape)
@click.option("--prompt", "folder", type=PATH, metavar="DIR", help="A folder saved by tune, search or PEFT.")
@click.option("--max-new-tokens", type=COUNT, default=20, metavar="N", help="Stop after this many.")
@click.option("--chat", is_flag=True, help="Make TEXT a user's turn in the model's chat template.")
def generate(
    model: str, text: str, folder: Path | None, max_new_tokens: int, chat: bool, **loading: Unpack[ModelFlags]
) -> None:
    """Print MODEL's greedy continuation of TEXT, in which \\n is a line break."""
    from shardpipe.prompts.generation import continue_text, load_prompt

    with job.device_mesh(1, loading["stages"]) as mesh:
        prompt = job.on_first_rank(lambda: None if folder is None else load_prompt(folder))
        sharded, tokenizer = job.load(model, mesh, **loading)
        job.say(continue_text(sharded, tokenizer, text, prompt=prompt, chat=chat, max_new_tokens=max_new_tokens))
