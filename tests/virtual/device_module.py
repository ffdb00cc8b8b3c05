"""`torch.vgpu`: the functions that torch looks for on a device type's module."""

import torch

_initialized = True
missing_links: set[frozenset[int]] = set()

current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize
_count = 0  # set by install()


def index_of(device: torch.device | str | int | None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def device_count() -> int:
    return _count


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, torch 2.11 takes the devices for unused, and skips `synchronize`."""


def _is_in_bad_fork() -> bool:
    return False


def device(device):
    return torch.accelerator.device_index(index_of(device))


def can_device_access_peer(device, peer_device) -> bool:
    link = frozenset((index_of(device), index_of(peer_device)))
    return len(link) == 2 and link not in missing_links  # as on CUDA, a device is not its own peer


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    for index in range(_count):
        _generator(index).manual_seed(seed)


def get_rng_state(device=None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(state: torch.Tensor, device=None) -> None:
    _generator(device).set_state(state)


def _generator(device) -> torch.Generator:
    return torch.ops.vgpu.default_generator(index_of(device))
