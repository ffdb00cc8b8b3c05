"""What `generate` starts from, read and checked before any stage runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.generation import GenerationMode

from shardpipe.compat.pretrained import read_generation_config
from shardpipe.compat.vision import PIXELS, is_for_images
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Call
from shardpipe.engine.inputs.batch import Batch, restarts
from shardpipe.engine.inputs.caches import cache_in, held_prompt, note_prompt
from shardpipe.engine.inputs.documents import documents_error
from shardpipe.engine.inputs.integers import read_by_row
from shardpipe.engine.inputs.past import Past
from shardpipe.engine.inputs.prompts import read_prompt
from shardpipe.engine.inputs.reading import read_batch
from shardpipe.engine.jobs.own_forward import check_continued
from shardpipe.partition.model.anatomy import CACHE_NAMES, Anatomy

Inputs = dict[str, Any]  # The keywords of `generate` or of a model's forward, as transformers' loop takes them.
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions")
_ONE_TOKEN_A_STEP = ("greedy_search", "sample", "beam_search", "beam_sample")


@dataclass(frozen=True)
class Generation:
    """A call of `generate`, as it was made."""

    ids: Tensor | None
    prompt: Tensor | nn.Module | None
    row_seeds: Tensor | None
    call: Call  # With the model's settings, and the inputs that are not for transformers.
    keywords: Inputs


@dataclass(frozen=True)
class Start:
    inputs: Inputs  # For a call on the contexts, but for the prompt.
    tokens: Tensor | None  # The ids or the embeddings.
    id_width: int  # The loop's ids have no columns for `inputs_embeds`, unless ids are given too.
    batch: Batch | None  # None without an input, and with the caller's own cache.
    real: np.ndarray | None  # [rows, columns]: False at padding. It has the columns of a cache too.
    config: GenerationConfig  # With the call's keywords and the model's defaults in it.
    mode: GenerationMode
    model_inputs: list[str]  # The keywords for the model's forward, but for the tokens and their mask.
    new_tokens: int  # At most.
    has_own_loop: bool  # `custom_generate`, which may call the model on any rows.
    seeds: np.ndarray | None = None  # [rows]

    @property
    def row_count(self) -> int:
        return 1 if self.tokens is None else len(self.tokens)

    @property
    def width(self) -> int:
        return 0 if self.tokens is None else self.tokens.shape[1]

    @property
    def prefix_ids(self) -> Sequence[int]:
        return () if self.batch is None or self.batch.past is None else self.batch.past.ids

    @property
    def longest(self) -> int:
        """The columns that the last step will see."""
        prompt_length = 0 if self.batch is None else self.batch.prompt_length + self.batch.past_length
        return (0 if self.real is None else self.real.shape[1]) + prompt_length + self.new_tokens - 1

    @property
    def settings(self) -> dict[str, object]:
        """What must be the same on every rank, beside the rows."""
        config = self.config
        ends = self.new_tokens, config.eos_token_id, config.pad_token_id
        way = self.mode.value, config.num_beams, config.num_return_sequences, config.use_cache
        return {"when to stop": ends, "the way of decoding": way, "`row_seeds`": self.seeds}

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of the config's options that are switched on. Older versions of transformers lack some."""
        return [name for name in names if getattr(self.config, name, None)]

    @property
    def needs_plain_loop(self) -> list[str]:
        """The options that work only if the loop's own inputs and cache reach one forward of the whole model."""
        config = self.config
        names = [
            *self.model_inputs,
            *(["custom_generate"] if self.has_own_loop else []),
            *self.among([*_EXTRA_OUTPUTS, "prefill_chunk_size", "token_healing"]),
            *(["cache_implementation"] if config.cache_implementation not in (None, "dynamic") else []),
            *(["guidance_scale"] if config.guidance_scale not in (None, 1) else []),
        ]
        modes = [] if self.mode in _ONE_TOKEN_A_STEP else [self.mode.value.replace("_", " ")]
        names.sort(key=lambda name: name != PIXELS)  # It says more than the inputs that come with it.
        return [*(f"`{name}`" for name in names), *modes]


def read_start(assembly: Assembly, asked: Generation, prompt: object, past: Past | None = None) -> Start:
    """`prompt` and `past` are the caller's, or a PEFT model's own."""
    anatomy, keywords = assembly.anatomy, asked.keywords
    config, others = read_generation_config(anatomy.model, keywords)
    embeds, cache = cast(Tensor | None, others.get("inputs_embeds")), cache_in(others)
    tokens, mask = asked.ids if embeds is None else embeds, others.get("attention_mask")
    mask = _inferred_mask(anatomy, config, asked.ids) if mask is None and embeds is None else mask
    inputs = {**asked.call.inputs, "input_ids" if embeds is None else "inputs_embeds": tokens, "attention_mask": mask}
    batch = real = None
    if tokens is not None and cache is None:
        batch = read_batch(anatomy, **inputs | {"prefix": past}, prompt_embeds=prompt)
        assembly.check_prompt(batch)
    else:
        found = read_prompt(anatomy, prompt, has_index=inputs.get("prompt_index") is not None)
        _check_without_batch(found, inputs.get("prompt_at"), cache)
    if tokens is not None:
        is_plain = isinstance(mask, Tensor) and mask.ndim == 2
        real = cast(Tensor, mask).bool().cpu().numpy() if is_plain else np.ones(tokens.shape[:2], dtype=bool)
    passed = {name for name, value in others.items() if value is not None} - {"attention_mask", "inputs_embeds"}
    model_inputs = sorted(passed & (anatomy.keywords | {*CACHE_NAMES, "token_type_ids", "adapter_names"}))
    mode = config.get_generation_mode(keywords.get("assistant_model"))
    new_tokens = _new_tokens(anatomy, config, keywords, 0 if tokens is None else tokens.shape[1])
    has_own_loop = bool(keywords.get("custom_generate"))
    start = Start(
        inputs,
        tokens,
        0 if asked.ids is None else asked.ids.shape[1],
        batch,
        real,
        config,
        mode,
        model_inputs,
        new_tokens,
        has_own_loop,
    )
    if config.cache_implementation == "paged":
        raise ValueError('`cache_implementation="paged"` keeps its cache on one device: leave it out.')
    if past is not None and (batch is None or start.needs_plain_loop):
        cause = next(iter(start.needs_plain_loop), "a call without an input")
        raise ValueError(f"a prefix cannot go with {cause} in `generate`: pass the context as part of each row.")
    if batch is not None and batch.prompt is not None:
        _check_prompt(anatomy, start, batch, others)
    if real is not None:
        _check_one_text(others.get("position_ids"), real)
        check_continued(assembly, cache, real, start.longest, has_cached_columns=mask is not None and real.shape[1] > 1)
    return start if asked.row_seeds is None else replace(start, seeds=_read_seeds(assembly, start, asked.row_seeds))


def _read_seeds(assembly: Assembly, start: Start, given: Tensor) -> np.ndarray:
    if start.has_own_loop or start.mode not in _ONE_TOKEN_A_STEP:
        raise ValueError("`row_seeds` cannot reach the draws of assisted decoding or `custom_generate`: leave it out.")
    found = assembly.train_mode([module.training for module in assembly.anatomy.model.modules()])
    if found.dropout or found.draws_more:
        raise ValueError("`row_seeds` decides the samples alone, and dropout is active: call `model.eval()` first.")
    return read_by_row("row_seeds", given, start.row_count)


def check_positions(anatomy: Anatomy, longest: int, batch: Batch) -> None:
    """Before a step that needs so many."""
    limit, length = anatomy.max_positions, batch.prompt_length
    if limit is not None and longest > limit:
        prompt, shorter = (f"with the prompt's {length} ", " or the prompt") if length else ("", "")
        raise ValueError(
            f"this model's position table has {limit} positions, and {prompt}they are used up: "
            f"lower `max_new_tokens`, or shorten the input{shorter}."
        )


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


def _check_without_batch(prompt: object, prompt_at: object, cache: object) -> None:
    if held_prompt(cache):
        raise ValueError(
            "this cache holds a soft prompt, whose columns `generate` would take for tokens of the input: pass the "
            "whole text again with the prompt and no cache, or continue the cache with `model(...)`."
        )
    if prompt is not None or (prompt_at is not None and torch.as_tensor(prompt_at).any()):
        raise ValueError("to generate with a soft prompt, pass `input_ids`, `prompt_embeds` and no cache of your own.")
    note_prompt(cache, 0)  # It may have held one before it was emptied.


def _check_prompt(anatomy: Anatomy, start: Start, batch: Batch, others: Mapping[str, object]) -> None:
    for row in np.flatnonzero(batch.counts == 0)[:1]:
        raise ValueError(f"row {row} has no token for the prompt to go with: give it one, or leave the row out.")
    if "static" in (start.config.cache_implementation or ""):
        raise ValueError("a static cache has no room for a soft prompt: use the default, dynamic cache.")
    refused = start.among(["token_healing", "assistant_early_exit", "use_mtp", "speculation_type"])
    refused += [name for name in ("guidance_scale", "custom_generate") if f"`{name}`" in start.needs_plain_loop]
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
