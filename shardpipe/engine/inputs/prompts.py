"""Reading what a call puts before or among its rows' tokens: soft prompts, and a prefix."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.compat.vision import has_pixels, is_for_images
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.caches import prompt_first
from shardpipe.engine.inputs.integers import read_by_row, read_integers
from shardpipe.engine.inputs.past import Past
from shardpipe.engine.inputs.splice import Splice
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.anatomy import Anatomy


def read_soft_tokens(
    anatomy: Anatomy, real: np.ndarray, given: object, at: object, index: object, past: Past | None
) -> tuple[Tensor | None, Splice]:
    """`Batch.prompt` and `Batch.splice`."""
    prompt = read_prompt(anatomy, given, has_index=index is not None)
    splice = _read_splice(at, real, given, prompt)
    if prompt is not None and index is not None:
        prompt, splice = prompt.flatten(0, 1), replace(splice, index=_read_index(index, len(real), len(prompt)))
    if past is None or past.last is None:
        return prompt, splice
    if past.last.shape != (1, anatomy.width):
        raise ValueError(f"`prefix` was made for a model {past.last.shape[1]} wide: call this model's `prefill`.")
    tokens = past.last if prompt is None else torch.cat([arrive(past.last, prompt.device), prompt])
    return tokens, replace(splice, length=splice.length + 1, lead=1)


def read_prompt(anatomy: Anatomy, prompt: object, *, has_index: bool = False) -> Tensor | None:
    if prompt is None and has_index:
        raise ValueError("`prompt_index` is set, but there are no prompts to choose from: pass `prompt_embeds` too.")
    if prompt is None:
        return None
    weight = getattr(prompt, "weight", None) if isinstance(prompt, nn.Module) else prompt
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise TypeError(
            "`prompt_embeds` must be a SoftPrompt or a float tensor; for token ids, use `model.embed(ids)`."
        )
    if weight.ndim != 2 + has_index or weight.shape[-1] != anatomy.width:
        raise ValueError(
            f"`prompt_embeds` has shape {tuple(weight.shape)} but must be [length, {anatomy.width}] without a batch "
            f"axis, or [prompts, length, {anatomy.width}] with `prompt_index`: use a prompt made for this model."
        )
    return weight if weight.shape[-2] else None


def _read_index(given: object, rows: int, prompts: int) -> np.ndarray:
    index = read_by_row("prompt_index", given, rows)
    for row in np.flatnonzero((index < 0) | (index >= prompts))[:1]:
        raise ValueError(
            f"`prompt_index` is {index[row]} for row {row}, but `prompt_embeds` holds {prompts} prompts: "
            f"give a number from 0 to {prompts - 1}."
        )
    return index


def _read_splice(at: object, real: np.ndarray, given: object, prompt: Tensor | None) -> Splice:
    """`given` is `prompt_embeds`, and `prompt` what was read from it: None also for a prompt of no tokens."""
    counts, tuned_at = real.sum(1), getattr(getattr(given, "layout", None), "prompt_at", "start")
    if at is None and tuned_at != "start":
        raise ValueError(
            f"this prompt was tuned at {tuned_at!r}, a place that token ids do not show: pass `prompt_at`, the number "
            "of each row's tokens that come before it. `prompt.inputs(tokenizer, texts)` works it out from texts."
        )
    at = 0 if at is None else at
    if isinstance(at, int | np.integer) and not isinstance(at, bool):
        places = np.full(len(real), at, dtype=object)  # Of any size, until it has been checked.
    elif isinstance(at, Tensor) and at.ndim == 0:
        places = read_integers("prompt_at", at.expand(len(real)), counts.shape)
    else:
        places = read_by_row("prompt_at", at, len(real))
    if given is None and places.any():
        raise ValueError("`prompt_at` is set, but there is no prompt to place: pass `prompt_embeds` too.")
    for row in np.flatnonzero((places < 0) | (places > counts))[:1]:
        raise ValueError(
            f"`prompt_at` is {places[row]} for row {row}, which has {counts[row]} tokens: give the number of the "
            f"row's own tokens, padding aside, that come before the prompt, from 0 to {counts[row]}."
        )
    return Splice(real, 0 if prompt is None else prompt.shape[-2], places.astype(np.int64) * (prompt is not None))


def check_past(batch: Batch) -> None:
    refused = {
        "a cache or `use_cache`": batch.uses_cache,
        "images": has_pixels(batch.keywords),
        "a mask that has holes or is not 2-D": batch.has_custom_mask or batch.has_holes,
        "`position_ids` other than the default": batch.positions is not None,
    }
    for name in (name for name, is_given in refused.items() if is_given):
        raise ValueError(f"`prefix` cannot go with {name}: leave that out, or pass the context as part of each row.")


def check_prompt(anatomy: Anatomy, batch: Batch) -> None:
    if batch.cache is not None:
        raise ValueError(
            "a prompt cannot be placed in rows that come with a cache. Pass it to the first call only, with "
            "`use_cache=True`: the cache that is returned holds it."
        )
    if batch.has_custom_mask or batch.has_irregular_positions:
        raise ValueError(
            "a prompt cannot be placed in rows that come with a 4-D mask or packed `position_ids`: "
            "put it into `inputs_embeds` yourself."
        )
    for name, value in batch.keywords.items():
        if isinstance(value, Tensor) and value.shape[:2] == batch.shape and not is_for_images(anatomy.model, name):
            raise ValueError(f"`{name}` has no entries for the prompt: leave it out, or use `inputs_embeds`.")
    if batch.uses_cache:  # A later call works out the prompt's columns from its own mask.
        is_lost = (batch.splice.mask != prompt_first(batch.real, batch.prompt_length)).any(1) | (batch.counts == 0)
        for row in np.flatnonzero(is_lost)[:1]:
            raise ValueError(
                f"row {row} has no token, or a hole in its mask before the prompt, so its cache could not be "
                "continued: give each row a token and pad it at its ends, or leave out `use_cache`."
            )
