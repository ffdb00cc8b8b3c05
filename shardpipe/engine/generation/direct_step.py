"""`generate` on the direct path: the model's own forward and cache, with observers and a soft prompt."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from shardpipe.compat.peft_models import is_peft
from shardpipe.compat.vision import TOKEN_TYPES, has_image_positions, has_pixels, image_positions
from shardpipe.engine.generation.progress import Progress
from shardpipe.engine.generation.start import Inputs, Start, check_positions
from shardpipe.engine.generation.window import Window
from shardpipe.engine.inputs.caches import cache_in, cached_columns, is_unused, note_prompt
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.observer import observing
from shardpipe.engine.runtime.frames import Execution, Frame, upload
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.anatomy import Anatomy


class DirectStep:
    """Is given what the model's `prepare_inputs_for_generation` makes. Its logits are on the first device."""

    def __init__(
        self, runner: LanguageRunner, start: Start, keywords: Inputs, progress: Progress, shifts: np.ndarray | None
    ) -> None:
        """`shifts` is how many columns each row was moved to the right, to bring its padding to the left."""
        assembly, batch = runner.assembly, start.batch
        self._runner, self._start, self._progress, self._shifts = runner, start, progress, shifts
        self._execution = Execution(assembly.ties, {stage: assembly.ties.weights_of(stage) for stage in runner.stages})
        self._prompt, self._has_images = None if batch is None else batch.prompt, has_pixels(start.model_inputs)
        self._adapter_names = _take_adapter_names(runner, keywords, start.row_count)
        self._image_positions = _image_positions(assembly.anatomy, start, keywords)
        self._stop = 0  # How many of the caller's columns the loop has sent.

    def __call__(self, inputs: Inputs) -> ModelOutput:
        runner, progress, (count, width) = self._runner, self._progress, _tokens_in(inputs).shape[:2]
        loop = progress.loop(count, self._advance(inputs, width))
        progress.count(count * width, count * width)
        with observing(runner.model, self._execution.ties, progress.acting, count, progress.output_device) as acts:
            frame = Frame(
                replace(self._execution, observers=acts, loop=loop), rows=np.arange(count), caller_width=width
            )
            place = self._as_given if self._prompt is None else self._with_prompt
            output = self._run(place(frame, loop.callers_rows, loop.first_column, inputs), loop.callers_rows, inputs)
        if self._prompt is not None and self._start.batch is not None:
            note_prompt(cache_in(output), self._start.batch.prompt_length)
        return output

    def _advance(self, inputs: Inputs, width: int) -> int:
        """The caller's column at which this forward starts."""
        cache, start, batch = cache_in(inputs), self._stop, self._start.batch
        if self._progress.is_aside:
            return self._start.width
        if width > self._start.width and is_unused(cache):
            start = 0  # The loop sends whole rows again.
        elif (start or batch is None) and (held := cached_columns(cache)):
            start = held - (0 if batch is None else batch.prompt_length)  # Assisted decoding takes tokens out again.
        self._stop = start + width
        return start

    def _in_columns(self, frame: Frame, rows: np.ndarray, start: int, columns: np.ndarray, width: int) -> Frame:
        if self._shifts is not None and not start:
            is_input = (columns >= 0) & (columns < self._start.width)
            columns = np.where(is_input, columns - self._shifts[rows, None], columns)
        return replace(frame, columns=columns, caller_width=width)

    def _as_given(self, frame: Frame, rows: np.ndarray, start: int, inputs: Inputs) -> Frame:
        width, mask, real = frame.caller_width, inputs.get("attention_mask"), None
        if isinstance(mask, Tensor) and mask.ndim == 2:
            real = mask.bool().cpu().numpy() if self._progress.observers else None
            if inputs.get("position_ids") is None and self._needs_positions(mask):  # Guidance, or your own loop.
                inputs["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -width:]
        elif not start and self._start.real is not None and not self._start.has_own_loop:
            real = self._start.real[rows]  # The 4-D mask of a static cache does not show the padding.
        columns = np.broadcast_to(np.arange(width), (len(rows), width))
        if real is not None and real.shape[1] >= width:
            columns = np.where(real[:, -width:], columns, -1)
        return self._in_columns(frame, rows, start, columns, width)

    def _needs_positions(self, mask: Tensor) -> bool:
        """Without them the model would count padding on the left."""
        assembly = self._runner.assembly
        takes_them = "position_ids" in assembly.anatomy.keywords and not self._has_images
        return takes_them and not mask.all() and assembly.probes.keeps_rows_apart("left")

    def _with_prompt(self, frame: Frame, rows: np.ndarray, start: int, inputs: Inputs) -> Frame:
        assembly, batch = self._runner.assembly, self._start.batch
        assert batch is not None
        anatomy, device, splice = assembly.anatomy, assembly.devices[0], batch.splice
        window = Window(splice.of_rows(rows), start, self._stop)
        check_positions(anatomy, int(window.positions.max()) + 1, batch)
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = upload(window.mask.astype(np.int64), device)
        if (positions := inputs.get("position_ids")) is not None:
            first = self._image_positions
            own = window.positions if first is None else window.moved(first[:, rows], len(positions))
            inputs["position_ids"] = upload(own, device)
        for name in (name for name in TOKEN_TYPES if inputs.get(name) is not None):
            inputs[name] = window.types(inputs[name])
        before, after = (
            self._in_columns(frame, rows, start, x, window.width) for x in (window.token_columns, window.columns)
        )
        if window.holds_input:
            ids = inputs.pop("input_ids", None)
            if batch.ids is not None and start + window.width > window.stop:  # A chunk that reads ahead.
                ids = upload(batch.ids[rows, start : start + window.width], device)
            with before.entered():
                embeds = inputs["inputs_embeds"] if ids is None else anatomy.module(anatomy.embedding)(ids)
            spliced_ids = partial(window.ids, ids, anatomy.filler_id)
            after, tokens = assembly.soft_inputs(
                after, window.embeds(self._prompt, embeds), spliced_ids, self._has_images
            )
            inputs |= tokens
        return after

    def _run(self, frame: Frame, rows: np.ndarray, inputs: Inputs) -> ModelOutput:
        width, asked = _tokens_in(inputs).shape[1], inputs.get("logits_to_keep", 0)
        keep = asked if isinstance(asked, Tensor) else slice(-(asked or width * (self._prompt is not None)), None)
        if self._is_head_observed():
            inputs.pop("logits_to_keep", None)  # An observer sees all of the caller's columns.
        elif isinstance(asked, Tensor):
            keep = slice(None)
        elif asked and frame.execution.observers:
            # Given a count, Gemma 4 also drops the other columns from its last blocks.
            inputs["logits_to_keep"] = torch.arange(-min(asked, width), 0, device="cpu")
        if self._adapter_names is not None:
            inputs["adapter_names"] = [self._adapter_names[row] for row in rows]
        with frame.entered():
            output = self._runner.direct_model(**inputs)
        output.logits = arrive(output.logits[:, keep], self._runner.devices[0])
        return output

    def _is_head_observed(self) -> bool:
        anatomy = self._runner.assembly.anatomy
        observed = (module for each in self._progress.acting for module in each.modules(self._runner.model).values())
        return not set(observed).isdisjoint(anatomy.head_module.modules())


def own_prepare(anatomy: Anatomy, prompt_length: int = 0) -> Callable[..., Inputs]:
    """The model's `prepare_inputs_for_generation`, and never PEFT's, which would add its prompt again.

    It sees rows as long as the prompt makes them. Phi-3's drops the cache when rows grow past its short rotary table.
    """
    model = anatomy.model
    prepare = model.prepare_inputs_for_generation
    if is_peft(getattr(prepare, "__self__", None)):
        prepare = type(model).prepare_inputs_for_generation.__get__(model)

    def counting_prompt(input_ids: Tensor, **others: object) -> Inputs:
        is_cut = others.get("next_sequence_length") is not None and not others.get("is_first_iteration")
        added = prompt_length if is_cut and anatomy.rope_limit is not None else 0
        inputs = prepare(torch.nn.functional.pad(input_ids, (added, 0)) if added else input_ids, **others)
        if added:
            return inputs | {"input_ids": inputs["input_ids"][:, -input_ids.shape[1] :]}
        if inputs.get("input_ids") is not None and inputs["input_ids"].shape[1] > input_ids.shape[1]:
            raise ValueError(f"{type(model).__name__} adds a token of its own at each step: leave out the soft prompt.")
        return inputs

    return counting_prompt if prompt_length else prepare


def _tokens_in(inputs: Inputs) -> Tensor:
    return inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]


def _image_positions(anatomy: Anatomy, start: Start, keywords: Inputs) -> np.ndarray | None:
    """[axes, rows, columns] of the input with its prompt, if images move them."""
    batch, model = start.batch, anatomy.model
    if batch is None or batch.prompt is None or not has_pixels(start.model_inputs) or not has_image_positions(model):
        return None
    assert batch.ids is not None
    ids = torch.from_numpy(batch.splice.spread(batch.ids, anatomy.filler_id))
    inputs = {name: x.cpu() for name, x in keywords.items() if isinstance(x, Tensor) and not has_pixels([name])}
    for name in TOKEN_TYPES:
        types = inputs[name].numpy() if name in inputs else batch.ids == model.config.image_token_id
        inputs[name] = torch.from_numpy(batch.splice.spread(types, 0)).long()
    mask = torch.from_numpy(batch.splice.mask).long()
    return image_positions(model, inputs | {"input_ids": ids, "attention_mask": mask}).numpy()


def _take_adapter_names(runner: LanguageRunner, keywords: Inputs, rows: int) -> list[str] | None:
    """They are for PEFT's forward, and transformers' loop would refuse them."""
    names = keywords.pop("adapter_names", None) if is_peft(runner.direct_model) else None
    if names is not None and (not isinstance(names, list | tuple) or len(names) != rows):
        raise ValueError(f"`adapter_names` is {names!r}: give a list with one name for each of the {rows} rows.")
    return None if names is None else list(names)
