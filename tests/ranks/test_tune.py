import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardpipe import ShardedModel, SoftPrompt, tune_prompt
from shardpipe.prompts.checkpoint import Checkpoint
from shardpipe.prompts.weights_digest import weights_digest
from tests.oracle import assert_close
from tests.prompts.tiny_lm import PAIRS, save_tiny_lm
from tests.ranks import scenarios
from tests.ranks.launch import Ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("model"))


def test_after_a_rank_is_killed_a_run_resumes_to_the_prompt_of_an_unbroken_one(folder, tmp_path, tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("store")) as ranks:
        assert ranks.run(scenarios.tune, folder, (2,), tmp_path / "killed", False, 5) == ["stopped", None]
    saved = Checkpoint.load(tmp_path / "killed" / "checkpoint.safetensors")
    assert (len(saved.losses), saved.weights) == (4, weights_digest(AutoModelForCausalLM.from_pretrained(folder)))
    with Ranks(2, tmp_path_factory.mktemp("store")) as ranks:
        resumed = ranks.run(scenarios.tune, folder, (2,), tmp_path / "killed", True)
        unbroken = ranks.run(scenarios.tune, folder, (2,), tmp_path / "unbroken")
    assert resumed[0] == resumed[1] == unbroken[0] == SoftPrompt.from_pretrained(tmp_path / "killed").weight.tolist()


def test_the_command_runs_under_torchrun_and_one_rank_prints(folder, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": x, "target": y}) for x, y in PAIRS))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    tune = ["-m", "shardpipe", "tune", folder, "--data", "data.jsonl", "--steps", "4", "--dp", "2", "--stages", "cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(
        [*torchrun, *tune, "--out", "out"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Saved in") == 1
    model = ShardedModel.from_pretrained(folder, stages=["cpu"])
    expected = tune_prompt(model, AutoTokenizer.from_pretrained(folder), PAIRS, steps=4).losses
    losses = json.loads((tmp_path / "out" / "metrics.json").read_text())["losses"]
    assert_close(torch.tensor(losses), torch.tensor(expected))
