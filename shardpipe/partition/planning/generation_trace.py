"""What the forwards of `generate` hold, from running one block of each kind on `meta`. They have no graph."""

from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.in_place import InPlace, takes_in_place
from shardpipe.partition.model.stage_cache import Entry, State
from shardpipe.partition.planning.attention import Kernels, prefix_attention_on_meta
from shardpipe.partition.planning.meter import Meter
from shardpipe.partition.planning.tracing import MASKED, Run, Subject, TracedCache, apart, in_form, primes_for, trace


class GenerationTrace(NamedTuple):
    """Each array is [moment, term]: what is live beside the cache, at those moments which can be the peak."""

    contexts: np.ndarray  # With the terms for each form of attention in turn.
    step: np.ndarray  # Each line takes one token.
    in_place: bool  # In such a step, attention reads the cache where it is.


class _Cache(TracedCache):
    """Holds no keys or values. Recurrent layers run their one-token kernels only if they are given an earlier state."""

    def __init__(self, meter: Meter, in_place: InPlace | None, earlier: State) -> None:
        super().__init__(meter, in_place)
        self._given = earlier
        self.left: dict[Entry, Tensor] = {}

    def _put(self, entry: Entry, x: Tensor) -> None:
        if not entry.held.is_by_token:
            self.left[entry] = x

    def _latest(self, entry: Entry) -> Tensor | None:
        return self._given.get(entry)


def trace_generation(anatomy: Anatomy, kernels: Kernels) -> GenerationTrace:
    return _trace(Subject.of(anatomy, kernels))


@lru_cache(maxsize=256)
def _trace(subject: Subject) -> GenerationTrace:
    anatomy, kernels = subject.anatomy.pop(), subject.kernels
    (rows, width, keys), run = primes_for(anatomy), partial(Run, anatomy, subject.kinds, kernels)

    def in_place(width: int, earlier: State) -> np.ndarray | None:
        meter = Meter(rows, width, keys)
        use = InPlace(partial(prefix_attention_on_meta, meter, kernels))
        if width > 1:  # The decoding kernel needs no flash.
            use.can_run = kernels.can_flash
        with suppress(Exception):  # Then the engine's own probe fails too.
            moments = run(meter).without_graph(_Cache(meter, use, earlier)) if takes_in_place(anatomy) else None
            return moments if use.has_worked else None
        return None

    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        plain = run(Meter(rows, width, width)).without_graph(None)
        meter, step_meter = Meter(rows, width, keys), Meter(rows, 1, keys)
        masked = run(meter).without_graph(cache := _Cache(meter, None, {}))
        chunk, step = in_place(width, {}), in_place(1, cache.left)
        contexts = apart([plain, masked, masked if chunk is None else chunk])
        if step is not None:
            return GenerationTrace(contexts, step, in_place=True)
        return GenerationTrace(contexts, run(step_meter).without_graph(_Cache(step_meter, None, cache.left)), False)
    with_graph = trace(anatomy, kernels).recomputing  # An upper bound, for a model that cannot run in these ways.
    return GenerationTrace(with_graph, in_form(with_graph, MASKED), in_place=False)
