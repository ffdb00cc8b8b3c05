"""Calling the model's own forward so that each row gets its own result: masks, positions, prompts and caches."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.compat.vision import (
    TOKEN_TYPES,
    forget_images,
    has_image_positions,
    has_pixels,
    image_shifts,
    note_images,
    recall_images,
)
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.caches import (
    cache_in,
    ends_in_padding,
    held_prompt,
    is_unused,
    note_padding,
    note_prompt,
)
from shardpipe.engine.inputs.images import naming_rows
from shardpipe.engine.inputs.integers import read_integers
from shardpipe.engine.inputs.past import Past, in_dtype
from shardpipe.engine.inputs.splice import Splice
from shardpipe.engine.runtime.frames import Execution, Frame, Stop, upload
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.rope import reset_rope
from shardpipe.partition.model.stage_cache import Entry, StageCache
from shardpipe.partition.probing.probes import Probes

_WINDOWS = ("sliding_window", "sliding_window_size", "window_size", "attention_window_size", "attention_chunk_size")


def must_run_apart(assembly: Assembly, real: np.ndarray, longest: int, padding: str) -> bool:
    """Whether padding or other rows would change a row's result, in calls of up to `longest` positions.

    `padding` says what kind `real` has, if it has any, in the words of `Probes.keeps_rows_apart`.
    """
    if real.all():
        return len(real) > 1 and not assembly.probes.keeps_rows_apart("no")
    if longest > (assembly.anatomy.rope_limit or longest):  # The longest row would choose the rotary table of all.
        return True
    if padding != "right" and max(longest, real.shape[1]) > assembly.anatomy.left_padding_limit:
        return True
    return not assembly.probes.keeps_rows_apart(padding)


def counts_holes(assembly: Assembly, width: int) -> bool:
    """Whether padding between a row's tokens changes the later ones, in rows of up to `width` columns."""
    config = assembly.anatomy.model.config.get_text_config()
    windows = (size for name in _WINDOWS if isinstance(size := getattr(config, name, None), int))
    return any(0 < size < width for size in windows) or not assembly.probes.keeps_rows_apart("inner")


def check_continued(
    assembly: Assembly, cache: object, real: np.ndarray, width: int, *, has_cached_columns: bool
) -> None:
    """Refuse to go on from `cache` across padding that would change a row. `real` is the call's whole mask."""
    if is_unused(cache):
        return
    if ends_in_padding(cache) and not has_cached_columns:
        cause = "this cache holds padding after a row's tokens, and `attention_mask` has no columns for it"
    elif (real[:, 1:] & ~real[:, :-1] & (real.cumsum(1)[:, :-1] > 0)).any() and counts_holes(assembly, width):
        cause = "a row would go on from its cache across padding, which this model's state or sliding window counts"
    else:
        return
    raise ValueError(f"{cause}: pad on the left in the call that makes the cache, or pass whole rows and no cache.")


def row_groups(probes: Probes, counts: np.ndarray) -> list[np.ndarray]:
    """Rows that can run together once their padding is gone, given how many tokens each has."""
    rows = np.flatnonzero(counts)
    if not probes.keeps_rows_apart("no"):
        return list(rows[:, None])
    return [rows[counts[rows] == count] for count in np.unique(counts[rows])]


class OwnForward:
    """For one call. `forward` is the wrapped model, the model under a PEFT prompt, or a backbone."""

    def __init__(self, assembly: Assembly, forward: nn.Module, batch: Batch, stop: Stop | None) -> None:
        self._assembly, self._forward, self._batch, self._stop = assembly, forward, batch, stop
        self._anatomy, self._device = assembly.anatomy, assembly.devices[0]
        self._has_image_positions = has_image_positions(self._anatomy.model)
        self._is_left = bool(batch.first.any()) or batch.has_holes
        self._is_too_wide = batch.prompt_length + batch.shape[1] > (self._position_limit() or np.inf)

    def _position_limit(self) -> int | None:
        return self._anatomy.max_positions or self._anatomy.rope_limit

    @cached_property
    def _whole_mask(self) -> np.ndarray:
        """With the columns of a cache."""
        batch = self._batch
        return batch.real if batch.cache is None or batch.plain_mask is None else batch.plain_mask.bool().cpu().numpy()

    def must_run_apart(self) -> bool:
        """Raises if the rows must, but cannot."""
        batch = self._batch
        if batch.has_custom_mask or batch.has_irregular_positions:
            return False
        real, is_left = self._whole_mask, self._is_left or self._is_too_wide
        if batch.cache is not None:
            width = real.shape[1]
            check_continued(self._assembly, batch.cache, real, width, has_cached_columns=width > batch.shape[1])
            is_left |= bool((real[:, 1:] > real[:, :-1]).any())
        if not must_run_apart(self._assembly, real, batch.longest, "left" if is_left else "right"):
            return False
        for asked in ["a cache"] if batch.cache is not None else [f"`{name}`" for name in batch.keywords]:
            raise ValueError(
                f"this model's results change with padding or other rows, so {asked} cannot "
                "be had for this batch: pass one row at a time, without padding."
            )
        return True

    def needs_single_rows(self, statistic: str) -> bool:
        """As `must_run_apart`, for a model in which `statistic` would mix the rows, or take in their padding."""
        batch = self._batch
        if batch.shape[0] == 1 and batch.real.all() and not batch.has_irregular_positions:
            return False
        if batch.has_custom_mask or batch.has_irregular_positions or batch.cache is not None or batch.keywords:
            raise ValueError(f"{statistic} must get each row alone, which this call rules out: pass one unpadded row.")
        return True

    def whole(self, execution: Execution, keep: int) -> ModelOutput:
        """The batch as it is. `keep` is for the model's `logits_to_keep`."""
        batch = self._batch
        rows, columns = np.arange(batch.shape[0]), np.broadcast_to(np.arange(batch.shape[1]), batch.shape)
        prompt_length = batch.prompt_length or held_prompt(batch.cache)
        output = self._run(execution, rows, columns, batch.splice, keep, is_whole=True)
        note_prompt(cache_in(output), prompt_length)
        note_padding(cache_in(output), self._whole_mask)
        note_images(self._anatomy.model, cache_in(output))
        return output

    def unpadded(self, execution: Execution, rows: np.ndarray, columns: np.ndarray) -> ModelOutput:
        """Some of the caller's columns, as many for each of `rows`."""
        batch = self._batch
        splice = batch.splice.of_rows(rows, np.ones(columns.shape, dtype=bool))
        return self._run(execution, rows, columns, splice, 0, is_whole=False)

    def _run(
        self, execution: Execution, rows: np.ndarray, columns: np.ndarray, splice: Splice, keep: int, *, is_whole: bool
    ) -> ModelOutput:
        """`columns` are the caller's, for each of `rows`, and `splice` puts the prompt among them."""
        batch, anatomy = self._batch, self._anatomy
        positions = upload(splice.positions, torch.device("cpu")) if is_whole and self._is_left else None
        is_document = batch.has_documents and not is_whole
        if is_document:  # It gets the dropout masks that it would have in its row.
            positions = torch.from_numpy(batch.splice.positions[rows[:, None], columns])
        own_columns = np.where(splice.real, columns, -1)
        keys = None if batch.cache is not None else execution.dropout_keys(rows, splice.mask.shape[1], positions)
        if self._has_image_positions and is_unused(batch.cache):
            forget_images([anatomy.model.base_model])
        elif self._has_image_positions:
            recall_images(anatomy.model, batch.cache)
        inputs = {
            "use_cache": batch.cache is not None,
            **batch.keywords,
            **self._placing(rows, columns, splice, is_whole),
        }
        inputs = {name: arrive(x, self._device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        if isinstance(own_labels := batch.keywords.get("labels"), Tensor):
            # The model's loss would move them itself, even over a link that corrupts data.
            inputs["labels"] = arrive(own_labels, self._assembly.probes.logits_device)
        if batch.cache is not None:
            inputs[anatomy.cache_keyword] = batch.cache
        elif anatomy.rope_limit is not None:
            reset_rope(anatomy.model)
        if batch.past is not None:
            inputs |= self._after_past(batch.past, splice)
        if keep and "logits_to_keep" in anatomy.keywords:
            inputs["logits_to_keep"] = keep
        totals = batch.counts if is_document else None
        before = Frame(execution, None, rows, own_columns, batch.shape[1], row_tokens=totals)
        frame = replace(before, columns=splice.spread(own_columns, -1), dropout=keys, stop=self._stop)
        with before.entered():
            frame, tokens = self._tokens(frame, rows, columns, splice)
        with naming_rows(self._assembly, batch, batch.keywords), frame.entered():
            output: ModelOutput = self._forward(**inputs, **tokens, return_dict=True)
        if batch.past is None:
            return output
        return type(output)(**{name: x for name, x in output.items() if not isinstance(x, StageCache)})

    def _after_past(self, past: Past, splice: Splice) -> dict[str, object]:
        """For rows that are padded on the right, which need no mask."""
        assembly, state, dtype = self._assembly, dict[Entry, Tensor](), self._anatomy.dtype
        for entries, (stage, _) in zip(assembly.probes.entries, assembly.placement.virtual_stages, strict=True):
            for found in past.states(entries, partial(arrive, device=assembly.devices[stage])):
                state |= {entry: in_dtype(entry, x, dtype) for entry, x in found.items()}
        (lines, width), first = splice.mask.shape, assembly.probes.wiring.first_position
        cache = StageCache(past.length, [state] * bool(state), lines)
        inputs: dict[str, object] = {self._anatomy.cache_keyword: cache, "use_cache": True, "attention_mask": None}
        if "position_ids" in self._anatomy.keywords:
            positions = (past.length + np.arange(width)).clip(max=self._batch.longest - 1) + (first or 0)
            inputs["position_ids"] = upload(positions[None], self._device)
        return inputs

    def _tokens(
        self, frame: Frame, rows: np.ndarray, columns: np.ndarray, splice: Splice
    ) -> tuple[Frame, dict[str, Tensor]]:
        batch, anatomy, device = self._batch, self._anatomy, self._device
        if batch.ids is None:
            embeds = arrive(batch.finite_embeds(), device).to(anatomy.dtype)
            if columns.shape != batch.shape:
                embeds = embeds[upload(rows[:, None], device), upload(columns, device)]
            return frame, {"inputs_embeds": embeds if batch.prompt is None else splice.embeds(batch.prompt, embeds)}
        ids = batch.ids[rows[:, None], columns]
        if batch.prompt is None:
            return frame, {"input_ids": upload(ids, device)}
        embeds = splice.embeds(batch.prompt, anatomy.module(anatomy.embedding)(upload(ids, device)))
        spliced = partial(upload, batch.with_last_id(splice.spread(ids, anatomy.filler_id), splice.sources), device)
        return self._assembly.soft_inputs(frame, embeds, spliced, has_pixels(batch.keywords))

    def _placing(self, rows: np.ndarray, columns: np.ndarray, splice: Splice, is_whole: bool) -> dict[str, object]:
        """The attention mask and the positions."""
        batch = self._batch
        mask = batch.mask
        if batch.prompt is not None or not is_whole:
            mask = None if splice.mask.all() and batch.positions is None else torch.from_numpy(splice.mask).long()
        result = {} if mask is None else {"attention_mask": mask}
        for name in (name for name in TOKEN_TYPES if name in batch.keywords and batch.prompt is not None):
            result[name] = torch.from_numpy(splice.spread(read_integers(name, batch.keywords[name], batch.shape), 0))
        if batch.positions is None and self._has_image_positions and has_pixels(batch.keywords):
            return result  # Only the model knows how images move the positions, and it skips padding.
        if batch.positions is not None:
            result["position_ids"] = torch.from_numpy(_given_positions(splice, batch.positions[rows[:, None], columns]))
        elif isinstance(mask, Tensor) and not batch.has_custom_mask and "position_ids" in self._anatomy.keywords:
            was_padded = batch.cache is not None and not mask.all()
            shifts = image_shifts(self._anatomy.model)
            if is_whole and (self._is_left or self._is_too_wide or was_padded or shifts is not None):
                positions = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -splice.mask.shape[1] :]
                if shifts is not None:
                    positions = positions + arrive(shifts, mask.device).repeat_interleave(len(mask) // len(shifts), 0)
                result["position_ids"] = positions
        return result


def _given_positions(splice: Splice, given: np.ndarray) -> np.ndarray:
    """The prompt goes on from the token before it, or from 0, and moves the tokens after it by its length."""
    first = np.take_along_axis(given, splice.real.argmax(1)[:, None], 1)
    after_prompt = given + splice.places - np.arange(given.shape[1])
    others = splice.positions + first * (splice.at > 0)[:, None]
    return np.where(splice.columns >= 0, splice.spread(after_prompt, 0), others)
