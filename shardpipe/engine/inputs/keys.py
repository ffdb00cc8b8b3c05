"""Which tokens may be one node of the tree: a key for each, from its id or a hash of its embedding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.observers.marks import Mark
from shardpipe.engine.runtime.frames import upload
from shardpipe.partition.layout.tree import KEY_BITS

_HASHED_FEATURES = 16
_COMPARED_VALUES = 2**22  # At once, which bounds the memory for comparing embeddings.


def token_keys(rows: TokenRows, *, prompt: bool, prefix: bool) -> np.ndarray:
    """For `grow`. Tokens of the prompt have keys if `prompt`, and the rows' own if `prefix`."""
    batch, length = rows.batch, rows.batch.prompt_length
    sources = rows.sources if prefix else rows.sources[:, :length]
    own: np.ndarray | int = 0
    if prefix:
        values = _hashes(batch.embeds) if batch.ids is None else batch.ids
        own = values[rows.owners[:, None], sources.clip(0)] + (0 if batch.prompt is None else len(batch.prompt)) + 1
        if batch.positions is not None:  # Rows that start at different positions have nothing in common.
            starts = np.unique(rows.offsets, return_inverse=True)[1]
            own[:, 0] = np.unique(np.stack([own[:, 0], starts]), axis=1, return_inverse=True)[1].ravel() + 1
    keys = np.where(sources < 0, -sources * prompt, own)
    if prefix and rows.images is not None:
        rows.images.mark(keys, rows.lengths)
    return keys


def marked(keys: np.ndarray, marks: Sequence[Mark]) -> np.ndarray:
    """The keys, changed so that rows part where an observer makes them differ."""
    for tokens, _, is_by_row in marks:
        tokens = tokens[:, : keys.shape[1]] & (keys != 0)
        keys = keys.copy()
        keys[tokens] = 0 if is_by_row else keys.max(initial=0) + 1 + np.unique(keys[tokens], return_inverse=True)[1]
    return keys


def confirmed_forks(rows: TokenRows, order: np.ndarray, forks: np.ndarray) -> np.ndarray:
    """For `grow`: the forks, moved up to wherever embeddings with equal hashes differ."""
    embeds = rows.batch.embeds
    if embeds is None:
        return forks
    leaf, position = np.nonzero((np.arange(rows.sources.shape[1]) < forks[:, None]) & (rows.sources[order] >= 0))
    if not len(leaf):
        return forks
    both = np.stack([order[leaf], order[leaf - 1]])
    places = upload(np.stack([rows.owners[both], rows.sources[both, position]]), embeds.device)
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
