"""What `tune` and `search` print while they run."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import click

from shardpipe.cli.job import rank, say

if TYPE_CHECKING:
    from rich.progress import Progress

    from shardpipe.prompts.evaluation import Evaluation
    from shardpipe.prompts.task import Step

_RATE_WINDOW_STEPS = 20
_LONGEST_SECONDS = timedelta.max.days * 86_400
_PLAIN_LINES = 10  # in a run, and one more whenever this long has passed:
_PLAIN_SECONDS = 60


class Report:
    """Progress goes to stderr: a bar on a terminal, and plain lines when piped."""

    def __init__(self, held_out: int = 0) -> None:
        self._held_out = held_out
        self._recent: deque[Step] = deque(maxlen=_RATE_WINDOW_STEPS)
        self._bar: Progress | None = None
        self._last_line_at = float("-inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close_bar()

    def scoring(self) -> None:
        if self._held_out:
            say(f"Scoring {self._held_out:,} held-out examples ...")

    def evaluation(self, when: str, result: "Evaluation") -> None:
        label = "before (no prompt)" if when == "before" else when
        say(f"Held-out {label + ':':<19} loss {result.loss:.4f}  accuracy {result.accuracy:.3f}")

    def step(self, step: "Step") -> None:
        if rank() != 0:
            return
        self._recent.append(step)
        seconds = sum(each.seconds for each in self._recent)
        rate = sum(each.tokens for each in self._recent) / seconds
        left = timedelta(seconds=round(min((step.steps - step.number) * seconds / len(self._recent), _LONGEST_SECONDS)))
        status = f"step {step.number}/{step.steps}  loss {step.loss:.4f}  {rate:,.0f} tokens/s  {left} left"
        if sys.stderr.isatty():
            self._draw_bar(step, status)
        elif self._line_is_due(step):
            self._last_line_at = time.monotonic()
            click.echo(status, err=True)
        if step.number == step.steps:
            self.scoring()

    def _line_is_due(self, step: "Step") -> bool:
        on_the_beat = step.number % max(step.steps // _PLAIN_LINES, 1) == 0 or step.number == step.steps
        return on_the_beat or time.monotonic() - self._last_line_at > _PLAIN_SECONDS

    def _draw_bar(self, step: "Step", status: str) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            columns = (BarColumn(bar_width=20), "{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            self._bar.add_task(status, total=step.steps)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=step.number, description=status)
        if step.number == step.steps:
            self._close_bar()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
