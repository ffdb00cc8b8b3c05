"""Imports go one way, and only to what an install brings."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import shardpipe

ROOT = Path(__file__).parents[1]
LAYERS = ["cli", "clients", "prompts", "engine", "partition", "kernels", "compat"]  # Each may import those after it.
PUBLIC = {f"shardpipe.{name}" for name in [*shardpipe.__all__, "__version__"]}


def imports_in(file):
    """Full names, also of imports inside functions."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_under(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    return [(str(file.relative_to(ROOT)), name) for file in files for name in imports_in(file)]


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in (ROOT / "shardpipe").glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", ["engine", "partition", "kernels", "compat"])
def test_the_core_imports_only_downwards(layer):
    allowed = [f"shardpipe.{lower}" for lower in LAYERS[LAYERS.index(layer) :]]
    own = [(file, name) for file, name in imports_under(f"shardpipe/{layer}") if is_within(name, "shardpipe")]
    assert [(file, name) for file, name in own if not is_within(name, *allowed)] == []


@pytest.mark.parametrize("layer", ["cli", "clients", "prompts"])
def test_the_rest_reaches_the_core_only_by_public_names(layer):
    allowed = {f"shardpipe.{layer}", "shardpipe.prompts", *PUBLIC}
    own = [(file, name) for file, name in imports_under(f"shardpipe/{layer}") if is_within(name, "shardpipe")]
    assert [(file, name) for file, name in own if not is_within(name, *allowed)] == []


def test_the_package_imports_only_what_it_declares():
    """So neither `tests` nor `benchmarks`, and no accelerate."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    offered = ("lm-eval", "peft", "triton", "parquet", "plot", "bitsandbytes", "torchao")
    extras = [line for extra in offered for line in project["optional-dependencies"][extra]]
    declared = {re.match(r"\w+", line)[0] for line in project["dependencies"] + extras}
    allowed = {"shardpipe", *declared, *sys.stdlib_module_names}
    assert [(file, name) for file, name in imports_under("shardpipe") if name.split(".")[0] not in allowed] == []


def test_importing_the_package_or_the_command_line_imports_no_torch():
    script = "import sys, shardpipe, shardpipe.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "shardpipe.cli" in loaded.split()
    assert not {"torch", "transformers", "numpy"} & set(loaded.split())


def test_no_modules_import_each_other_in_a_cycle():
    """Not even inside a function, or behind `TYPE_CHECKING`. The top `__init__` loads its names lazily."""
    files = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("shardpipe/*/**/*.py")}
    graph = {
        module: {each for name in imports_in(file) for each in (name, name.rpartition(".")[0]) if each in files}
        for module, file in files.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)
