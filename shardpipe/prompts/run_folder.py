"""A run's hold on its folder."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self, TypeVar

from shardpipe.prompts import out_folder
from shardpipe.prompts.atomic import Files
from shardpipe.prompts.checkpoint import Checkpoint
from shardpipe.prompts.ranks import on_first_rank

T = TypeVar("T")


class RunFolder:
    """Only the first rank touches it. An earlier run stays whole until this one has results to put in its place.

    Without a path nothing is written.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, inputs: Iterable[str], *, resume: bool = False, overwrite: bool
    ) -> None:
        self.path = None if path is None else Path(path)
        self._inputs, self._resume, self._overwrite = inputs, resume, overwrite
        self._held = ExitStack()
        self._checkpoint_name = out_folder.CHECKPOINT

    def __enter__(self) -> Self:
        def claim(path: Path) -> None:
            claimed = out_folder.claimed(path, self._inputs, resume=self._resume, overwrite=self._overwrite)
            self._held.enter_context(claimed)
            if (path / out_folder.NEXT_CHECKPOINT).exists() or (self._overwrite and out_folder.holds_a_run(path)):
                self._checkpoint_name = out_folder.NEXT_CHECKPOINT

        self._on_first_rank(claim)
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def checkpoint(self) -> Checkpoint | None:
        """The one to continue from. A run killed before it wrote one simply starts again."""

        def read(path: Path) -> Checkpoint | None:
            latest = out_folder.latest_checkpoint(path)
            return Checkpoint.load(latest) if self._resume and latest else None

        return self._on_first_rank(read)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._on_first_rank(lambda path: checkpoint.save(path / self._checkpoint_name))

    def save_results(self, files: Files) -> None:
        self._on_first_rank(lambda path: out_folder.replace_results(path, files))
        self._checkpoint_name = out_folder.CHECKPOINT

    def _on_first_rank(self, work: Callable[[Path], T]) -> T | None:
        path = self.path
        return None if path is None else on_first_rank(lambda: work(path))
