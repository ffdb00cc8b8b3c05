"""The first stage's input for a micro-batch: the embedding of each of its slots, and its images."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.splice import put_prompt
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.runtime.frames import Frame, upload
from shardpipe.engine.runtime.gradients import Gradients, inlet
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.layout.slots import Slots


class Inputs:
    def __init__(self, rows: TokenRows, gradients: Gradients | None) -> None:
        assembly = rows.assembly
        self._rows, self._device, self._dtype = rows, assembly.devices[0], assembly.anatomy.dtype
        self._embedding = assembly.anatomy.module(assembly.anatomy.embedding)
        self._gradients, batch = gradients, rows.batch
        self._prompt = None if batch.prompt is None else self._brought(batch.prompt)
        self._images = {} if rows.images is None else rows.images.images.tensors
        self._images = {name: self._brought(x) for name, x in self._images.items()}
        self.embeds = None
        if batch.embeds is not None:  # Only a row that is all padding reads what lies under padding.
            self.embeds = self._brought((batch.embeds if batch.counts.all() else batch.finite_embeds()).flatten(0, 1))

    @property
    def leaves(self) -> list[Tensor]:
        """In `forward_backward`, where the gradients of the prompt and of `inputs_embeds` gather."""
        return [x for x in (self._prompt, self.embeds) if x is not None and self._gradients is not None]

    def _brought(self, x: Tensor) -> Tensor:
        return brought(x, self._device, self._gradients)

    def images(self, slots: Slots) -> dict[str, Tensor]:
        placed = self._rows.images
        if placed is None:
            return {}
        images = placed.within(slots.source_rows[:, 0], slots.start, slots.start + slots.positions.shape[1])
        if not images:
            return {}
        return placed.images.keywords(images, lambda name, index: self._picked(self._images[name], index))

    def embed(self, slots: Slots, frame: Frame) -> Tensor:
        rows = self._rows.owners[slots.source_rows]
        sources = self._rows.sources[slots.source_rows, slots.source_positions]
        is_prompt = sources < 0
        if is_prompt.all():
            embeds = torch.zeros((), dtype=self._dtype, device=self._device)
        else:
            with frame.entered():  # The prompt's slots look up their row's first token, and drop it.
                embeds = self._looked_up(rows, np.where(is_prompt, self._rows.batch.first[rows], sources))
        if self._prompt is None or not is_prompt.any():
            return embeds
        return put_prompt(frame.execution.use(self._prompt), sources, embeds)

    def _looked_up(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        batch = self._rows.batch
        if batch.ids is not None:
            return self._embedding(upload(batch.ids[rows, columns], self._device))
        assert self.embeds is not None
        picked = self._picked(self.embeds, (rows * batch.shape[1] + columns).ravel())
        return picked.view(*columns.shape, -1).to(self._dtype)

    def _picked(self, x: Tensor, indices: np.ndarray) -> Tensor:
        index = upload(indices, self._device)
        if self._gradients is None or not x.requires_grad:
            return x.index_select(0, index)
        # Autograd would make a gradient the size of the whole batch for each micro-batch.
        return inlet(x.detach().index_select(0, index), partial(_add_gradient, x, index))


def brought(x: Tensor, device: torch.device, gradients: Gradients | None) -> Tensor:
    """One of the caller's tensors on a stage's device. In `forward_backward` its gradient goes back at the end."""
    return arrive(x, device) if gradients is None else gradients.proxy(x, arrive(x.detach(), device))


def _add_gradient(leaf: Tensor, index: Tensor, grad: Tensor) -> None:
    if leaf.grad is None:
        leaf.grad = torch.zeros_like(leaf)
    leaf.grad.index_add_(0, index, grad)
