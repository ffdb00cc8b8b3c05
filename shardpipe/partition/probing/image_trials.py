"""The trials of calls with images. No image can be made up for an unknown model, so they use one of the caller's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardpipe.compat.vision import PIXELS, has_image_positions, image_features, image_positions, image_token
from shardpipe.partition.model.stage_cache import StageCache, State
from shardpipe.partition.model.wiring import Wiring
from shardpipe.partition.probing.bench import COMMON, LONG, PAD, Bench
from shardpipe.partition.probing.carried import Watch, with_addends


class ImageSize(NamedTuple):
    tokens: int
    saved_bytes: int  # By the vision tower, for a backward to the pixels.


@dataclass
class ImageFindings:
    wiring: Wiring
    objection: str | None = None  # To running such calls as stages.
    sharing_objection: str | None = None


def measure_image(bench: Bench, image: Mapping[str, Tensor]) -> ImageSize:
    model, saved = bench.anatomy.model, 0
    seen = WeakKeyDictionary({x.untyped_storage(): True for x in chain(model.parameters(), model.buffers())})

    def count(x: Tensor) -> None:
        nonlocal saved
        saved += x.untyped_storage().nbytes() * (x.untyped_storage() not in seen)
        seen[x.untyped_storage()] = True

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
        features = image_features(model, {**image, PIXELS: image[PIXELS].detach().clone().requires_grad_()})
    return ImageSize(sum(x.numel() // x.shape[-1] for x in features), saved)


class ImageTrial:
    """One row: three tokens, the `span` of ids that stands for `images`, and four tokens more."""

    def __init__(self, bench: Bench, images: Mapping[str, Tensor], span: Sequence[int], types: Sequence[str]) -> None:
        self._images, self._end = images, COMMON + len(span)
        self._bench = replace(bench, wiring=replace(bench.wiring, has_images=True))
        self._ids = bench.ids((*LONG[:COMMON], *span, *LONG[COMMON:], *PAD, *PAD))
        token = image_token(bench.anatomy.model)
        assert token is not None
        self._length = self._ids.shape[1] - 2
        self._types = dict.fromkeys(types, self._ids.eq(token).long())
        self._positions: Tensor | None = None
        self._expected: Tensor | None = None

    def try_stages(self, found: ImageFindings) -> str | None:
        """With padding, and without."""
        anatomy, ids = self._bench.anatomy, self._ids[:, : self._length]
        inputs = {"input_ids": ids, **{name: x[:, : self._length] for name, x in self._types.items()}}
        with_images, without = Watch(anatomy), Watch(anatomy)
        self._expected = with_images.run(lambda model: anatomy.by_token(model, **inputs, **self._images))[0]
        without.run(lambda model: anatomy.by_token(model, input_ids=self._bench.ids(LONG)))
        found.wiring = with_addends(self._bench.wiring, with_images.added - without.added)
        self._bench = replace(self._bench, wiring=found.wiring)
        if self._images and has_image_positions(anatomy.model):
            self._positions = image_positions(anatomy.model, {"input_ids": self._ids, **self._types, **self._images})
        return None if self._agrees([0, self._length + 2], False) else "its stages give other logits than it does whole"

    def try_sharing(self) -> str | None:
        edges = dict.fromkeys([0, COMMON - 1, self._end + 1, self._length])
        return (
            None if self._agrees(list(edges), True) else "it gives other logits when given the state of earlier tokens"
        )

    def _agrees(self, edges: list[int], reads_cache: bool) -> bool:
        bench, logits = self._bench, []
        states: list[list[State]] = [[] for _ in bench.placement.devices]
        for start, stop in pairwise(edges):
            caches = [StageCache(start, list(earlier), keep=True) for earlier in states] if reads_cache else []
            placing = {name: x[:, :stop] for name, x in self._types.items()}
            if self._positions is not None:
                placing["position_ids"] = self._positions[..., start:stop]
            images = self._images if start <= COMMON < stop else {}
            logits.append(bench.staged(self._ids[:, start:stop], caches, placing=placing, images=images)[0])
            for earlier, stage_cache in zip(states, caches, strict=False):
                earlier.append(stage_cache.take())
        assert self._expected is not None
        return bench.agree(torch.cat(logits)[: self._length], self._expected)
