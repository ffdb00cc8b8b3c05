"""A user's mistake as one line and a non-zero exit."""

import io
import os
import signal
import sys
import warnings
from typing import Any, NoReturn

import click

from shardpipe.cli.job import rank, world_size

_SIGNAL_EXIT_BASE = 128


class OneLineErrors(click.Group):
    """Other exceptions are faults of ours, and keep their traceback. So does every one with SHARDPIPE_TRACEBACK=1."""

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:  # noqa: ANN401 (click's own arguments)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a console that lacks a character must not end a run
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                sys.exit(super().main(*args, **{**kwargs, "standalone_mode": False}) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.ClickException as error:
            _fail(error.format_message(), error.exit_code)
        except Exception as error:
            if os.environ.get("SHARDPIPE_TRACEBACK") or not _is_reportable(error):
                raise
            _fail(" ".join([_describe(error), *getattr(error, "__notes__", [])]), 1)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as stop:  # click would drop what the run says about its checkpoint
            if rank() == 0:
                click.echo(f"shardpipe: {str(stop) or 'interrupted.'}", err=True)
            ctx.exit(_SIGNAL_EXIT_BASE + getattr(stop, "signal_number", signal.SIGINT))


def _is_reportable(error: Exception) -> bool:
    torch = sys.modules.get("torch")
    from_torch = (torch.OutOfMemoryError, torch.distributed.DistError) if torch else ()
    return isinstance(error, (ValueError, OSError, ImportError, FloatingPointError, MemoryError, *from_torch))


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) or type(error).__name__


def _fail(message: str, exit_code: int) -> NoReturn:
    # Every rank reports: the cause may be known to only one of them.
    where = f" (rank {rank()})" if world_size() > 1 else ""
    click.echo(f"Error{where}: {_one_line(message)}", err=True)
    sys.exit(exit_code)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    click.echo(f"Warning: {_one_line(str(message))}", err=True)


def _one_line(message: str) -> str:
    return " ".join(line.strip() for line in message.splitlines() if line.strip())
