"""The rows of a call on hand-built stages: a tensor, or a tuple of them, with rows on axis 0."""

import torch
from torch import Tensor

from shardpipe.engine.call import Call
from shardpipe.engine.inputs.rows import Rows


class TensorRows(Rows):
    is_hand_built = True

    def __init__(self, call: Call, tensors: tuple[Tensor, ...], output_device: torch.device, is_training: bool) -> None:
        self._generator_before = torch.get_rng_state()
        super().__init__(call, len(tensors[0]), output_device, has_dropout=is_training)
        self._generator_after = torch.get_rng_state()
        self.tensors, self.is_tuple = tensors, isinstance(call.inputs["input_ids"], tuple)

    def put_seeds_back(self) -> None:
        """Any module in train mode may call dropout, so seeds were drawn. This is for a call in which none did."""
        if torch.get_rng_state().equal(self._generator_after):
            torch.set_rng_state(self._generator_before)


def as_tuple(value: object, what: str, rows: int | None) -> tuple[Tensor, ...]:
    tensors = value if isinstance(value, tuple) else (value,)
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"{what} is {type(value).__name__}, but must be a tensor or a tuple of tensors.")
    sizes = {len(x) if x.ndim else 0 for x in tensors}
    if 0 in sizes or len(sizes | ({rows} if rows else set())) > 1:
        shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
        raise ValueError(f"{what} has shape {shapes}: every tensor must have the same rows on axis 0.")
    return tensors
