"""A processor's tensors, taken apart into images so that each micro-batch can be given its own."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardpipe.compat.vision import GRID, PIXELS

Take = Callable[[str, np.ndarray], Tensor]  # Given a tensor's name, and indices along its first axis.


@dataclass(frozen=True)
class Images:
    """In the order of their tokens. A tile that the model encodes by itself counts as an image."""

    tensors: dict[str, Tensor]
    spans: dict[str, np.ndarray]  # [images, 2]: where each starts and stops along that tensor's first axis.
    is_nested: bool = False  # The model takes [rows, images, ...], and these have the two axes flattened.

    @classmethod
    def of(cls, given: Mapping[str, Tensor], rows: int) -> "Images | None":
        """None if the tensors have none of the three usual forms."""
        pixels = given[PIXELS]
        if pixels.ndim == 5 and all(x.shape[:2] == (rows, pixels.shape[1]) and x.ndim > 2 for x in given.values()):
            # Rows with fewer images are padded with images of zeros.
            real = np.flatnonzero(pixels.detach().flatten(2).any(2).cpu().numpy())
            flat = {name: x.flatten(0, 1) for name, x in given.items()}
            return cls(flat, dict.fromkeys(given, np.stack([real, real + 1], 1)), is_nested=True)
        sizes = [np.ones(len(given.get(GRID, pixels)), dtype=np.int64)]
        if GRID in given:  # The patches of all images lie end to end.
            sizes.append(given[GRID].prod(-1).cpu().numpy())
        by_length = {int(each.sum()): np.stack([each.cumsum() - each, each.cumsum()], 1) for each in sizes}
        if not all(x.ndim and len(x) in by_length for x in given.values()):
            return None
        return cls(dict(given), {name: by_length[len(x)] for name, x in given.items()})

    def __len__(self) -> int:
        return len(self.spans[PIXELS])

    def owners(self, rows: int) -> np.ndarray | None:
        """The row of each image, if the tensors tell it."""
        return self.spans[PIXELS][:, 0] // (len(self.tensors[PIXELS]) // rows) if self.is_nested else None

    @property
    def sizes(self) -> np.ndarray:
        """Along the first axis of the pixels: patches, or 1."""
        return np.diff(self.spans[PIXELS])[:, 0]

    def keywords(self, images: Sequence[int], take: Take, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """For the model's forward."""
        picked = {
            name: take(name, np.concatenate([np.arange(*self.spans[name][image]) for image in images]))
            for name in (self.spans if names is None else names)
        }
        return {name: x[None] for name, x in picked.items()} if self.is_nested else picked

    def digest(self, image: int, *, with_pixels: bool) -> bytes:
        """Without its pixels, it is of all that can decide how many tokens the image has."""
        digest = hashlib.sha256()
        for name, x in sorted(self.tensors.items()):
            part = x.detach()[slice(*self.spans[name][image])]
            digest.update(f"{name}{part.shape}".encode())
            if with_pixels or not part.is_floating_point():
                digest.update(part.cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.digest()
