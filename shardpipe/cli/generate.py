"""shardpipe generate"""

from functools import partial
from pathlib import Path
from typing import Unpack

import click

from shardpipe.cli import job
from shardpipe.cli.options import COUNT, PATH, ModelFlags, model_options, unescape
from shardpipe.prompts.layout import Layout, read_layout


@model_options
@click.command(short_help="Continue a text, with or without a prompt.")
@click.argument("model")
@click.argument("text", callback=unescape)
@click.option("--prompt", "folder", type=PATH, metavar="DIR", help="A folder saved by tune, search or PEFT.")
@click.option("--max-new-tokens", type=COUNT, default=20, metavar="N", help="Stop after this many.")
@click.option("--chat", is_flag=True, help="Make TEXT a user's turn in the model's chat template.")
@click.option("--system", callback=unescape, metavar="TEXT", help="The system turn. By default the prompt's.")
@click.option("--template", callback=unescape, help="Puts TEXT at its {text}. By default the prompt's.")
def generate(
    model: str,
    text: str,
    folder: Path | None,
    max_new_tokens: int,
    chat: bool,
    system: str | None,
    template: str | None,
    **loading: Unpack[ModelFlags],
) -> None:
    """Print MODEL's greedy continuation of TEXT, in which \\n is a line break.

    A folder from tune or search brings its prompt's place, its template, its system turn and --chat.
    """
    from shardpipe.prompts.chat_template import ChatTemplate
    from shardpipe.prompts.generation import Saved, continue_text, for_model, load_prompt, with_flags

    def prepare() -> tuple[Saved, Layout, str]:
        # MODEL may be a prompt's folder too, which PEFT loads.
        saved = load_prompt(folder) if folder else Saved(layout=(read_layout(Path(model)) or [None])[0])
        return saved, *with_flags(saved.layout, text, chat=chat, system=system, template=template)

    with job.device_mesh(1, loading["stages"]) as mesh:
        saved, layout, filled = job.on_first_rank(prepare)
        check = partial(ChatTemplate, layout=layout) if layout.chat and not layout.chat_template else None
        sharded, tokenizer = job.load(model, mesh, check=check, **loading)
        layout = for_model(layout, saved.base_model, sharded.name_or_path, tokenizer)
        job.say(
            continue_text(sharded, tokenizer, filled, prompt=saved.prompt, layout=layout, max_new_tokens=max_new_tokens)
        )
