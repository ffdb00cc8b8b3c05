"""The direct path: the model's own forward, with no overlap, for all that the pipelined path cannot take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.engine.causal_lm.assembly import Assembly
from shardpipe.engine.causal_lm.batch import IGNORED, Batch, previous_real
from shardpipe.engine.outputs import Logits, Losses, cross_entropies
from shardpipe.engine.runtime.frames import Call, Frame, upload
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.rope import reset_rope


class DirectResult(NamedTuple):
    output: Any  # The model's own, for its cache and other extras; None if rows ran apart.
    logits: Tensor  # In the caller's kept columns.
    token_losses: Tensor | None


def with_prompt(prompt: Tensor, embeds: Tensor, pads: np.ndarray) -> Tensor:
    """Each row as its `pads` leading pads, the prompt, and the rest: a sliding window would count pads in between."""
    length, slots = len(prompt), np.arange(len(prompt) + embeds.shape[1])
    joined = torch.cat([arrive(prompt, embeds.device).to(embeds.dtype).expand(len(embeds), -1, -1), embeds], 1)
    if not pads.any():
        return joined
    pads = pads[:, None]
    sources = np.where(slots < pads, slots + length, np.where(slots < pads + length, slots - pads, slots))
    return joined.gather(1, upload(sources, embeds.device)[..., None].expand_as(joined))


def real_slots(real: np.ndarray, prompt_length: int) -> np.ndarray:
    """The attention mask that goes with `with_prompt`."""
    slots, pads = np.arange(prompt_length + real.shape[1]), real.argmax(1)[:, None]
    return np.pad(real, ((0, 0), (prompt_length, 0))) | ((slots >= pads) & (slots < pads + prompt_length))


class DirectRun:
    """One call. `forward` is the wrapped model, or the model under a PEFT prompt."""

    def __init__(self, assembly: Assembly, forward: nn.Module, call: Call, batch: Batch) -> None:
        self._assembly, self._forward, self._call, self._batch = assembly, forward, call, batch
        self._anatomy, self._device = assembly.anatomy, assembly.devices[0]
        self._is_left = bool(batch.first.any()) or batch.has_holes
        self._is_too_wide = batch.prompt_length + batch.shape[1] > (self._position_limit() or np.inf)

    def _position_limit(self) -> int | None:
        return self._anatomy.max_positions or self._anatomy.rope_limit

    def groups(self) -> list[np.ndarray] | None:
        """Rows that can run together once their padding is gone; None if the batch can run as it is."""
        batch, probes = self._batch, self._assembly.probes
        if batch.cache is not None or batch.has_custom_mask or batch.is_packed:
            return None
        padding = "no" if batch.real.all() else "left" if self._is_left or self._is_too_wide else "right"
        has_own_rope = padding != "no" and batch.longest > (self._anatomy.rope_limit or batch.longest)
        if (padding == "no" and batch.shape[0] == 1) or (not has_own_rope and probes.keeps_rows_apart(padding)):
            return None
        if batch.keywords:
            raise ValueError(
                f"this model's results change with padding or other rows, so `{next(iter(batch.keywords))}` cannot "
                "be had for this batch: pass one row at a time, without padding."
            )
        rows = np.flatnonzero(batch.counts)
        if not probes.keeps_rows_apart("no"):
            return list(rows[:, None])
        return [rows[batch.counts[rows] == count] for count in np.unique(batch.counts[rows])]

    def run(self, groups: list[np.ndarray] | None, labels: np.ndarray | None) -> DirectResult:
        batch = self._batch
        (count, width), length, kept = batch.shape, batch.prompt_length, batch.kept
        losses, logits = Losses(batch.shape, self._assembly.devices[-1]), Logits(count, len(kept))
        for rows in [np.arange(count)] if groups is None else groups:
            if groups is None:
                columns = np.broadcast_to(np.arange(width), batch.shape)
            else:
                columns = np.nonzero(batch.real[rows])[1].reshape(len(rows), -1)
            is_tail = groups is None and (kept == np.arange(width)[-len(kept) :]).all()
            keep = len(kept) if is_tail and labels is None and len(kept) < width and not self._call.taps else 0
            output = self._run_rows(rows, columns, keep, is_whole=groups is None)
            own = arrive(output.logits, self._assembly.devices[-1])
            if labels is not None:
                self._add_losses(losses, own, labels, rows, columns)
            if groups is not None:
                row, token, place = np.nonzero(columns[:, :, None] == kept)
                logits.add(rows[row] * len(kept) + place, own[(*upload(np.stack([row, token + length]), own.device),)])
        if groups is None:
            own = own[:, -len(kept) :] if is_tail else own.index_select(1, upload(kept + length, own.device))
            if not batch.real[:, kept].all():
                own = own.masked_fill(upload(~batch.real[:, kept, None], own.device), 0)
        whole = own.contiguous() if groups is None else logits.whole()
        return DirectResult(output if groups is None else None, whole, None if labels is None else losses.whole())

    def _run_rows(self, rows: np.ndarray, columns: np.ndarray, keep: int, *, is_whole: bool) -> Any:
        batch, anatomy = self._batch, self._anatomy
        real = batch.real[rows[:, None], columns]
        slots = real_slots(real, batch.prompt_length)
        positions = upload((slots.cumsum(1) - 1).clip(0), torch.device("cpu")) if is_whole and self._is_left else None
        own_columns = np.where(real, columns, -1)
        keys = None if batch.cache is not None else self._call.dropout_keys(rows, slots.shape[1], positions)
        inputs = {
            "use_cache": batch.cache is not None,
            **batch.keywords,
            **self._placing(rows, columns, slots, is_whole),
        }
        inputs = {name: arrive(x, self._device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        if batch.cache is not None:
            inputs[anatomy.cache_keyword] = batch.cache
        elif anatomy.rope_limit is not None:
            reset_rope(anatomy.model)
        if keep and "logits_to_keep" in anatomy.keywords:
            inputs["logits_to_keep"] = keep
        with Frame(self._call, None, rows, own_columns, batch.shape[1]).entered():
            inputs |= self._tokens(rows, columns, real)
        slot_columns = np.pad(own_columns, ((0, 0), (batch.prompt_length, 0)), constant_values=-1)
        with Frame(self._call, None, rows, slot_columns, batch.shape[1], keys).entered():
            return self._forward(**inputs, return_dict=True)

    def _tokens(self, rows: np.ndarray, columns: np.ndarray, real: np.ndarray) -> dict[str, Tensor]:
        batch, anatomy = self._batch, self._anatomy
        if batch.ids is None:
            embeds = arrive(batch.finite_embeds(), self._device).to(anatomy.dtype)
            if columns.shape != batch.shape:
                embeds = embeds[upload(rows[:, None], self._device), upload(columns, self._device)]
        else:
            ids = upload(batch.ids[rows[:, None], columns], self._device)
            if batch.prompt is None:
                return {"input_ids": ids}
            embeds = anatomy.module(anatomy.embedding)(ids)
        return {"inputs_embeds": embeds if batch.prompt is None else with_prompt(batch.prompt, embeds, real.argmax(1))}

    def _placing(self, rows: np.ndarray, columns: np.ndarray, slots: np.ndarray, is_whole: bool) -> dict[str, Any]:
        """The attention mask and the positions."""
        batch, length = self._batch, self._batch.prompt_length
        mask = batch.mask
        if batch.prompt is not None or not is_whole:
            mask = None if slots.all() and batch.positions is None else torch.from_numpy(slots).long()
        result = {} if mask is None else {"attention_mask": mask}
        if batch.positions is not None:
            positions = (slots.cumsum(1) - 1).clip(0)
            given = batch.positions[rows[:, None], columns]
            np.copyto(positions[:, length:], given + length, where=batch.real[rows[:, None], columns])
            result["position_ids"] = torch.from_numpy(positions)
        elif mask is not None and not batch.has_custom_mask and "position_ids" in self._anatomy.keywords:
            was_padded = batch.cache is not None and not mask.all()
            if is_whole and (self._is_left or self._is_too_wide or was_padded):
                result["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -slots.shape[1] :]
        return result

    def _add_losses(
        self, losses: Losses, logits: Tensor, labels: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> None:
        batch = self._batch
        predictors = previous_real(real_slots(batch.real[rows[:, None], columns], batch.prompt_length))
        targets = labels[rows[:, None], columns]
        row, token = np.nonzero(targets != IGNORED)
        wanted = np.stack([row, predictors[row, token + batch.prompt_length], targets[row, token]])
        row_index, slot_index, target = upload(wanted, logits.device)
        losses.add(
            rows[row] * batch.shape[1] + columns[row, token], cross_entropies(logits[row_index, slot_index], target)
        )
