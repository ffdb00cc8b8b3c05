"""One call's arguments, read to the host once and checked before any stage runs."""

import difflib
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.utils import TransformersKwargs

from shardpipe.compat.transforms import outside_transforms, untransformed
from shardpipe.compat.vision import TOKEN_TYPES, image_token, is_about_images, is_for_images
from shardpipe.engine.inputs.batch import IGNORED, Batch, previous_real
from shardpipe.engine.inputs.caches import after_cache, prompt_first
from shardpipe.engine.inputs.splice import Splice
from shardpipe.partition.model.anatomy import CACHE_NAMES, EXTRA_OUTPUTS, Anatomy, extra_outputs

_Given = TypeVar("_Given")
_ARRAYS = ("input_ids", "attention_mask", "inputs_embeds", "position_ids", "labels", *TOKEN_TYPES)
_STEP_KEYWORDS = ("loss_fn", "groups", "grad_scaler")
_OWN_KEYWORDS = ("prompt_embeds", "prompt_at", "return_logits", "micro_batch_size", "row_seeds", *_STEP_KEYWORDS)
_ALWAYS_KNOWN = {"use_cache", "return_dict", "past_key_values", *TransformersKwargs.__annotations__}


def read_batch(
    anatomy: Anatomy,
    *,
    input_ids: object = None,
    attention_mask: object = None,
    inputs_embeds: object = None,
    position_ids: object = None,
    labels: object = None,
    prompt_embeds: object = None,
    prompt_at: object = None,
    logits_to_keep: object = 0,
    labels_are_shifted: object = False,
    **hf_kwargs: object,
) -> Batch:
    keywords = _read_keywords(anatomy, hf_kwargs)
    cache = next((keywords.pop(name) for name in CACHE_NAMES if name in keywords), None)
    prompt = read_prompt(anatomy, prompt_embeds)
    shape = _read_shape(anatomy, input_ids, inputs_embeds)
    real = _read_mask(attention_mask, shape, cache)
    splice = read_splice(prompt_at, real, prompt_embeds, prompt)
    ids = (
        None
        if input_ids is None
        else _read_ids("input_ids", read_integers("input_ids", input_ids, shape), real, anatomy.vocab_size)
    )
    positions = None if position_ids is None else read_integers("position_ids", position_ids, shape, broadcast=True)
    if prompt is not None and positions is not None and (positions == real.cumsum(1) - 1)[real].all():
        positions = None
    if cache is not None:
        attention_mask, positions = after_cache(cache, attention_mask, positions, shape[1])
    targets = firsts = None
    if labels is not None:
        targets = read_integers("labels", labels, shape)
        follows_prompt = (splice.at == 0)[:, None] & (prompt is not None)
        firsts = np.where(real[:, 0], targets[:, 0], IGNORED)
        is_predicted = real & ((previous_real(real) >= 0) | follows_prompt | bool(labels_are_shifted))
        targets = np.where(is_predicted, targets, IGNORED)
        head = anatomy.module(anatomy.head or anatomy.embedding)
        _read_ids("labels", targets, targets != IGNORED, getattr(head, "out_features", anatomy.vocab_size))
    kept = _read_kept(logits_to_keep, shape[1])
    embeds = inputs_embeds if isinstance(inputs_embeds, Tensor) else None
    batch = Batch(ids, embeds, prompt, splice, attention_mask, real, positions, targets, kept, keywords, cache)
    count = logits_to_keep if isinstance(logits_to_keep, int) else 0
    batch = replace(batch, kept_count=count, labels_are_shifted=bool(labels_are_shifted), first_labels=firsts)
    if prompt is not None:
        _check_prompt(anatomy, batch)
    _check_positions(anatomy, batch)
    return batch


def _read_keywords(anatomy: Anatomy, given: dict[str, object]) -> dict[str, object]:
    """Those that ask for something. transformers would swallow a misspelt one."""
    known = anatomy.keywords | _ALWAYS_KNOWN | set(TOKEN_TYPES if image_token(anatomy.model) is not None else ())
    for name in given.keys() - known:
        if name in _STEP_KEYWORDS:
            raise TypeError(f"`{name}` is an argument of `forward_backward`, and not of this call.")
        near = "".join(
            f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, [*known, *_OWN_KEYWORDS], 1)
        )
        if any(map(is_about_images, given.keys() - known)) and image_token(anatomy.model) is None:
            near = " If its checkpoint has a vision tower, load it with `vision=True`."
        raise TypeError(f"`{name}` is not an argument of this call or of {type(anatomy.model).__name__}.{near}")
    defaults = dict.fromkeys(extra_outputs(anatomy.model), True)
    keywords = defaults | {name: value for name, value in given.items() if value is not None}
    is_idle = {name for name in (*EXTRA_OUTPUTS, "use_cache") if keywords.get(name) is False and name not in defaults}
    return {name: value for name, value in keywords.items() if name not in is_idle}


def read_prompt(anatomy: Anatomy, prompt: object) -> Tensor | None:
    if prompt is None:
        return None
    weight = getattr(prompt, "weight", None) if isinstance(prompt, nn.Module) else prompt
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise TypeError(
            "`prompt_embeds` must be a SoftPrompt or a float tensor; for token ids, use `model.embed(ids)`."
        )
    if weight.ndim != 2 or weight.shape[1] != anatomy.width:
        raise ValueError(
            f"`prompt_embeds` has shape {tuple(weight.shape)} but must be [length, {anatomy.width}], the width of "
            "this model's embeddings: use a prompt made for this model, without a batch axis."
        )
    return weight if len(weight) else None


def read_splice(at: object, real: np.ndarray, given: object, prompt: Tensor | None) -> Splice:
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
    return Splice(real, 0 if prompt is None else len(prompt), places.astype(np.int64) * (prompt is not None))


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


def _read_shape(anatomy: Anatomy, ids: object, embeds: object) -> tuple[int, int]:
    if (ids is None) == (embeds is None):
        raise ValueError("pass exactly one of `input_ids` and `inputs_embeds`.")
    name, given = ("input_ids", ids) if embeds is None else ("inputs_embeds", embeds)
    if not isinstance(given, Tensor):
        raise TypeError(f'`{name}` is a {type(given).__name__}: pass a tensor, as from return_tensors="pt".')
    last_axis = () if embeds is None else (anatomy.width,)
    if given.ndim < 2 or given.shape[2:] != last_axis or 0 in given.shape:
        wanted = ", ".join(["rows", "tokens", *map(str, last_axis)])
        raise ValueError(f"`{name}` has shape {tuple(given.shape)} but must be [{wanted}], and not empty.")
    return given.shape[0], given.shape[1]


def read_integers(name: str, given: object, shape: tuple[int, ...], *, broadcast: bool = False) -> np.ndarray:
    if not isinstance(given, Tensor) or given.is_floating_point() or given.dtype == torch.bool:
        found = given.dtype if isinstance(given, Tensor) else type(given).__name__
        raise TypeError(f"`{name}` must be a tensor of integers, not {found}.")
    if given.shape != shape and not (broadcast and given.shape == (1, *shape[1:])):
        raise ValueError(f"`{name}` has shape {tuple(given.shape)} but must have the inputs' shape, {shape}.")
    return np.broadcast_to(_on_host(name, given), shape).astype(np.int64)


def as_tensors(inputs: dict[str, _Given]) -> dict[str, _Given]:
    """The same arguments, with tensors for NumPy arrays and nested lists, as a tokenizer gives them."""
    result = dict(inputs)
    for name in (name for name in inputs if name in _ARRAYS or _is_image_array(name, inputs[name])):
        if isinstance(inputs[name], np.ndarray | list | tuple):
            try:
                result[name] = cast(_Given, torch.from_numpy(np.array(inputs[name])))
            except (TypeError, ValueError) as error:
                raise ValueError(f"`{name}` must hold numbers, in rows of one length: pad them ({error})") from error
    return result


def _is_image_array(name: str, value: object) -> bool:
    """Lists stay as they are: some models take a list of images that differ in size."""
    return is_about_images(name) and isinstance(value, np.ndarray)


def _on_host(name: str, x: Tensor) -> np.ndarray:
    with outside_transforms():
        return untransformed(x, name).detach().cpu().numpy()


def _read_mask(mask: object, shape: tuple[int, int], cache: Cache | None) -> np.ndarray:
    if isinstance(mask, list | np.ndarray) or (isinstance(mask, Tensor) and mask.ndim < 2):
        raise ValueError(f"`attention_mask` must be a tensor with the inputs' shape, {shape}.")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return np.ones(shape, dtype=bool)
    own = mask.detach() if cache is None else mask[:, -shape[1] :]
    if own.shape != shape:
        raise ValueError(
            f"`attention_mask` has shape {tuple(mask.shape)} but must have the inputs' shape, {shape}, "
            "without columns for the prompt."
        )
    values = _on_host("attention_mask", own.float())
    if not ((values == 0) | (values == 1)).all():
        raise ValueError("`attention_mask` must hold 1 at tokens and 0 at padding, and nothing else.")
    if not values.any():
        raise ValueError("`attention_mask` is 0 everywhere: the batch has no token.")
    return values == 1


def _read_ids(name: str, ids: np.ndarray, used: np.ndarray, size: int) -> np.ndarray:
    is_outside = (ids < 0) | (ids >= size)
    for row, column in np.argwhere(is_outside & used)[:1]:
        remedy = f"use {IGNORED} to ignore a label" if name == "labels" else "use this model's tokenizer"
        raise ValueError(
            f"`{name}` has {ids[row, column]} in row {row}, column {column}, outside the vocabulary "
            f"(0 to {size - 1}): {remedy}, or call `resize_token_embeddings` after adding tokens."
        )
    return np.where(is_outside, 0, ids)


def _read_kept(keep: object, width: int) -> np.ndarray:
    if isinstance(keep, Tensor) and keep.ndim != 1:
        raise ValueError(
            f"`logits_to_keep` has shape {tuple(keep.shape)}, but all rows keep the same columns: give an int or a 1-D "
            "tensor. For other columns in each row, keep all that any row needs, and pick each row's from the logits."
        )
    if isinstance(keep, Tensor):
        columns = read_integers("logits_to_keep", keep, (keep.numel(),))
        if len(columns) and -width <= columns.min() and columns.max() < width:
            return columns % width
    elif isinstance(keep, int) and keep >= 0:
        return np.arange(width)[-keep:]
    raise ValueError(
        f"`logits_to_keep` is {keep!r}: give a count of last columns, or a tensor of columns below {width}."
    )


def check_kept_tokens(batch: Batch) -> None:
    """A `loss_fn` would take the zeros at padding for the logits of a short row's last tokens."""
    if batch.kept_count > 1:
        for row in np.flatnonzero((batch.counts > 0) & ~batch.real[:, batch.kept].any(1))[:1]:
            raise ValueError(
                f"row {row} has only padding in the last {batch.kept_count} columns, which `logits_to_keep` gives to "
                "`loss_fn`: pad on the left, or name the columns with a tensor."
            )


def _check_positions(anatomy: Anatomy, batch: Batch) -> None:
    if batch.positions is not None and batch.positions[batch.real].min() < 0:
        raise ValueError("`position_ids` has a negative number at a real token: positions start at 0.")
    if anatomy.max_positions is not None and batch.longest > anatomy.max_positions:
        prompt = f", the prompt's {batch.prompt_length} included" if batch.prompt_length else ""
        raise ValueError(
            f"a row needs {batch.longest} positions{prompt}, but this model's position table has "
            f"{anatomy.max_positions}: shorten the row{' or the prompt' if prompt else ''}."
        )


def _check_prompt(anatomy: Anatomy, batch: Batch) -> None:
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
