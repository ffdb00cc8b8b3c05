"""What only a real process can show."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shardpipe import SoftPrompt, __version__
from shardpipe.prompts.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("words", "expected"),
    [("--version", f"shardpipe {__version__}"), ("tune --help", "--resume"), ("tune --data a.csv", "no such file")],
)
def test_help_and_early_mistakes_import_nothing_heavy(tmp_path, words, expected):
    command = [sys.executable, "-X", "importtime", "-m", "shardpipe", *words.split()]
    output = subprocess.run(command, cwd=tmp_path, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")}
    assert expected in output
    assert "click" in imported
    assert not imported & {"torch", "transformers", "numpy", "rich"}


def test_a_killed_run_resumes_to_the_prompt_of_an_unbroken_one(run, model_folder):
    words = ["tune", model_folder, "--data", "data.jsonl", "--stages", "cpu,cpu", "--steps", "40", "--batch-size", "2"]
    command = [sys.executable, "-m", "shardpipe", *words, "--checkpoint-every", "1", "--out", "killed"]
    with subprocess.Popen(command, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith("step 4/"))
        process.kill()
    assert len(Checkpoint.load(Path("killed/checkpoint.safetensors")).losses) >= 4
    run(*words, "--out", "killed", "--resume")
    run(*words, "--out", "unbroken")
    assert torch.equal(SoftPrompt.from_pretrained("killed").weight, SoftPrompt.from_pretrained("unbroken").weight)
