"""`make check-install`: install as a user would, with no extras and outside the checkout, and run every command.

The wheel is built from the working tree. The git URL gives the last commit.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "distilbert/distilgpt2"
NEEDED = {
    "shardpipe/py.typed",
    "shardpipe/prompts/data/builtin/train.jsonl",
    "shardpipe/prompts/data/builtin/held_out.jsonl",
}


def copy_sources(folder):
    """A build in the checkout would leave files there, and pick up those of earlier builds."""
    junk = shutil.ignore_patterns("__pycache__")
    for name in ("shardpipe", "tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=junk)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)


def build_wheel(folder, *pip_options):
    copy_sources(folder / "sources")
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", *pip_options]
    subprocess.run([*pip, "--wheel-dir", folder, folder / "sources"], check=True)
    (wheel,) = folder.glob("shardpipe-*.whl")
    return wheel


def check_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {file.relative_to(ROOT).as_posix() for file in (ROOT / "shardpipe").rglob("*.py")}
    wanted = modules | NEEDED
    assert files == wanted, f"the wheel lacks {sorted(wanted - files)} and should not hold {sorted(files - wanted)}"


def check_install(requirement, folder):
    folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        print("$", *command, flush=True)
        return subprocess.run(
            command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    python, shardpipe = folder / "venv/bin/python", folder / "venv/bin/shardpipe"
    run(sys.executable, "-m", "venv", "venv")
    run(
        python, "-m", "pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement
    )
    assert Path(run(python, "-c", "import shardpipe; print(shardpipe.__file__)").strip()).is_relative_to(folder)

    plan = json.loads(run(shardpipe, "plan", MODEL, "--stages", "cpu,cpu", "--json"))
    assert len(plan["stages"]) == 2

    small = ["--steps", "2", "--batch-size", "4", "--prompt-length", "4"]
    run(shardpipe, "tune", MODEL, *small, "--out", "tuned")
    assert len(json.loads((folder / "tuned/metrics.json").read_bytes())["losses"]) == 2
    assert (folder / "tuned/loss.svg").is_file()

    (folder / "data.csv").write_text("text,target\nThe soup needs salt. Topic:,food\nA late goal. Topic:,sport\n")
    run(shardpipe, "search", MODEL, *small, "--candidates", "2", "--data", "data.csv", "--out", "found")
    assert (folder / "found/prompt.txt").read_text(encoding="utf-8").strip()

    assert run(shardpipe, "generate", MODEL, "The capital of", "--prompt", "tuned", "--max-new-tokens", "4").strip()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        wheel = build_wheel(folder)
        check_wheel(wheel)
        check_install(wheel, folder / "from-wheel")
        check_install(f"git+{ROOT.as_uri()}", folder / "from-git")
    print("Installed from the wheel and from git, and ran plan, tune, search and generate.")


if __name__ == "__main__":
    main()
