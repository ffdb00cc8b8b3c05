"""The report command, at its smallest: each benchmark in its list still runs."""

import time
from importlib import import_module

import pytest
import torch
from click.testing import CliRunner

from benchmarks import gpu_prompt_step, gpu_report

pytestmark = pytest.mark.virtual
ONE_TEST = "tests/devices/test_virtual.py::test_pinning"


def report(tmp_path, *arguments):
    result = CliRunner().invoke(gpu_report.main, ["--virtual", "--out", str(tmp_path / "report.md"), *arguments])
    return result.exit_code, (tmp_path / "report.md").read_text()


def test_the_report_has_hardware_versions_links_and_every_result(tmp_path):
    status, text = report(tmp_path, "--tests", ONE_TEST, "--benchmark", "transfers")
    assert status == 0, text
    assert "| tests | passed |\n| transfers | passed |" in text
    for part in ("simulated", "| transformers | 5.", "| vgpu:0 and vgpu:3 | direct", "1 passed", "| cpu to vgpu:0 |"):
        assert part in text


@pytest.mark.parametrize("entry", gpu_report.BENCHMARKS, ids=lambda entry: entry.module)
def test_each_benchmark_runs_at_its_small_size(entry):
    """In this process, since each of its own would spend seconds on imports."""
    command = import_module(f"benchmarks.{entry.module}").main
    result = CliRunner().invoke(command, entry.on_virtual.split(), catch_exceptions=False)
    assert result.exit_code == 0 and result.stdout.count("\n|") >= 3, result.output


@pytest.mark.parametrize(("peft_seconds", "status", "verdict"), [(2.9, 1, "missed"), (3.1, 0, "met")])
def test_the_prompt_step_is_held_to_its_target_and_peft_gets_micro_batches_that_fit(
    monkeypatch, peft_seconds, status, verdict
):
    def peft_step(model, length, batch, micro_batches):
        def run_out():
            raise torch.OutOfMemoryError

        return real(model, length, batch, micro_batches) if micro_batches > 1 else (run_out, None)

    real, shapes = gpu_prompt_step.peft_step, gpu_prompt_step.SHAPES
    monkeypatch.setattr(gpu_prompt_step, "peft_step", peft_step)
    monkeypatch.setitem(shapes, "GPT-J 6B", shapes["tiny-gptj"])
    monkeypatch.setattr(gpu_prompt_step.harness, "race", lambda *_, **__: {"PEFT": peft_seconds, "ours": 1})
    result = CliRunner().invoke(gpu_prompt_step.main, ["--device", "vgpu:0", "--shape", "GPT-J 6B", "--rows", "3"])
    assert result.exit_code == status, result.output
    assert f"3x with 100 prompt tokens is {verdict}" in result.stdout
    (row,) = (line for line in result.stdout.splitlines() if line.startswith("| GPT-J 6B | 100 | 2 |"))
    assert float(row.split("|")[-2]) > 0.99


@pytest.mark.parametrize(("seconds", "result"), [(60, "FAILED"), (0, "STOPPED")])
def test_a_part_that_fails_or_overruns_is_reported(seconds, result):
    outcome = gpu_report.Job("absent", ["benchmarks.absent"], True).finish(time.monotonic() + seconds)
    assert outcome.result.startswith(result)
    assert ("No module named" in outcome.text) == (result == "FAILED")
