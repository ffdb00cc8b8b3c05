"""Compile the virtual devices against the installed torch, once for all processes."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "csrc"


class NoCompilerError(RuntimeError):
    pass


def libraries() -> list[Path]:
    """The backend and its autocast rules, built side by side if they are not cached."""
    with ThreadPoolExecutor() as pool:
        backend = pool.submit(_library, SOURCES / "backend.cpp", sorted(SOURCES.glob("*.h")), "-O1")
        autocast = pool.submit(_library, SOURCES / "autocast.cpp", [], "-O0")  # all templates: slow to optimise
        return [backend.result(), autocast.result()]


def _library(source: Path, headers: list[Path], optimisation: str) -> Path:
    texts = [path.read_text() for path in (source, *headers)]
    key = hashlib.sha256(repr([torch.__version__, torch.version.git_version, optimisation, texts]).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardpipe" / "virtual"
    library = cache / f"{source.stem}-{key.hexdigest()[:16]}.so"

    cache.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")  # an interrupted build must not look finished
            _compile(source, partial, optimisation)
            partial.replace(library)
    return library


def _compile(source: Path, output: Path, optimisation: str) -> None:
    compiler = shutil.which("g++")
    if compiler is None:
        raise NoCompilerError("the virtual devices are built with g++, which is not on PATH: install it.")
    root = Path(torch.__file__).parent
    options = ["-std=c++20", optimisation, "-s", "-shared", "-fPIC", "-isystem", root / "include"]
    # No rpath: torch has loaded these by the time ours is, so one build serves every environment.
    links = ["-L", root / "lib", "-lc10", "-ltorch_cpu"]
    result = subprocess.run([compiler, *options, source, "-o", output, *links], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ could not build {source.name} for torch {torch.__version__}:\n{result.stderr}")
