"""What each stage's copy of the model is told about a micro-batch's slots, beside their hidden state."""

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.runtime.frames import upload
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.model.masks import Pack
from shardpipe.partition.model.wiring import Wiring


class Placer:
    def __init__(self, rows: TokenRows, wiring: Wiring) -> None:
        self._rows, self._first = rows, wiring.first_position
        self._ids = self._image_positions = None
        if wiring.takes_ids(is_first=True):
            assert rows.batch.ids is not None
            filler = rows.assembly.anatomy.filler_id
            # By position, with one that is past the end of every row: padding must not pass for part of an image.
            ids = rows.batch.with_last_id(rows.by_position(rows.batch.ids, filler), rows.sources)
            self._ids = np.pad(ids, ((0, 0), (0, 1)), constant_values=filler)
            if rows.images is not None:
                self._image_positions = rows.images.positions(rows.assembly, self._ids)

    def place(self, slots: Slots, device: torch.device) -> tuple[Pack | None, dict[str, Tensor]]:
        """The pack, if it is one; `position_ids` where the model's own would be wrong; and ids if it needs them."""
        batch, pack, placing = self._rows.batch, None, {}
        start, own = batch.past_length + slots.start, batch.past_length + slots.positions
        if slots.ends is not None:
            pack = Pack(*upload(Pack.table(start, own[0], slots.ends), device))
            placing["position_ids"] = pack.positions[None, start:]
        if self._first is not None:
            placing["position_ids"] = upload(own.clip(0, batch.longest - 1) + self._first, device)
        if batch.positions is not None:
            positions = slots.positions + self._rows.offsets[slots.source_rows]
            placing["position_ids"] = upload(positions.clip(0, batch.longest - 1), device)
        if self._ids is not None:
            placing |= {name: upload(x, device) for name, x in self._from_ids(self._ids, slots).items()}
        return pack, placing

    def _from_ids(self, ids: np.ndarray, slots: Slots) -> dict[str, np.ndarray]:
        rows, last, images = slots.source_rows, ids.shape[1] - 1, self._rows.images
        result = {"input_ids": ids[rows, slots.positions.clip(max=last)]}
        if images is not None:  # Token types are of the keys, which include those of earlier micro-batches.
            keys = np.arange(slots.start + slots.positions.shape[1]).clip(max=last)
            result |= dict.fromkeys(images.types, (ids[rows, keys] == images.token).astype(np.int64))
        if self._image_positions is not None:
            result["position_ids"] = self._image_positions[:, rows, slots.positions.clip(max=last)]
        return result
