"""What `generate` starts from, read and checked before any stage runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.generation import GenerationMode

from shardpipe.compat.pretrained import read_generation_config
from shardpipe.compat.vision import is_for_images
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.generation.step import Inputs
from shardpipe.engine.inputs.batch import Batch, restarts
from shardpipe.engine.inputs.caches import cache_in, held_prompt, note_prompt
from shardpipe.engine.inputs.documents import documents_error
from shardpipe.engine.inputs.reading import read_batch, read_prompt
from shardpipe.engine.jobs.own_forward import check_continued, must_run_apart
from shardpipe.partition.model.anatomy import Anatomy

_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions")


@dataclass(frozen=True)
class Start:
    batch: Batch | None  # None without an input, and with the caller's own cache.
    config: GenerationConfig  # With the call's keywords and the model's defaults in it.
    mode: GenerationMode
    model_inputs: list[str]  # The keywords for the model's forward, but for the tokens and their mask.
    new_tokens: int  # At most.
    has_own_loop: bool  # `custom_generate`, which may call the model on any rows.
    real: np.ndarray | None = None  # [rows, columns]: False at padding. It has the columns of a cache too.
    is_apart: bool = False  # Rows of different lengths cannot share a forward.

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of the config's options that are switched on. Older versions of transformers lack some."""
        return [name for name in names if getattr(self.config, name, None)]

    @property
    def needs_plain_loop(self) -> list[str]:
        """The options that work only if the loop's own inputs and cache reach one forward of the whole model."""
        config = self.config
        return [
            *self.model_inputs,
            *(["custom_generate"] if self.has_own_loop else []),
            *self.among([*_EXTRA_OUTPUTS, "prefill_chunk_size", "token_healing"]),
            *(["cache_implementation"] if config.cache_implementation not in (None, "dynamic") else []),
            *(["guidance_scale"] if config.guidance_scale not in (None, 1) else []),
        ]


@dataclass(frozen=True)
class Generation:
    """A call of `generate`, as it was made."""

    ids: Tensor | None
    prompt: Tensor | nn.Module | None
    prompt_at: int | Tensor | None
    output_device: torch.device | None
    keywords: Inputs


def read_start(
    assembly: Assembly, ids: Tensor | None, prompt: object, prompt_at: object, keywords: Mapping[str, object]
) -> Start:
    anatomy = assembly.anatomy
    config, others = read_generation_config(anatomy.model, keywords)
    embeds, cache = cast(Tensor | None, others.get("inputs_embeds")), cache_in(others)
    tokens = ids if embeds is None else embeds
    mask = others.get("attention_mask")
    mask = _inferred_mask(anatomy, config, ids) if mask is None and embeds is None else mask
    batch = None
    if tokens is not None and cache is None:
        given = {"input_ids" if embeds is None else "inputs_embeds": tokens}
        batch = read_batch(anatomy, **given, attention_mask=mask, prompt_embeds=prompt, prompt_at=prompt_at)
        assembly.check_prompt(batch)
    else:
        _check_without_batch(anatomy, prompt, prompt_at, cache)
    passed = {name for name, value in others.items() if value is not None} - {"attention_mask", "inputs_embeds"}
    model_inputs = sorted(passed & (anatomy.keywords | {"past_key_values", "cache_params", "token_type_ids"}))
    width = 0 if tokens is None else tokens.shape[1]
    mode = config.get_generation_mode(keywords.get("assistant_model"))
    new_tokens, has_own_loop = _new_tokens(anatomy, config, keywords, width), bool(keywords.get("custom_generate"))
    start = Start(batch, config, mode, model_inputs, new_tokens, has_own_loop)
    if config.cache_implementation == "paged":
        raise ValueError('`cache_implementation="paged"` keeps its cache on one device: leave it out.')
    if batch is not None and batch.prompt is not None:
        _check_prompt(anatomy, start, batch, others)
    if tokens is None:
        return start
    real = np.ones(tokens.shape[:2], dtype=bool)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        real = mask.bool().cpu().numpy()
    longest = real.shape[1] + (0 if batch is None else batch.prompt_length) + start.new_tokens - 1
    _check_one_text(others.get("position_ids"), real)
    check_continued(assembly, cache, real, longest, has_cached_columns=mask is not None and real.shape[1] > 1)
    ends_in_padding = bool((real.any(1) & ~real[:, -1]).any())
    is_apart = ends_in_padding or any(must_run_apart(assembly, real, longest, kind) for kind in ("left", "generated"))
    return replace(start, real=real, is_apart=is_apart)


def _check_one_text(positions: object, real: np.ndarray) -> None:
    is_by_column = isinstance(positions, Tensor) and positions.shape in (real.shape, (1, real.shape[1]))
    if is_by_column and restarts(np.broadcast_to(cast(Tensor, positions).cpu().numpy(), real.shape), real).any():
        raise documents_error("`generate` would take the row for one text")


def _inferred_mask(anatomy: Anatomy, config: GenerationConfig, ids: Tensor | None) -> Tensor | None:
    """Given no mask, transformers takes the pad token for padding, unless that token also ends a text."""
    pad, ends = config.pad_token_id, config.eos_token_id
    if pad is None or not isinstance(ids, Tensor) or "attention_mask" not in anatomy.keywords:
        return None
    mask = ids.cpu() != int(pad)
    return None if not mask.any() or (ends is not None and int(pad) in torch.as_tensor(ends)) else mask


def _new_tokens(anatomy: Anatomy, config: GenerationConfig, keywords: Mapping[str, object], width: int) -> int:
    """A `max_length` that someone has set counts the input, and the default one does not."""
    if config.max_new_tokens is not None:
        return config.max_new_tokens
    configs = (keywords.get("generation_config"), anatomy.model.generation_config)
    is_set = keywords.get("max_length") or any(getattr(each, "max_length", None) for each in configs)
    return config.max_length - (width if is_set else 0)


def _check_without_batch(anatomy: Anatomy, prompt: object, prompt_at: object, cache: object) -> None:
    if held_prompt(cache):
        raise ValueError(
            "this cache holds a soft prompt, whose columns `generate` would take for tokens of the input: pass the "
            "whole text again with the prompt and no cache, or continue the cache with `model(...)`."
        )
    if read_prompt(anatomy, prompt) is not None or (prompt_at is not None and torch.as_tensor(prompt_at).any()):
        raise ValueError("to generate with a soft prompt, pass `input_ids`, `prompt_embeds` and no cache of your own.")
    note_prompt(cache, 0)  # It may have held one before it was emptied.


def _check_prompt(anatomy: Anatomy, start: Start, batch: Batch, others: Mapping[str, object]) -> None:
    for row in np.flatnonzero(batch.counts == 0)[:1]:
        raise ValueError(f"row {row} has no token for the prompt to go with: give it one, or leave the row out.")
    if "static" in (start.config.cache_implementation or ""):
        raise ValueError("a static cache has no room for a soft prompt: use the default, dynamic cache.")
    refused = start.among(["token_healing", "assistant_early_exit", "use_mtp", "speculation_type"])
    refused += [name for name in ("guidance_scale", "custom_generate") if name in start.needs_plain_loop]
    for name in refused:
        raise ValueError(f"`{name}` runs the model on other rows, which lack the soft prompt: leave out one of them.")
    images = [name for name in start.model_inputs if is_for_images(anatomy.model, name)]
    if images and (start.config.prefill_chunk_size or batch.ids is None):
        raise ValueError("with images and a soft prompt, pass `input_ids`, and no `prefill_chunk_size`.")
    for name in start.model_inputs:
        value = others[name]
        if isinstance(value, Tensor) and value.ndim > 1 and value.shape[-1] == batch.shape[1] and name not in images:
            given = np.broadcast_to(value.cpu().numpy(), batch.shape) if name == "position_ids" else None
            if given is None or (given != batch.real.cumsum(1) - 1)[batch.real].any():
                raise ValueError(f"`{name}` has no entries for the soft prompt: leave it out.")
    for name in start.among(_EXTRA_OUTPUTS) if start.mode == GenerationMode.ASSISTED_GENERATION else ():
        raise ValueError(f"assisted decoding would cut `{name}` at the wrong columns after a soft prompt: omit it.")
    has_own_rope = batch.longest > (anatomy.rope_limit or batch.longest)
    if start.config.prefill_chunk_size and (batch.embeds is not None or has_own_rope):
        cause = "this model's rotary table changes with a chunk's length" if has_own_rope else "it cuts only ids"
        raise ValueError(f"`prefill_chunk_size` cannot be used here with a soft prompt, as {cause}: leave it out.")
