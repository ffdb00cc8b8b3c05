"""The batch by position: each row with its prompt put in and its padding taken out."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.images import PlacedImages
from shardpipe.engine.runtime.frames import upload
from shardpipe.partition.layout.tree import KEY_BITS

_HASHED_FEATURES = 16
_COMPARED_VALUES = 2**22  # At once, which bounds the memory for comparing embeddings.


class Tokens:
    """Arrays are [rows, positions]. The batch's mask must have no holes."""

    def __init__(self, batch: Batch, images: PlacedImages | None = None) -> None:
        self.batch, self.images, splice = batch, images, batch.splice
        self.lengths = batch.counts + splice.length
        self.first = splice.mask.argmax(1)[:, None]  # The spliced column of each row's position 0.
        positions = np.arange(self.lengths.max())
        spliced = self.first + np.minimum(positions, (self.lengths - 1).clip(0)[:, None])
        self.sources = np.take_along_axis(splice.sources, spliced, 1)  # As in `Splice`. A row's last one is repeated.
        self.columns = np.where(positions < self.lengths[:, None], self.sources.clip(-1), -1)  # -1 if it has none.

    def by_position(self, values: np.ndarray, missing: int) -> np.ndarray:
        """An array in the caller's columns, with `missing` at the prompt and past each row's end."""
        return np.where(self.columns >= 0, np.take_along_axis(values, self.columns.clip(0), 1), missing)

    @cached_property
    def kept(self) -> np.ndarray:
        """[rows, kept columns]: the position whose logits are wanted there, or -1 at padding."""
        batch, kept = self.batch, (np.arange(len(self.first))[:, None], self.batch.kept_by_row)
        return np.where(batch.real[kept], batch.splice.places[kept] - self.first, -1)

    def keys(self, *, prompt: bool, prefix: bool) -> np.ndarray:
        """For `grow`. Tokens of the prompt have keys if `prompt`, and the rows' own if `prefix`."""
        batch, length = self.batch, self.batch.prompt_length
        sources = self.sources if prefix else self.sources[:, :length]
        own: np.ndarray | int = 0
        if prefix:
            values = _hashes(batch.embeds) if batch.ids is None else batch.ids
            own = np.take_along_axis(values, sources.clip(0), 1) + length + 1
            if batch.positions is not None:  # Rows that start at different positions have nothing in common.
                starts = np.unique(self.offsets, return_inverse=True)[1]
                own[:, 0] = np.unique(np.stack([own[:, 0], starts]), axis=1, return_inverse=True)[1].ravel() + 1
        keys = np.where(sources < 0, -sources * prompt, own)
        if prefix and self.images is not None:
            self.images.mark(keys, self.lengths)
        return keys

    @cached_property
    def offsets(self) -> np.ndarray:
        """[rows]: the `position_ids` of position 0."""
        batch = self.batch
        if batch.positions is None:
            return np.zeros_like(self.lengths)
        return batch.positions[np.arange(len(self.lengths)), batch.first] * (batch.counts > 0)

    def confirmed(self, order: np.ndarray, forks: np.ndarray) -> np.ndarray:
        """For `grow`: the forks, moved up to wherever embeddings with equal hashes differ."""
        embeds = self.batch.embeds
        leaf, position = np.nonzero((np.arange(self.sources.shape[1]) < forks[:, None]) & (self.sources[order] >= 0))
        if embeds is None or not len(leaf):
            return forks
        rows = np.stack([order[leaf], order[leaf - 1]])
        places = upload(np.stack([rows, self.sources[rows, position]]), embeds.device)
        pairs = (embeds.detach()[each[0], each[1]] for each in places.split(_COMPARED_VALUES // embeds.shape[2] + 1, 2))
        differs = torch.cat([(one != other).any(1) for one, other in pairs]).cpu().numpy()
        forks = forks.copy()
        np.minimum.at(forks, leaf[differs], position[differs])
        return forks


def _hashes(embeds: Tensor | None) -> np.ndarray:
    """Of a few features of each embedding."""
    assert embeds is not None
    features = embeds.detach()[..., :: max(embeds.shape[2] // _HASHED_FEATURES, 1)].float().contiguous().cpu()
    bits = features.numpy().view(np.uint32).astype(np.uint64)
    factors = np.random.default_rng(0).integers(2**63, size=bits.shape[2], dtype=np.uint64) * 2 + 1
    return (bits @ factors >> np.uint64(65 - KEY_BITS)).astype(np.int64)
