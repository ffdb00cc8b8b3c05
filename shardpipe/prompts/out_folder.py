"""The folder that a run writes to."""

import json
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from shardpipe.prompts.atomic import PARTIAL_SUFFIX, write_atomically
from shardpipe.prompts.loss_picture import loss_svg

PROMPT_CONFIG = "adapter_config.json"
PROMPT_WEIGHTS = "adapter_model.safetensors"
PROMPT_TEXT = "prompt.txt"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
LOSS_PICTURE = "loss.svg"
METRICS_VERSION = 1


def claim(folder: Path, *, resume: bool = False, overwrite: bool = False) -> None:
    """Create the folder, and check that a run may write to it and can."""
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it: pass only one.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        in_use = any(path.suffix != PARTIAL_SUFFIX for path in folder.iterdir())
        tempfile.TemporaryFile(dir=folder, suffix=PARTIAL_SUFFIX).close()
    except OSError as error:
        raise OSError(f"cannot write to the folder {folder} ({error.strerror}): choose another --out.") from error
    resumable = (folder / CHECKPOINT).is_file()
    if resume and in_use and not resumable:
        raise FileNotFoundError(f"{folder} has no {CHECKPOINT} to resume from, and is not empty: check --out.")
    if in_use and not (resume or overwrite):
        ways = (
            "--resume to continue its run, --overwrite to replace it," if resumable else "--overwrite to write there,"
        )
        raise FileExistsError(f"{folder} is not empty: pass {ways} or choose another --out.")


def numbered_folder(root: Path, name: str, *, latest: bool = False) -> Path:
    """Create `root/name-N` with the next number, or give the latest such folder, if possible one with a checkpoint."""
    suffixes = (path.name.removeprefix(f"{name}-") for path in root.glob(f"{name}-*"))
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    if latest and numbers:
        newest_first = [root / f"{name}-{number}" for number in reversed(numbers)]
        return next((folder for folder in newest_first if (folder / CHECKPOINT).is_file()), newest_first[0])
    folders = (root / f"{name}-{number}" for number in count(max(numbers, default=0) + 1))
    return next(folder for folder in folders if _create(folder))


def _create(folder: Path) -> bool:
    """False if a run started at the same moment took it."""
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        if folder.exists():
            return False
        raise OSError(f"cannot create the folder {folder} ({error.strerror}): pass --out.") from error
    return True


def begin(folder: Path, overwrite: bool) -> None:
    """Before a run's first write: remove what an earlier run wrote, and nothing else, so that their files never mix."""
    claim(folder, overwrite=overwrite)  # Again: another run may have begun there since.
    for name in (PROMPT_CONFIG, PROMPT_WEIGHTS, PROMPT_TEXT, METRICS, LOSS_PICTURE, CHECKPOINT):
        (folder / name).unlink(missing_ok=True)


def write_metrics(folder: Path, losses: Sequence[float], **others: Any) -> None:
    metrics = {"version": METRICS_VERSION, **others, "losses": list(losses)}
    write_atomically(folder / METRICS, json.dumps(metrics, indent=2) + "\n")
    if losses:
        write_atomically(folder / LOSS_PICTURE, loss_svg(losses))
