"""What the planner knows of the GPUs and of the processes that drive them.

Speeds come from a GPU's properties and never from a timing, so the same inputs give the same cuts in every run.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

Capability = tuple[int, int]

# Operations that one multiprocessor does in a cycle, in fp32 and in half precision, from each capability on.
_PER_CYCLE = {
    (0, 0): (256, 256),
    (6, 0): (128, 128),
    (6, 1): (256, 256),
    (7, 0): (128, 1024),
    (8, 0): (128, 2048),
    (8, 6): (256, 1024),
    (9, 0): (256, 4096),
    (10, 0): (256, 8192),
    (12, 0): (256, 1024),
}
_REACHED_SHARE = 0.7  # Of a peak rate, by large products and copies. It is a rough figure, the same for every GPU.


class Gpu(NamedTuple):
    """The rates are those that it is expected to reach, in a second."""

    capability: Capability
    half_flops: float
    fp32_flops: float
    memory_bytes: float

    def flops(self, dtype: torch.dtype) -> float:
        is_emulated = dtype == torch.bfloat16 and self.capability < (8, 0)
        return self.fp32_flops if dtype.itemsize > 2 or is_emulated else self.half_flops

    def __str__(self) -> str:
        major, minor = self.capability
        return (
            f"compute capability {major}.{minor}, {self.half_flops / 1e12:.0f} TFLOP/s in half precision "
            f"and {self.memory_bytes / 1e9:.0f} GB/s"
        )


NOMINAL_GPU = Gpu((8, 0), half_flops=300e12, fp32_flops=30e12, memory_bytes=2e12)  # Between an A100 and an H100.


def is_gpu(device: torch.device) -> bool:
    return device.type not in ("cpu", "vgpu")  # The tests' accelerators compute on the host.


def read_gpu(device: torch.device) -> Gpu | None:
    """None unless it is an NVIDIA GPU on this machine."""
    if device.type != "cuda" or torch.version.hip or (device.index or 0) >= torch.cuda.device_count():
        return None
    with torch.cuda.device(device):  # The clock rates are asked of the driver when they are read.
        card = torch.cuda.get_device_properties(device)
        cycles, transfers = 1e3 * card.clock_rate, 2e3 * card.memory_clock_rate
    capability = card.major, card.minor
    fp32, half = _PER_CYCLE[max(known for known in _PER_CYCLE if known <= capability)]
    if "GTX" in card.name:  # These have no tensor cores.
        half = fp32
    elif "GeForce" in card.name:  # Their tensor cores run at half rate when they sum in fp32, as torch has them do.
        half = max(half // 2, fp32)
    cycles *= card.multi_processor_count
    peaks = half * cycles, fp32 * cycles, transfers * card.memory_bus_width / 8
    return Gpu(capability, *(_REACHED_SHARE * peak for peak in peaks)) if all(peaks) else None


def weakest(gpus: Iterable[Gpu]) -> Gpu:
    """The least of each property."""
    return Gpu(*map(min, zip(*gpus, strict=True)))


@dataclass(frozen=True)
class Machine:
    known: Mapping[torch.device, Gpu]
    is_one_process: bool = True  # Then all stages take turns at one interpreter lock.

    @classmethod
    def here(cls, devices: Iterable[torch.device]) -> "Machine":
        return cls({device: gpu for device in devices if (gpu := read_gpu(device))})

    def gpu(self, device: torch.device) -> Gpu | None:
        """None for a device that computes on the host. An unknown GPU is taken to be like the last known one."""
        return self.known.get(device, self._assumed) if is_gpu(device) else None

    @property
    def _assumed(self) -> Gpu:
        return next(reversed(list(self.known.values())), NOMINAL_GPU)

    def assumptions(self, devices: Sequence[torch.device]) -> tuple[str, ...]:
        unknown = [str(device) for device in dict.fromkeys(devices) if is_gpu(device) and device not in self.known]
        if not unknown:
            return ()
        return (f"Assumed for {', '.join(unknown)}, whose properties cannot be read here: {self._assumed}.",)
