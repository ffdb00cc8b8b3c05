"""Checking that every rank was given the same call."""

import hashlib
import math
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.ranks.communicator import RankError


class Fingerprint(TypedDict):
    exact: object  # Must be equal on all ranks.
    near: list[float]  # May differ by rounding.


def fingerprint(value: object) -> Fingerprint:
    """Short, and fit for JSON. Floats are summed up and not hashed: other hardware may have rounded them otherwise."""
    if isinstance(value, Tensor) and value.is_floating_point():
        rows = value.detach().flatten(1).nan_to_num().float()
        order = torch.linspace(1, 2, len(rows), device=rows.device)
        sums = torch.stack([rows.abs().sum(1) @ order, rows.clamp(min=0).sum(1) @ order]).tolist()
        return {"exact": [*value.shape, value.requires_grad], "near": sums}
    if isinstance(value, Tensor | np.ndarray):
        array = np.ascontiguousarray(value.cpu() if isinstance(value, Tensor) else value)
        return {"exact": [*array.shape, hashlib.blake2b(array.tobytes(), digest_size=8).hexdigest()], "near": []}
    return {"exact": repr(value), "near": []}


def check_same(everyone: list[dict[str, Fingerprint]]) -> None:
    for rank, theirs in enumerate(everyone):
        for name, first in everyone[0].items():
            is_same = theirs[name]["exact"] == first["exact"]
            pairs = zip(theirs[name]["near"], first["near"], strict=False)
            if not is_same or not all(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs):
                raise RankError(
                    f"ranks 0 and {rank} differ in {name}. Every rank must make the same call with the same whole "
                    "batch: seed them alike, and use no DistributedSampler."
                )
