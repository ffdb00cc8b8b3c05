"""Running a block again in backward, as it was in forward, whatever the user has switched in between."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn
from transformers import Cache

from shardpipe.partition.model.snapshots import Snapshot, versions

_REMEDY = "run backward first, or set recompute=False."


class FirstPass:
    """Made before a block's forward, and `ended` after it. `caches` are those among its arguments that it fills."""

    def __init__(self, module: nn.Module, caches: Sequence[Cache]) -> None:
        self._module = module
        self._caches = {id(cache): Snapshot(cache) for cache in caches}
        self._weights = versions((*module.parameters(), *module.buffers()))
        cached = [x for snapshot in self._caches.values() for x in snapshot.values if isinstance(x, Tensor)]
        self._lengths = {x: x.clone() for x in cached if x.ndim == 0}  # Even a new cache counts its tokens in place.
        self._cached = versions(x for x in cached if x.ndim)

    def ended(self) -> None:
        self._state = Snapshot(self._module)
        # A forward that writes to a weight, as PEFT's `target_parameters` does, will do so for each micro-batch.
        self._weights = {weight: version for weight, version in self._weights.items() if weight._version == version}

    def module(self) -> nn.Module:
        """The block itself, or a copy of it with the attributes and hooks that it had."""
        if versions(self._weights) != self._weights:
            raise RuntimeError(f"a weight or buffer of a recomputed block has changed in place: {_REMEDY}")
        if versions(self._cached) != self._cached:
            raise RuntimeError("a block that writes to its cache in place cannot be recomputed: set recompute=False.")
        if self._state.is_current():
            return self._module
        earlier = cast(nn.Module, self._state.restored())
        if _merged_adapters(earlier) != _merged_adapters(self._module):  # Merging writes through `.data`.
            raise RuntimeError(f"an adapter of a recomputed block was merged or unmerged since its forward: {_REMEDY}")
        return earlier

    def argument(self, value: object) -> object:
        """A cache must not get the block's keys and values twice."""
        if id(value) not in self._caches:
            return value
        return self._caches[id(value)].restored({x: length.clone() for x, length in self._lengths.items()})


def _merged_adapters(module: nn.Module) -> list[object]:
    return [merged for part in module.modules() if (merged := vars(part).get("merged_adapters"))]
