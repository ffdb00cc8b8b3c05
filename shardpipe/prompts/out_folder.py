"""The folder that a run writes to: its files, and who may write there. Nothing here imports torch."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from shardpipe.prompts.atomic import PARTIAL_SUFFIX, Files, write_together
from shardpipe.prompts.loss_picture import loss_svg

PROMPT_CONFIG = "adapter_config.json"
PROMPT_WEIGHTS = "adapter_model.safetensors"
PLACED_WEIGHTS = "placed_prompt.safetensors"  # of a soft prompt that PEFT would put in the wrong place
PROMPT_TEXT = "prompt.txt"
LAYOUT = "prompt_layout.json"
CHECKPOINT = "checkpoint.safetensors"
NEXT_CHECKPOINT = "next-checkpoint.safetensors"  # of a run that has not yet replaced the folder's results
METRICS = "metrics.json"
LOSS_PICTURE = "loss.svg"
METRICS_VERSION = 1

_LOCK = ".shardpipe.lock"
SOFT_PROMPT_FILES = (PROMPT_CONFIG, PROMPT_WEIGHTS, PLACED_WEIGHTS)
_OURS = (*SOFT_PROMPT_FILES, PROMPT_TEXT, LAYOUT, METRICS, LOSS_PICTURE, CHECKPOINT, NEXT_CHECKPOINT)


@contextmanager
def claimed(folder: Path, inputs: Iterable[str | Path], *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Create the folder, check that a run that reads `inputs` may write to it, and keep other runs out."""
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it: pass only one.")
    _refuse_inputs(folder, inputs)
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"another run is writing to {folder}: wait for it, or choose another --out.") from None
    except OSError as error:
        raise OSError(f"cannot write to the folder {folder} ({error.strerror}): choose another --out.") from error
    try:
        _refuse_unasked(folder, resume, overwrite)
        for name in _OURS:  # what a killed run was writing
            for partial in folder.glob(f"{name}*{PARTIAL_SUFFIX}"):
                partial.unlink()
        yield
    finally:
        (folder / _LOCK).unlink(missing_ok=True)  # While it is held, so never another run's.
        lock.release()


def _refuse_inputs(folder: Path, inputs: Iterable[str | Path]) -> None:
    targets = [path for path in (folder, *(folder / name for name in _OURS)) if path.exists()]
    for source in (Path(os.path.expanduser(each)) for each in inputs):
        if os.path.exists(source) and any(map(source.samefile, targets)):
            raise FileExistsError(f"{source} is an input of this run, and would be written over: choose another --out.")
    if kind := other_adapter(folder):
        raise FileExistsError(f"{folder} holds a {kind} adapter, which a prompt would replace: choose another --out.")
    if _setting(folder / "config.json", "model_type"):  # transformers would load the prompt as that model's adapter
        raise FileExistsError(f"{folder} holds a model, which a prompt beside it would change: choose another --out.")


def _refuse_unasked(folder: Path, resume: bool, overwrite: bool) -> None:
    in_use = any(path.suffix != PARTIAL_SUFFIX and path.name != _LOCK for path in folder.iterdir())
    resumable = latest_checkpoint(folder)
    if resume and in_use and not resumable:
        raise FileNotFoundError(f"{folder} has no {CHECKPOINT} to resume from, and is not empty: check --out.")
    if in_use and not (resume or overwrite):
        ways = (
            "--resume to continue its run, --overwrite to replace it," if resumable else "--overwrite to write there,"
        )
        raise FileExistsError(f"{folder} is not empty: pass {ways} or choose another --out.")


def other_adapter(folder: Path) -> str | None:
    """The kind of PEFT adapter in the folder, unless it is a soft prompt. All kinds use the same file names."""
    kind = _setting(folder / PROMPT_CONFIG, "peft_type")
    return None if kind == "PROMPT_TUNING" else kind


def _setting(path: Path, key: str) -> str | None:
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError:  # not JSON, so neither a model's nor an adapter's
        return None
    return settings.get(key) if isinstance(settings, dict) else None


def latest_checkpoint(folder: Path) -> Path | None:
    return next((folder / name for name in (NEXT_CHECKPOINT, CHECKPOINT) if (folder / name).is_file()), None)


def holds_a_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _OURS)


def replace_results(folder: Path, files: Files, among: Sequence[str] = _OURS) -> None:
    """Once `files` are on the disk, remove what else a run wrote, and nothing else, so that two runs never mix."""
    write_together(folder, files)
    for name in among:
        if name not in files:
            (folder / name).unlink(missing_ok=True)


def numbered_folder(root: Path, name: str, *, latest: bool = False) -> Path:
    """Create `root/name-N` with the next number, or give the latest such folder, if possible one with a checkpoint."""
    suffixes = (path.name.removeprefix(f"{name}-") for path in root.glob(f"{name}-*"))
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    if latest and numbers:
        newest_first = [root / f"{name}-{number}" for number in reversed(numbers)]
        return next((folder for folder in newest_first if latest_checkpoint(folder)), newest_first[0])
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


def metrics_files(losses: Sequence[float], **others: object) -> Files:
    metrics = {"version": METRICS_VERSION, **others, "losses": list(losses)}
    return {METRICS: json.dumps(metrics, indent=2) + "\n"} | ({LOSS_PICTURE: loss_svg(losses)} if losses else {})
