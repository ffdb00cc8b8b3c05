"""Writing files so that a kill at any moment leaves each the old one or the new one, and a full disk all the old."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path

PARTIAL_SUFFIX = ".partial"

Files = Mapping[str, bytes | str]  # by name


def write_atomically(path: Path, content: bytes | str) -> None:
    write_together(path.parent, {path.name: content})


def write_together(folder: Path, files: Files) -> None:
    """No file is replaced until all are on the disk."""
    partials = {name: folder / f"{name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}" for name in files}
    try:
        for name, content in files.items():
            with partials[name].open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for name, partial in partials.items():
            partial.replace(folder / name)
    except OSError as error:  # A failed write names no file.
        raise OSError(error.errno, error.strerror or str(error), str(folder / name)) from error
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
