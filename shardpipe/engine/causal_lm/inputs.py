"""The first stage's input for a micro-batch: part of the prompt, then part of each row, without its padding."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.causal_lm.assembly import Assembly
from shardpipe.engine.causal_lm.batch import Batch
from shardpipe.engine.runtime.frames import Frame, upload
from shardpipe.engine.runtime.gradients import Gradients, inlet
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.packing import packed_slots
from shardpipe.partition.planning.layout import MicroBatch


class Inputs:
    def __init__(self, assembly: Assembly, batch: Batch, gradients: Gradients | None) -> None:
        self._batch, self._device, self._dtype = batch, assembly.devices[0], assembly.anatomy.dtype
        self._embedding = assembly.anatomy.module(assembly.anatomy.embedding)
        self._gradients = gradients
        self._prompt = None if batch.prompt is None else self._brought(batch.prompt)
        self._embeds = None
        if batch.embeds is not None:  # Only a row that is all padding reads what lies under padding.
            self._embeds = self._brought((batch.embeds if batch.counts.all() else batch.finite_embeds()).flatten(0, 1))

    @property
    def leaves(self) -> list[Tensor]:
        """In `forward_backward`, where the gradients of the prompt and of `inputs_embeds` gather."""
        return [x for x in (self._prompt, self._embeds) if x is not None and self._gradients is not None]

    def _brought(self, x: Tensor) -> Tensor:
        if self._gradients is None:
            return arrive(x, self._device)
        return self._gradients.stand_in(x, arrive(x.detach(), self._device))

    def embed(self, piece: MicroBatch, frame: Frame) -> Tensor:
        length = self._batch.prompt_length
        parts = []
        if self._prompt is not None and piece.start < length:
            parts.append(self._prompt[piece.start : piece.stop].to(self._dtype).expand(piece.shape[0], -1, -1))
        if piece.stop > length:
            rows, positions = np.array(piece.rows or (0,))[:, None], np.arange(piece.start, piece.stop)
            if piece.packed:
                owners, positions = packed_slots(piece.start, piece.packed)
                rows = rows.T[:, (owners[positions >= length] - 1).clip(0)]
            tokens = positions[positions >= length] - length
            if frame.columns is not None:
                frame = replace(frame, columns=frame.columns[:, -len(tokens) :])
            with frame.entered():
                parts.append(self._tokens(rows, tokens))
        return parts[0] if len(parts) == 1 and piece.stop > length else torch.cat(parts, 1)

    def _tokens(self, rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        """A row's last token is repeated as its padding."""
        batch = self._batch
        columns = batch.first[rows] + np.minimum(tokens, (batch.counts[rows] - 1).clip(0))
        if batch.ids is not None:
            return self._embedding(upload(batch.ids[rows, columns], self._device))
        assert self._embeds is not None
        index = upload((rows * batch.shape[1] + columns).ravel(), self._device)
        if self._gradients is None or not self._embeds.requires_grad:
            picked = self._embeds.index_select(0, index)
        else:  # Autograd would make a gradient the size of the whole batch for each micro-batch.
            picked = inlet(self._embeds.detach().index_select(0, index), partial(_add_gradient, self._embeds, index))
        return picked.view(*columns.shape, -1).to(self._dtype)


def _add_gradient(leaf: Tensor, index: Tensor, grad: Tensor) -> None:
    if leaf.grad is None:
        leaf.grad = torch.zeros_like(leaf)
    leaf.grad.index_add_(0, index, grad)
