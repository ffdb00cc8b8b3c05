"""Virtual accelerators: host memory that PyTorch treats as the devices `vgpu:0`, `vgpu:1` and so on.

They refuse mixed devices, count memory, have streams, events and autograd threads of their own, and give the CPU's
results bit for bit. Ops run at once, so a missing wait between two streams changes no value: `take_races` reports it.
The temporaries inside one op are not counted. Timings on them say nothing about a GPU.
"""

import atexit
import ctypes
import os
import time

import torch

from tests.virtual import device_module
from tests.virtual.build import NoCompilerError, libraries
from tests.virtual.faults import bad_link, capacity, missing_link
from tests.virtual.log import Log, Record, record

__all__ = [
    "Log",
    "NoCompilerError",
    "Record",
    "bad_link",
    "capacity",
    "install",
    "missing_link",
    "record",
    "take_races",
]

MAX_DEVICES = 16  # kMaxDevices in csrc/devices.h


def install(count: int = 4) -> list[str]:
    """Give this process the devices, for good, and return their names.

    Call it before the process's first backward pass, when autograd counts the devices once and for all.
    """
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"count must be between 1 and {MAX_DEVICES}, not {count}.")
    if not device_module.device_count():
        _register(count)
    if count != device_module.device_count():
        raise RuntimeError(f"this process already has {device_module.device_count()} virtual devices, not {count}.")
    return [f"vgpu:{index}" for index in range(count)]


def take_races() -> list[str]:
    """Since the last call, each read, write or reuse after a free that nothing orders after an earlier use."""
    return list(dict.fromkeys(torch.ops.vgpu.take_races().splitlines()))


def _register(count: int) -> None:
    backend, autocast = libraries()
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would look online for kernels for this device type
    torch.utils.rename_privateuse1_backend("vgpu")
    ctypes.CDLL(str(backend)).vgpu_install(count)
    ctypes.CDLL(str(autocast))
    # Torch resolves a lazy conjugate by copying it, so the copy itself must not ask for that: it would never end.
    device_module._overrides = torch.library.Library("aten", "IMPL")
    for key in ("Conjugate", "Negative"):
        device_module._overrides.impl("_copy_from", torch.library.fallthrough_kernel, key)
    device_module._count = count
    torch._register_device_module("vgpu", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # backward() returns before a device's autograd thread has dropped the graph, for which that thread needs the GIL.
    # If Python is already shutting down by then, the process aborts. Torch offers no way to join those threads.
    atexit.register(time.sleep, 0.2)
