"""`generate`: transformers' own loop, around a step on the token tree or, failing that, on the direct path."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerationMode
from transformers.utils import ModelOutput

from shardpipe.compat.vision import has_pixels, note_images, recall_images
from shardpipe.engine.call import Call
from shardpipe.engine.generation.direct_step import DirectStep, own_prepare
from shardpipe.engine.generation.late_cache import late_cache
from shardpipe.engine.generation.loop import Loop, StreamingInput, whole_rows
from shardpipe.engine.generation.progress import Progress
from shardpipe.engine.generation.start import Generation, Inputs, Start, read_start
from shardpipe.engine.generation.tree_step import TreeStep
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.inputs.images import naming_rows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.interop.adapters import adapter_objection, outer_prefix, outer_prompt
from shardpipe.engine.jobs.own_forward import must_run_apart
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.capture import captures_in, check_captures
from shardpipe.engine.observers.observer import check_where
from shardpipe.engine.readouts.next_logits import NextLogits
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.errors import letting_go
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.report import Report
from shardpipe.partition.model.anatomy import CACHE_NAMES
from shardpipe.partition.model.rope import reset_rope
from shardpipe.partition.rules import PIPELINE, SWITCHED_OFF

Output: TypeAlias = Tensor | ModelOutput
_APART = "this model's results change with padding or other rows"


def generate(runner: LanguageRunner, asked: Generation) -> Output:
    if objection := adapter_objection(runner.model):
        raise ValueError(f"this model cannot generate step by step, as {objection}: call `model.module.generate`.")
    observers = runner.controls.observers()
    with letting_go(), runner.calling(observers) as is_nested, torch.no_grad(), runner.group.stepping():
        check_captures(observers, whole_model_for="`generate`", frees_graph=True)
        assembly = runner.assembly if is_nested else runner.refresh()
        # A PEFT model made after sharding calls us with its own method in this one's place, to add its prompt.
        wrapper = getattr(assembly.anatomy.model.prepare_inputs_for_generation, "__self__", None)
        if wrapper is not runner.model:
            inputs = {**asked.call.inputs, "prefix": outer_prefix(wrapper, asked.call.inputs["prefix"])}
            asked = replace(asked, prompt=outer_prompt(wrapper, asked.prompt), call=replace(asked.call, inputs=inputs))
        start = read_start(
            assembly, asked, runner.prompt_for(asked.prompt), runner.past_for(asked.call.inputs["prefix"])
        )
        if start.real is not None:
            check_where(observers, start.real[:, -start.width :])
        runner.group.check_same("generate", start.settings)
        device = runner.output_device(
            asked.call.output_device, torch.empty(0) if start.tokens is None else start.tokens
        )
        progress, path = Progress(observers, start.row_count, device), "steps of `generate`"
        try:
            rows, reason = _decide(runner, start, asked, replace(asked.call, observers=observers, is_nested=is_nested))
            if reason is None or (rows is not None and _needs_whole_rows(runner, start, rows, reason)):
                assert rows is not None
                output = _on_tree(runner, start, asked, rows, progress, keeps_state=reason is None)
            else:
                path = f"direct path, because {reason}"
                if reason != SWITCHED_OFF and not is_nested:
                    runner.warn_of_direct_path(reason)
                output = _on_direct_path(runner, start, asked, rows, progress)
        finally:
            runner.report(Report(path, None, progress.tokens_given, progress.tokens_computed))
        runner.group.check_same("generated", {"the tokens generated": getattr(output, "sequences", output)})
        return moved(output, device)


def _decide(runner: LanguageRunner, start: Start, asked: Generation, call: Call) -> tuple[TokenRows | None, str | None]:
    """The rows of the call on the contexts, and why their state cannot be kept on the tree."""
    option = next(iter(start.needs_plain_loop), None)
    if start.batch is None or option is not None:
        cause = option or "a call without an input"
        if runner.group.spans_processes:
            raise ValueError(f"across ranks `generate` has no direct path, which {cause} needs: leave it out.")
        if start.real is not None and _must_run_apart(runner, start, start.real):
            raise ValueError(
                f"{_APART}, so rows must run apart, and then {cause} cannot be used: "
                "leave it out, or generate for one row at a time, without padding."
            )
    if start.batch is None:
        return None, f"{option or 'a call without an input'} needs the model's own forward"
    rows = runner.read_rows(replace(call, inputs={**start.inputs, "prompt_embeds": asked.prompt}, loop_option=option))
    reasons = runner.decide(rows, NextLogits(rows, keeps_state=True).needs).reasons
    return rows, reasons.get(PIPELINE) or reasons.get("tree_cache")


def _must_run_apart(runner: LanguageRunner, start: Start, real: np.ndarray) -> bool:
    is_unlike_forward = not real.all() and runner.assembly.probes.own_loop_objection is not None
    kinds = ["generated"] if is_unlike_forward else ["left", "generated"]
    return any(must_run_apart(runner.assembly, real, start.longest, kind) for kind in kinds)


def _needs_whole_rows(runner: LanguageRunner, start: Start, rows: TokenRows, reason: str) -> bool:
    """Whether the direct path cannot do either, so that each step must be a call of its own."""
    is_apart = _must_run_apart(runner, start, rows.batch.real)
    if start.needs_plain_loop or not (runner.group.spans_processes or is_apart or rows.batch.past is not None):
        return False
    if objection := runner.assembly.probes.own_loop_objection:
        raise ValueError(
            f"this model must run its own loop, as {objection}: "
            "generate for one row at a time, in one process, without padding or a prefix."
        )
    cause = f"{_APART}, and " * is_apart
    runner.warn_once(f"each step of `generate` computes whole rows again, because {cause}{reason}.")
    return True


def _on_tree(
    runner: LanguageRunner, start: Start, asked: Generation, rows: TokenRows, progress: Progress, *, keeps_state: bool
) -> Output:
    keywords = asked.keywords
    if not rows.batch.real[:, -1].all():  # transformers would warn that the results are wrong.
        keywords = keywords | {"attention_mask": torch.ones(rows.batch.shape, dtype=torch.long)}
    with closing(TreeStep(runner, start, rows, progress, keeps_state=keeps_state and start.config.use_cache)) as step:
        output = Loop(runner, start, progress, drops_ended_rows=True).run(step, whole_rows, asked.ids, keywords)
    return _with_late_cache(runner, start, rows, output, progress)


def _with_late_cache(
    runner: LanguageRunner, start: Start, rows: TokenRows, output: Output, progress: Progress
) -> Output:
    if isinstance(output, ModelOutput) and start.config.use_cache:
        name = next(name for name in CACHE_NAMES if name in type(output).__dataclass_fields__)
        output[name] = late_cache(runner, start, rows, output.sequences, progress)
    return output


def _on_direct_path(
    runner: LanguageRunner, start: Start, asked: Generation, rows: TokenRows | None, progress: Progress
) -> Output:
    assembly, given, shifts = runner.assembly, asked, None
    if start.real is not None and (start.real.any(1) & ~start.real[:, -1]).any():
        asked, shifts = _padded_on_the_left(start, asked)
        start = read_start(assembly, asked, runner.prompt_for(asked.prompt))
    model, batch = assembly.anatomy.model, start.batch
    keywords = asked.keywords | _options_for_observers(runner, start, progress)
    if batch is not None:
        reset_rope(model)
        keywords |= {} if batch.embeds is None else {"inputs_embeds": batch.finite_embeds()}
    recall_images(model, cache_in(keywords))
    with runner.explained(), naming_rows(assembly, batch, keywords):
        step = DirectStep(runner, start, keywords, progress, shifts)
        prepare = own_prepare(assembly.anatomy, 0 if batch is None else batch.prompt_length)
        output = Loop(runner, start, progress, drops_ended_rows=False).run(step, prepare, asked.ids, keywords)
        note_images(model, cache_in(output if isinstance(output, Mapping) else keywords))
    if shifts is None or rows is None:
        return output
    sequences = getattr(output, "sequences", output)
    if given.ids is not None:
        ids = upload(given.ids.cpu().numpy(), sequences.device)
        sequences[:, : start.id_width] = ids.repeat_interleave(len(sequences) // len(ids), 0)
    return _with_late_cache(runner, start, rows, output, progress)


def _padded_on_the_left(start: Start, asked: Generation) -> tuple[Generation, np.ndarray]:
    """The same call with each row moved to the right, and by how many columns."""
    if has_pixels(start.model_inputs):
        raise ValueError('rows with images must be padded on the left: give the processor `padding_side="left"`.')
    by_column = [*start.model_inputs, *start.among(["output_hidden_states", "output_attentions", "token_healing"])]
    for name in [*by_column, *["custom_generate"] * start.has_own_loop]:
        raise ValueError(f"`{name}` cannot go with rows that are padded on the right: pad them on the left.")
    assert start.real is not None
    shifts = start.real[:, ::-1].argmax(1)
    index = np.arange(len(shifts))[:, None], (np.arange(start.width) - shifts[:, None]) % start.width

    def shifted(x: Tensor) -> Tensor:
        return x[tuple(map(partial(upload, device=x.device), index))]

    keywords: Inputs = {"attention_mask": torch.from_numpy(start.real[index]).long()}
    if asked.keywords.get("inputs_embeds") is not None:
        keywords["inputs_embeds"] = shifted(asked.keywords["inputs_embeds"])
    ids = shifted(asked.ids) if asked.ids is not None and start.id_width == start.width else asked.ids
    if asked.ids is not None and asked.keywords.get("streamer") is not None:
        keywords["streamer"] = StreamingInput(asked.keywords["streamer"], asked.ids.cpu())
    return replace(asked, ids=ids, keywords=asked.keywords | keywords), shifts


def _options_for_observers(runner: LanguageRunner, start: Start, progress: Progress) -> Inputs:
    """Observers get the whole input in the first step, and one new token in each later one."""
    keeps_steps = any(each.options.steps for each in captures_in(progress.observers))
    if start.mode == GenerationMode.ASSISTED_GENERATION and keeps_steps:
        raise ValueError(
            "`capture(steps=True)` keeps a step for each new token, and assisted decoding makes several tokens in one "
            "forward: leave out one or the other."
        )
    if not progress.observers or start.config.prefill_chunk_size is None:
        return {}
    runner.warn_once("`prefill_chunk_size` is left out, because `capture` and `intervene` must get whole rows.")
    return {"prefill_chunk_size": None}
