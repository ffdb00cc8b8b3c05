"""One forward of `generate` in one process: the model's own, with observers and a soft prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from shardpipe.compat.vision import TOKEN_TYPES
from shardpipe.engine.generation.progress import Progress
from shardpipe.engine.generation.window import Window
from shardpipe.engine.inputs.caches import cache_in, cached_columns, is_unused, note_prompt
from shardpipe.engine.inputs.splice import Splice
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.observer import observing
from shardpipe.engine.runtime.frames import Execution, Frame, upload
from shardpipe.engine.runtime.transfer import arrive

Inputs = dict[str, Any]  # The keywords of a model's forward, as transformers' loop makes them.


def tokens_in(inputs: Inputs) -> Tensor:
    return inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]


@dataclass(frozen=True)
class Forward:
    """What all forwards of one `generate` share."""

    runner: LanguageRunner
    execution: Execution
    prompt: Tensor | None
    row_count: int  # The caller's.
    adapter_names: list[str] | None  # One for each of the caller's rows.
    output_device: torch.device
    progress: Progress
    has_images: bool
    image_positions: np.ndarray | None  # [axes, rows, columns] of the input with its prompt, if images move them.

    def callers_rows(self, count: int) -> np.ndarray:
        """Beams and samples repeat each of the caller's rows."""
        return np.arange(count) * self.row_count // count

    @contextmanager
    def observed(self, count: int) -> Iterator[Execution]:
        """For one step of the loop, on `count` rows."""
        ties, progress = self.execution.ties, self.progress
        with observing(self.runner.model, ties, progress.acting, count, self.output_device) as acts:
            yield replace(self.execution, observers=acts, ended=progress.ended)

    def run(self, frame: Frame, inputs: Inputs) -> ModelOutput:
        """Its logits are on the first device, where the loop keeps its ids."""
        assert frame.rows is not None
        width, asked = tokens_in(inputs).shape[1], inputs.get("logits_to_keep", 0)
        keep = asked if isinstance(asked, Tensor) else slice(-(asked or width * (self.prompt is not None)), None)
        if self._is_head_observed():
            inputs.pop("logits_to_keep", None)  # An observer sees all of the caller's columns.
        elif isinstance(asked, Tensor):
            keep = slice(None)
        elif asked and frame.execution.observers:
            # Given a count, Gemma 4 also drops the other columns from its last blocks.
            inputs["logits_to_keep"] = torch.arange(-min(asked, width), 0, device="cpu")
        if self.adapter_names is not None:
            inputs["adapter_names"] = [self.adapter_names[row] for row in frame.rows]
        with frame.entered():
            output = self.runner.direct_model(**inputs)
        output.logits = arrive(output.logits[:, keep], self.runner.devices[0])
        return output

    def _is_head_observed(self) -> bool:
        anatomy = self.runner.assembly.anatomy
        observed = (module for each in self.progress.acting for module in each.modules(self.runner.model).values())
        return not set(observed).isdisjoint(anatomy.module(anatomy.head or "").modules())


class PlainStep:
    """Without a prompt the inputs of transformers' loop are right as they are."""

    def __init__(self, forward: Forward, real: np.ndarray | None) -> None:
        """`real` is False at the input's padding, which the 4-D mask of a static cache does not show."""
        self._forward, self._real = forward, real

    def __call__(self, inputs: Inputs) -> ModelOutput:
        forward, (count, width), mask = self._forward, tokens_in(inputs).shape[:2], inputs.get("attention_mask")
        rows, columns = forward.callers_rows(count), np.broadcast_to(np.arange(width), (count, width))
        real, self._real = None if self._real is None else self._real[rows], None
        if isinstance(mask, Tensor) and mask.ndim == 2:
            real = mask.bool().cpu().numpy() if forward.progress.observers else None
            if inputs.get("position_ids") is None and self._needs_positions(mask):  # Guidance, or your own loop.
                inputs["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -width:]
        if real is not None and real.shape[1] >= width:
            columns = np.where(real[:, -width:], columns, -1)
        with forward.observed(count) as execution:
            return forward.run(Frame(execution, None, rows, columns, width), inputs)

    def _needs_positions(self, mask: Tensor) -> bool:
        """Without them the model would count padding on the left."""
        assembly = self._forward.runner.assembly
        takes_them = "position_ids" in assembly.anatomy.keywords and not self._forward.has_images
        return takes_them and not mask.all() and assembly.probes.keeps_rows_apart("left")


@dataclass
class SplicedRows:
    """Rows that share their forwards and a cache, with the prompt put in."""

    _forward: Forward
    rows: np.ndarray  # The caller's.
    _splice: Splice
    _ids: np.ndarray | None = None  # Of the input, for a chunk that reads ahead.
    _stop: int = field(default=0, init=False)

    def window(self, inputs: Inputs) -> Window:
        """Where the loop has got to. Execution it once for each forward."""
        width, cache, length = tokens_in(inputs).shape[1], cache_in(inputs), self._splice.length
        if width > self._splice.real.shape[1] and is_unused(cache):
            self._stop = 0  # The loop sends whole rows again.
        elif self._stop and (held := cached_columns(cache)):
            self._stop = held - length  # Assisted decoding takes rejected tokens out of the cache.
        window = Window(self._splice, self._stop, self._stop + width)
        window.check_positions(self._forward.runner.assembly.anatomy)
        self._stop = window.stop
        return window

    def run(self, window: Window, before: Frame, after: Frame, inputs: Inputs) -> ModelOutput:
        """The frames hold before and after the prompt is put in."""
        prompt, runner = self._forward.prompt, self._forward.runner
        anatomy, device = runner.assembly.anatomy, runner.devices[0]
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = upload(window.mask.astype(np.int64), device)
        if (positions := inputs.get("position_ids")) is not None:
            first = self._forward.image_positions
            own = window.positions if first is None else window.moved(first[:, self.rows], len(positions))
            inputs["position_ids"] = upload(own, device)
        for name in (name for name in TOKEN_TYPES if inputs.get(name) is not None):
            inputs[name] = window.types(inputs[name])
        if prompt is not None and window.holds_input:
            ids = inputs.pop("input_ids", None)
            if self._ids is not None and window.start + window.width > window.stop:
                ids = upload(self._ids[:, window.start : window.start + window.width], device)
            with before.entered():
                embeds = inputs["inputs_embeds"] if ids is None else anatomy.module(anatomy.embedding)(ids)
            spliced_ids = partial(window.ids, ids, anatomy.filler_id)
            embeds = window.embeds(prompt, embeds)
            after, tokens = runner.assembly.soft_inputs(after, embeds, spliced_ids, self._forward.has_images)
            inputs |= tokens
        output = self._forward.run(after, inputs)
        note_prompt(cache_in(output), self._splice.length)
        return output


class PromptedStep:
    """All rows in one forward."""

    def __init__(self, forward: Forward, splice: Splice, ids: np.ndarray | None) -> None:
        self._forward, self._splice, self._ids = forward, splice, ids
        self._rows: SplicedRows | None = None

    def __call__(self, inputs: Inputs) -> ModelOutput:
        rows = self._forward.callers_rows(len(tokens_in(inputs)))
        if self._rows is None:
            splice = Splice(self._splice.real[rows], self._splice.length, self._splice.at[rows])
            self._rows = SplicedRows(self._forward, rows, splice, None if self._ids is None else self._ids[rows])
        window = self._rows.window(inputs)
        with self._forward.observed(len(rows)) as execution:
            before, after = (
                Frame(execution, None, rows, x, window.width) for x in (window.token_columns, window.columns)
            )
            return self._rows.run(window, before, after, inputs)
