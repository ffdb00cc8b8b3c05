"""Two device names: different accelerators, the same one twice, and each order with the CPU."""

import torch

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0

if GPUS == 0:
    PAIRS = [("vgpu:0", "vgpu:1"), ("vgpu:2", "vgpu:2"), ("vgpu:1", "cpu"), ("cpu", "vgpu:3")]
else:
    PAIRS = [("cuda:0", "cuda:0"), ("cuda:0", "cpu"), ("cpu", "cuda:0")]
    if GPUS > 1:
        PAIRS.append(("cuda:0", "cuda:1"))
