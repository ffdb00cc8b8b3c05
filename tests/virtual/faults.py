"""Make the virtual devices misbehave for the length of a `with` block."""

from contextlib import contextmanager

import torch

from tests.virtual.device_module import index_of, missing_links


@contextmanager
def capacity(device, nbytes: int):
    """Raise `torch.OutOfMemoryError` rather than hold more than `nbytes`, counting what the device holds already."""
    before = torch.ops.vgpu.exchange_capacity(index_of(device), nbytes)
    try:
        yield
    finally:
        torch.ops.vgpu.exchange_capacity(index_of(device), before)


@contextmanager
def bad_link(source, target, *, one_way: bool = False, first_only: bool = False):
    """Direct copies between two devices silently deliver zeros. `first_only` spoils one copy in each direction."""
    there = index_of(source), index_of(target)
    directions = [there] if one_way else [there, there[::-1]]
    for direction in directions:
        torch.ops.vgpu.set_bad_copies(*direction, 1 if first_only else 2**62)
    try:
        yield
    finally:
        for direction in directions:
            torch.ops.vgpu.set_bad_copies(*direction, 0)


@contextmanager
def missing_link(one, other):
    """`torch.vgpu.can_device_access_peer` denies this link. As on CUDA, a direct copy still arrives."""
    link = frozenset((index_of(one), index_of(other)))
    missing_links.add(link)
    try:
        yield
    finally:
        missing_links.remove(link)
