"""transformers' own `generate` on the direct path, with taps and a soft prompt that it need not know about."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import StaticCache

from shardpipe.engine.causal_lm.batch import read_batch, read_prompt
from shardpipe.engine.causal_lm.direct import real_slots, with_prompt
from shardpipe.engine.causal_lm.runner import LanguageRunner
from shardpipe.engine.runtime.adapters import adapter_objection, is_peft, outer_prompt
from shardpipe.engine.runtime.frames import Call, Frame, upload
from shardpipe.engine.runtime.gates import moved
from shardpipe.engine.runtime.taps import Tap
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.copies import shallow_copy
from shardpipe.partition.rope import reset_rope


def generate(
    runner: LanguageRunner,
    ids: Tensor | None,
    prompt: Any,
    output_device: torch.device | None,
    keywords: dict[str, Any],
) -> Any:
    if objection := adapter_objection(runner.model):
        raise ValueError(f"this model cannot generate step by step, as {objection}: call `model.module.generate`.")
    with runner.turn() as is_nested, torch.no_grad():
        assembly = runner.assembly if is_nested else runner.refresh()
        anatomy, first = assembly.anatomy, runner.devices[0]
        model: Any = shallow_copy(anatomy.model)
        # A PEFT model made after sharding calls us with its own method in this one's place, to add its prompt.
        wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
        if is_peft(wrapper):
            del model.prepare_inputs_for_generation
            prompt = outer_prompt(wrapper, prompt)
        prompt = read_prompt(anatomy, runner.prompt_for(prompt))
        given = keywords.get("inputs_embeds") if ids is None else ids
        if given is not None and all(keywords.get(name) is None for name in ("cache", "past_key_values")):
            inputs = {"inputs_embeds" if ids is None else "input_ids": given}
            read_batch(anatomy, **inputs, attention_mask=keywords.get("attention_mask"), prompt_embeds=prompt)
            reset_rope(anatomy.model)
        elif prompt is not None:
            raise ValueError("to generate after a soft prompt, pass `input_ids` and no cache of your own.")
        device = output_device or (first if given is None else runner.output_device(None, given))
        stand_ins = {stage: assembly.ties.stand_ins(stage) for stage in runner.stages}
        rows, is_tapped = 1 if given is None else len(given), bool(runner.watchers) and not is_nested
        step = _Step(runner, Call(assembly.ties, stand_ins), prompt, device, rows, is_tapped)

        @wraps(anatomy.model.forward)  # `generate` reads the signature.
        def forward(*given_ids: Tensor, **inputs: Any) -> Any:
            if given_ids and prompt is not None:  # Only guidance calls it so, for a second sequence.
                raise ValueError("`guidance_scale` cannot be used with a soft prompt: leave out one of them.")
            return step(inputs | dict(zip(["input_ids"], given_ids, strict=False)))

        # With a static cache it would compile the forward, which cannot be done across devices.
        vars(model).update(forward=forward, get_compiled_call=lambda _: forward, hf_device_map=assembly.device_map)
        keywords = {name: arrive(x, first) if isinstance(x, Tensor) else x for name, x in keywords.items()}
        with runner.explained():
            output = model.generate(None if ids is None else arrive(ids, first), **keywords)
        return moved(output, device)


@dataclass
class _Step:
    """One forward of `generate`."""

    _runner: LanguageRunner
    _call: Call
    _prompt: Tensor | None
    _output_device: torch.device
    _rows: int  # The caller's.
    _is_tapped: bool
    _has_begun: bool = False

    def __call__(self, inputs: dict[str, Any]) -> Any:
        model = self._runner.direct_model
        if self._prompt is None and not self._is_tapped:
            with Frame(self._call).entered():
                return self._returned(model(**inputs), None)
        given = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        count, width = given.shape[:2]
        mask: Any = inputs.get("attention_mask")
        is_plain = isinstance(mask, Tensor) and mask.ndim == 2
        is_static = any(isinstance(x, StaticCache) for x in inputs.values())
        if self._prompt is not None and (is_static or not (is_plain or mask is None)):
            raise ValueError("a soft prompt needs the default, dynamic cache: leave out `cache_implementation`.")
        real = mask.bool().cpu().numpy() if is_plain else np.ones((count, width), dtype=bool)
        rows = np.arange(count) * self._rows // count  # Beams and samples repeat each of the caller's rows.
        columns = np.where(real[:, -width:], np.arange(width), -1)
        ties, device = self._call.ties, self._output_device
        tapping: Any = self._runner.taps(ties, count, device) if self._is_tapped else nullcontext([])
        with tapping as taps:
            call = Call(ties, self._call.stand_ins, taps=taps)
            with Frame(call, None, rows, columns, width).entered():
                added = 0 if self._prompt is None else self._add_prompt(self._prompt, inputs, real)
            columns = np.pad(columns, ((0, 0), (added, 0)), constant_values=-1)
            keep = inputs.get("logits_to_keep") or width
            if self._is_head_tapped(taps):
                inputs.pop("logits_to_keep", None)  # A tap sees all of the caller's columns.
            with Frame(call, None, rows, columns, width).entered():
                return self._returned(model(**inputs), keep)

    def _is_head_tapped(self, taps: list[Tap]) -> bool:
        anatomy = self._runner.assembly.anatomy
        return any(set(anatomy.module(anatomy.head or "").modules()) & set(tap.modules.values()) for tap in taps)

    def _add_prompt(self, prompt: Tensor, inputs: dict[str, Any], real: np.ndarray) -> int:
        """Returns how many columns were added: none once the prompt is in the cache."""
        device, anatomy = self._runner.devices[0], self._runner.assembly.anatomy
        is_cached = self._has_begun and inputs.get(anatomy.cache_keyword) is not None
        self._has_begun = True
        slots = real_slots(real, len(prompt))
        positions = inputs.get("position_ids")  # Without padding there may be no mask to count.
        length = slots.sum(1).max() if positions is None else int(positions.max()) + 1 + len(prompt)
        if length > (anatomy.max_positions or length):
            raise ValueError(
                f"this model's position table has {anatomy.max_positions} positions, and with the prompt's "
                f"{len(prompt)} they are used up: lower `max_new_tokens`, or shorten the input or the prompt."
            )
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = upload(slots.astype(np.int64), device)
        if is_cached:
            if positions is not None:
                inputs["position_ids"] = positions + len(prompt)
            return 0
        ids = inputs.pop("input_ids", None)
        embeds = inputs["inputs_embeds"] if ids is None else anatomy.module(anatomy.embedding)(ids)
        inputs["inputs_embeds"] = with_prompt(prompt, embeds, real.argmax(1))
        if positions is not None:
            inputs["position_ids"] = upload((slots.cumsum(1) - 1).clip(0), device)
        return len(prompt)

    def _returned(self, output: Any, keep: int | None) -> Any:
        """On the first device, where `generate` keeps its ids, and without the prompt's columns."""
        output.logits = arrive(output.logits if keep is None else output.logits[:, -keep:], self._runner.devices[0])
        return output
