"""The command line: argument parsing and printing only.

Importing torch takes seconds, so each command does that in its body, after the checks that need no model.
"""

import click

from shardpipe import __version__
from shardpipe.cli.errors import OneLineErrors
from shardpipe.cli.generate import generate
from shardpipe.cli.plan import plan
from shardpipe.cli.search import search
from shardpipe.cli.tune import tune


@click.group(
    "shardpipe",
    cls=OneLineErrors,
    commands=[plan, tune, search, generate],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__, message="shardpipe %(version)s")
def main() -> None:
    """Split a language model across devices, and tune or search for prompts through it."""
