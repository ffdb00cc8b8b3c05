"""Stand-ins for what CUDA says of some well-known GPUs."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch


def card(name, capability, multiprocessors, megahertz, memory_megahertz, bus_bits):
    return SimpleNamespace(
        name=name,
        major=capability[0],
        minor=capability[1],
        multi_processor_count=multiprocessors,
        clock_rate=1000 * megahertz,
        memory_clock_rate=1000 * memory_megahertz,
        memory_bus_width=bus_bits,
    )


A100 = card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1410, 1215, 5120)
HALF_A100 = card("Half an A100", (8, 0), 54, 1410, 1215, 2560)
T4 = card("Tesla T4", (7, 5), 40, 1590, 5001, 256)
RTX_3090 = card("NVIDIA GeForce RTX 3090", (8, 6), 82, 1695, 9751, 384)


def pretend(monkeypatch, *cards):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[torch.device(device).index])
