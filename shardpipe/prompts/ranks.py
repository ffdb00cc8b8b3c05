"""Keeping the ranks of a torchrun job in step. In one process these do the obvious thing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@lru_cache(maxsize=1)
def _gloo_group(_world: "dist.ProcessGroup | None") -> "dist.ProcessGroup":
    """Unlike NCCL, gloo sees at once that a rank is gone."""
    return dist.new_group(backend="gloo")


@contextmanager
def _on_the_host() -> Iterator["dist.ProcessGroup"]:
    try:
        yield _gloo_group(dist.group.WORLD)
    except RuntimeError as error:
        raise dist.DistError("a rank is gone: see its own output, then start all ranks again with --resume.") from error


def on_first_rank(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone, since hosts may not share a disk. Every rank gets its result or its error."""
    if _world_size() == 1:
        return work()
    outcome: list[tuple[T] | Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = (work(),)
        except Exception as error:
            outcome[0] = error
    with _on_the_host() as group:
        dist.broadcast_object_list(outcome, src=0, group=group)
    (result,) = outcome
    if isinstance(result, Exception):
        raise result
    assert result is not None
    return result[0]


def from_every_rank(value: T) -> list[T]:
    values = [value] * _world_size()
    if len(values) > 1:
        with _on_the_host() as group:
            dist.all_gather_object(values, value, group)
    return values


def largest(value: int) -> int:
    """The largest of the ranks' values."""
    return max(from_every_rank(value))
