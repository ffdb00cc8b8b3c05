"""Reading a tensor of integers to the host, with an error that names the argument."""

import numpy as np
import torch
from torch import Tensor

from shardpipe.compat.transforms import outside_transforms, untransformed


def read_by_row(name: str, given: object, rows: int) -> np.ndarray:
    """One integer for each row."""
    if isinstance(given, Tensor) and given.shape != (rows,):
        count = len(given) if given.ndim == 1 else None
        fault = "row 0 does not get one integer"
        if count is not None:
            fault = f"row {count} has no entry" if count < rows else f"there is no row {rows}"
        raise ValueError(
            f"`{name}` has shape {tuple(given.shape)}, so {fault}: give one integer for each of the {rows} rows."
        )
    return read_integers(name, given, (rows,))


def read_integers(name: str, given: object, shape: tuple[int, ...], *, broadcast: bool = False) -> np.ndarray:
    if not isinstance(given, Tensor) or given.is_floating_point() or given.dtype == torch.bool:
        found = given.dtype if isinstance(given, Tensor) else type(given).__name__
        raise TypeError(f"`{name}` must be a tensor of integers, not {found}.")
    if given.shape != shape and not (broadcast and given.shape == (1, *shape[1:])):
        raise ValueError(f"`{name}` has shape {tuple(given.shape)} but must have the inputs' shape, {shape}.")
    return np.broadcast_to(on_host(name, given), shape).astype(np.int64)


def on_host(name: str, x: Tensor) -> np.ndarray:
    with outside_transforms():
        return untransformed(x, name).detach().cpu().numpy()
