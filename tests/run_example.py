"""Runs a script of examples/ in this process, which saves importing torch and transformers again."""

import runpy
import sys
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = "distilbert/distilgpt2"


def run_example(name, *arguments):
    """What it printed."""
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
