"""One call's arguments, read to the host once and checked before any stage runs."""

import difflib
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.utils import TransformersKwargs

from shardpipe.compat.vision import TOKEN_TYPES, image_token, is_about_images
from shardpipe.engine.inputs.batch import IGNORED, Batch, previous_real
from shardpipe.engine.inputs.caches import after_cache
from shardpipe.engine.inputs.integers import on_host, read_integers
from shardpipe.engine.inputs.past import Past
from shardpipe.engine.inputs.prompts import check_past, check_prompt, read_soft_tokens
from shardpipe.partition.model.anatomy import CACHE_NAMES, EXTRA_OUTPUTS, Anatomy, extra_outputs

_Given = TypeVar("_Given")
_ARRAYS = ("input_ids", "attention_mask", "inputs_embeds", "position_ids", "labels", *TOKEN_TYPES)
_STEP_KEYWORDS = ("loss_fn", "groups", "grad_scaler")
_PLACING_KEYWORDS = ("prompt_embeds", "prompt_at", "prompt_index", "prefix")
_OWN_KEYWORDS = (*_PLACING_KEYWORDS, "return_logits", "micro_batch_size", "row_seeds", *_STEP_KEYWORDS)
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
    prompt_index: object = None,
    prefix: object = None,
    logits_to_keep: object = 0,
    labels_are_shifted: object = False,
    **hf_kwargs: object,
) -> Batch:
    assert prefix is None or isinstance(prefix, Past)  # The runner has read the caller's.
    keywords = _read_keywords(anatomy, hf_kwargs)
    cache = next((keywords.pop(name) for name in CACHE_NAMES if name in keywords), None)
    shape = _read_shape(anatomy, input_ids, inputs_embeds)
    real = _read_mask(attention_mask, shape, cache)
    prompt, splice = read_soft_tokens(anatomy, real, prompt_embeds, prompt_at, prompt_index, prefix)
    ids = (
        None
        if input_ids is None
        else _read_ids("input_ids", read_integers("input_ids", input_ids, shape), real, anatomy.vocab_size)
    )
    positions = None if position_ids is None else read_integers("position_ids", position_ids, shape, broadcast=True)
    if (
        (prompt is not None or prefix is not None)
        and positions is not None
        and (positions == real.cumsum(1) - 1)[real].all()
    ):
        positions = None
    if cache is not None:
        attention_mask, positions = after_cache(cache, attention_mask, positions, shape[1])
    targets = firsts = None
    if labels is not None:
        targets = read_integers("labels", labels, shape)
        firsts = np.where(real[:, 0], targets[:, 0], IGNORED)
        is_predicted = real & ((previous_real(real) >= 0) | splice.follow_soft_tokens | bool(labels_are_shifted))
        targets = np.where(is_predicted, targets, IGNORED)
        head = anatomy.module(anatomy.head or anatomy.embedding)
        _read_ids("labels", targets, targets != IGNORED, getattr(head, "out_features", anatomy.vocab_size))
    kept = _read_kept(logits_to_keep, *shape)
    embeds = inputs_embeds if isinstance(inputs_embeds, Tensor) else None
    batch = Batch(ids, embeds, prompt, splice, attention_mask, real, positions, targets, kept, keywords, cache)
    count = logits_to_keep if isinstance(logits_to_keep, int) else 0
    batch = replace(
        batch, kept_count=count, labels_are_shifted=bool(labels_are_shifted), first_labels=firsts, past=prefix
    )
    if prefix is not None:
        check_past(batch)
    if prompt is not None:
        check_prompt(anatomy, batch)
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
    values = on_host("attention_mask", own.float())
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


def _read_kept(keep: object, rows: int, width: int) -> np.ndarray:
    if isinstance(keep, Tensor) and keep.ndim != 1 and keep.shape[:-1] != (rows,):
        raise ValueError(
            f"`logits_to_keep` has shape {tuple(keep.shape)}: give an int, a 1-D tensor of columns for all rows, "
            f"or [{rows}, k] with each row's own."
        )
    if isinstance(keep, Tensor):
        columns = read_integers("logits_to_keep", keep, tuple(keep.shape))
        if columns.size and -width <= columns.min() and columns.max() < width:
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
        added, name = batch.prompt_length + batch.past_length, "prompt" if batch.past is None else "prefix"
        prompt = f", the {name}'s {added} included" if added else ""
        raise ValueError(
            f"a row needs {batch.longest} positions{prompt}, but this model's position table has "
            f"{anatomy.max_positions}: shorten the row{f' or the {name}' if added else ''}."
        )
