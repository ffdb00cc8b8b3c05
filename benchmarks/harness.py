"""How every speed figure is taken: the contenders take turns, and the median of their times counts."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

GPT2 = "openai-community/gpt2"
TWO_CPU_STAGES = ["cpu", "cpu"]


def start() -> None:
    """Quieten transformers, and name the machine."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    machine = f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"
    if torch.cuda.is_available():
        machine = f"{torch.cuda.get_device_name()}; {machine}"
    print(f"{machine}; torch {torch.__version__}, transformers {transformers.__version__}\n", flush=True)


def seconds(step: Callable[[], object], devices: Sequence[str] = ()) -> float:
    """Until the accelerators among `devices` have finished too."""

    def finished() -> float:
        for device in set(devices) - {"cpu"}:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    begin = finished()
    step()
    return finished() - begin


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """Above what the device held before."""
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    step()
    return torch.accelerator.max_memory_allocated(device) - before


def seconds_and_peaks(step: Callable[[], object], devices: Sequence[str]) -> tuple[float, list[int]]:
    """The peaks are above what each device held before."""
    before = [torch.accelerator.memory_allocated(device) for device in devices]
    for device in devices:
        torch.accelerator.reset_peak_memory_stats(device)
    time = seconds(step)
    return time, [torch.accelerator.max_memory_allocated(d) - held for d, held in zip(devices, before, strict=True)]


def race(
    steps: dict[str, Callable[[], object]], repeats: int, warm_up: int = 1, devices: Sequence[str] = ()
) -> dict[str, float]:
    """Median seconds by name. It prints their spread."""
    rounds = [{name: seconds(step, devices) for name, step in steps.items()} for _ in range(warm_up + repeats)]
    times = {name: [each[name] for each in rounds[warm_up:]] for name in steps}
    if repeats > 1:
        spreads = (f"{name} {min(each):.3g} to {max(each):.3g} s" for name, each in times.items())
        print(f"Range of {repeats} repeats:", "; ".join(spreads), end="\n\n", flush=True)
    return {name: statistics.median(each) for name, each in times.items()}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.cpu().float() - expected.cpu().float()).abs().max() / expected.abs().max())


def race_results(steps: dict[str, Callable[[], torch.Tensor]], repeats: int) -> None:
    """Print each step's time, speed and error beside the first's."""
    results, times = [step() for step in steps.values()], race(steps, repeats, warm_up=0)
    first = next(iter(times.values()))
    rows = [
        [name, f"{time:.2f}", f"{first / time:.2f}x", f"{relative_error(result, results[0]):.0e}"]
        for (name, time), result in zip(times.items(), results, strict=True)
    ]
    print_table(["", "Seconds", "Speed", "Error"], rows)


def cut_of(model) -> str:
    return "/".join(str(len(stage.blocks)) for stage in model.plan.stages)


def busy_shares(model, step: Callable[[], object], picture: Path | None = None) -> str:
    with model.profile() as profile:
        step()
    if picture is not None:
        profile.save(picture)
    return ", ".join(f"{share:.0%}" for share in profile.busy)


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)
