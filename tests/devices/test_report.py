"""The report command, at its smallest: each benchmark in its list still runs."""

import pytest
from click.testing import CliRunner

from benchmarks import gpu_report

pytestmark = pytest.mark.virtual
ONE_TEST = "tests/devices/test_virtual.py::test_pinning"


def report(tmp_path, *arguments):
    result = CliRunner().invoke(gpu_report.main, ["--virtual", "--out", str(tmp_path / "report.md"), *arguments])
    return result.exit_code, (tmp_path / "report.md").read_text()


def test_the_report_has_hardware_versions_links_and_every_result(tmp_path):
    status, text = report(tmp_path, "--tests", ONE_TEST)
    assert status == 0, text
    assert all(f"| {benchmark.module} | passed |" in text for benchmark in gpu_report.BENCHMARKS)
    for part in ("simulated", "| transformers | 5.", "| vgpu:0 and vgpu:3 | direct", "1 passed", "| cpu to vgpu:0 |"):
        assert part in text


@pytest.mark.parametrize(("seconds", "result"), [(60, "FAILED"), (0, "STOPPED")])
def test_a_part_that_fails_or_overruns_is_reported(seconds, result):
    outcome = gpu_report.Job("absent", ["benchmarks.absent"], True).finish(gpu_report.time.monotonic() + seconds)
    assert outcome.result.startswith(result)
    assert ("No module named" in outcome.text) == (result == "FAILED")
