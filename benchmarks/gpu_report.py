"""Run every GPU test and GPU benchmark, with no network and in under ten minutes, and write one report.

python -m benchmarks.gpu_report              # writes gpu-report.md
python -m benchmarks.gpu_report --virtual    # on virtual devices, at small sizes
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from importlib import metadata, util
from itertools import combinations
from pathlib import Path

import click
import torch

import shardpipe
from benchmarks.hardware import accelerators, virtual_option
from shardpipe.partition.planning.machine import read_gpu

ROOT = Path(__file__).parent.parent
LIMIT_SECONDS = 570


@dataclass(frozen=True)
class Benchmark:
    """A module of this folder that prints Markdown, and exits with 1 if it misses a target."""

    module: str
    on_virtual: str  # Its arguments there. On GPUs it gets `on_gpus`.
    on_gpus: str = ""
    is_timed: bool = True  # Then it runs alone. The others run beside the tests, after all timings.


BENCHMARKS = [  # The main job comes first, in case time runs out.
    Benchmark("gpu_prompt_step", "--device vgpu:0 --shape tiny-gptj --rows 2 --repeats 1"),
    Benchmark("gpu_offload", "--device vgpu:0 --tiny --repeats 1"),
    Benchmark("transfers", "--virtual --megabytes 1 --width 32 --repeats 1"),
    Benchmark("fused_loss", "--device vgpu:0 --head tiny --tokens 64 --repeats 1"),
    Benchmark("dropout", "--virtual --blocks 1 --width 64 --tokens 4 --vocab 99 --repeats 1"),
    Benchmark("gpu_checks", "--virtual"),
    Benchmark("growth", "--virtual --steps 10", "--steps 4000", is_timed=False),
]


class Job:
    """A Python module, running in a process of its own."""

    def __init__(self, title: str, arguments: list[str], virtual: bool):
        self.title, self.arguments = title, arguments
        self.out, self.err = (tempfile.TemporaryFile("w+", errors="replace") for _ in range(2))  # noqa: SIM115
        settings = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if virtual else {})
        print(f"Running {title}", file=sys.stderr)
        command = [sys.executable, "-m", *arguments]
        self.process = subprocess.Popen(command, cwd=ROOT, env=os.environ | settings, stdout=self.out, stderr=self.err)

    def finish(self, deadline: float) -> "Outcome":
        try:
            result = "FAILED" if self.process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            result = "STOPPED at the time limit"
        finally:
            self.process.kill()
            self.process.wait()
        with self.out, self.err:
            self.out.seek(0), self.err.seek(0)
            out, err = self.out.read().strip(), self.err.read().strip()
        parts = [f"`python -m {' '.join(self.arguments)}`", fenced(out) if self.arguments[0] == "pytest" else out]
        parts += [fenced(err[-4000:])] if err and result != "passed" else []
        return Outcome(self.title, result, "\n\n".join(parts))


@dataclass(frozen=True)
class Outcome:
    title: str
    result: str
    text: str


def fenced(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def table(header: tuple[str, ...], rows) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def versions() -> str:
    rows = [("shardpipe", shardpipe.__version__), ("Python", platform.python_version()), ("torch", torch.__version__)]
    rows += [(name, metadata.version(name)) for name in ("transformers", "triton", "peft") if util.find_spec(name)]
    rows += [("CUDA", torch.version.cuda or "none"), ("System", platform.platform()), ("Cores", os.cpu_count())]
    return table(("What", "Version"), rows)


def hardware(devices: list[str], virtual: bool) -> str:
    if virtual:
        return f"{len(devices)} virtual devices. Every figure below is simulated, and no time says anything of a GPU."
    rows = []
    for device in devices:
        gpu = torch.cuda.get_device_properties(device)
        planned = read_gpu(torch.device(device)) or "unknown"
        rows.append((device, gpu.name, f"{gpu.total_memory / 2**30:.0f} GiB", f"{gpu.major}.{gpu.minor}", planned))
    return table(("Device", "Name", "Memory", "Capability", "As the planner sees it"), rows)


def links(devices: list[str]) -> str:
    rows = []
    for a, b in combinations(devices, 2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            shardpipe.transfer(torch.ones(1, device=a), b)
        rows.append((f"{a} and {b}", caught[0].message if caught else "direct, checked both ways"))
    return table(("Between", "Copies"), rows) if rows else "There is one GPU, so no link between GPUs was tried."


def run_all(benchmarks: list[Benchmark], tests: tuple[str, ...], virtual: bool, deadline: float) -> list[Outcome]:
    def start(benchmark: Benchmark) -> Job:
        arguments = (benchmark.on_virtual if virtual else benchmark.on_gpus).split()
        return Job(benchmark.module, [f"benchmarks.{benchmark.module}", *arguments], virtual)

    outcomes = [start(benchmark).finish(deadline) for benchmark in benchmarks if benchmark.is_timed]
    processes = min((os.cpu_count() or 1) // 2, 8)
    spread = ["-n", str(processes)] if processes > 1 and util.find_spec("xdist") else []
    jobs = [Job("tests", ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *spread, *tests], virtual)]
    jobs += [start(benchmark) for benchmark in benchmarks if not benchmark.is_timed]
    return [job.finish(deadline) for job in jobs] + outcomes


@click.command(help=__doc__)
@virtual_option
@click.option("--out", type=click.File("w", lazy=False), default="gpu-report.md", show_default=True)
@click.option("--tests", multiple=True, default=["tests/devices"], show_default=True, help="What pytest is given.")
@click.option(
    "--benchmark",
    "chosen",
    type=click.Choice([benchmark.module for benchmark in BENCHMARKS]),
    multiple=True,
    help="Run only these.",
)
def main(virtual, out, tests, chosen):
    start, devices = time.monotonic(), accelerators(virtual)
    sections = {"Hardware": hardware(devices, virtual), "Versions": versions(), "Links": links(devices)}
    benchmarks = [benchmark for benchmark in BENCHMARKS if benchmark.module in chosen or not chosen]
    outcomes = run_all(benchmarks, tests, virtual, start + LIMIT_SECONDS)
    summary = table(("Part", "Result"), [(outcome.title, outcome.result) for outcome in outcomes])
    summary += f"\n\nIt took {time.monotonic() - start:.0f} s."
    sections |= {outcome.title: outcome.text for outcome in outcomes}
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    out.write(f"# shardpipe GPU report\n\n{summary}\n{body}".replace(f"{ROOT}{os.sep}", ""))
    print(f"{summary}\nThe report is in {out.name}.")
    raise SystemExit(any(outcome.result != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
