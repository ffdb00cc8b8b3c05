"""transformers' own `generate` on the direct path, with observers and a soft prompt that it need not know about."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from transformers.generation import GenerationMode
from transformers.utils import ModelOutput

from shardpipe.compat.late_cache import LateCache
from shardpipe.compat.peft_models import is_peft
from shardpipe.compat.vision import (
    TOKEN_TYPES,
    has_image_positions,
    has_pixels,
    image_positions,
    note_images,
    recall_images,
)
from shardpipe.engine.generation.apart import Prepare, StepApart, keeps_own_state, no_cache
from shardpipe.engine.generation.loop import Step, looping_copy, own_prepare, run_loop, whole_rows
from shardpipe.engine.generation.progress import Progress
from shardpipe.engine.generation.start import Generation, Start, read_start
from shardpipe.engine.generation.step import Forward, Inputs, PlainStep, PromptedStep
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.inputs.images import naming_rows
from shardpipe.engine.interop.adapters import adapter_objection, outer_prompt, prefix_length
from shardpipe.engine.jobs.own_forward import counts_holes
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.capture import captures_in, check_captures
from shardpipe.engine.observers.observer import Observers
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.frames import Execution
from shardpipe.engine.runtime.report import Report
from shardpipe.partition.model.anatomy import CACHE_NAMES, Anatomy
from shardpipe.partition.model.rope import reset_rope

_ONE_TOKEN_A_STEP = ("greedy_search", "sample", "beam_search", "beam_sample")
_APART = "this model's results change with padding or other rows, or a row is padded on the right"


def generate(runner: LanguageRunner, asked: Generation) -> Tensor | ModelOutput:
    ids, keywords = asked.ids, asked.keywords
    if objection := adapter_objection(runner.model):
        raise ValueError(f"this model cannot generate step by step, as {objection}: call `model.module.generate`.")
    observers = runner.controls.observers()
    with runner.calling(observers) as is_nested, torch.no_grad():
        check_captures(observers, whole_model_for="`generate`", frees_graph=True)
        assembly = runner.assembly if is_nested else runner.refresh()
        anatomy, first = assembly.anatomy, runner.devices[0]
        # A PEFT model made after sharding calls us with its own method in this one's place, to add its prompt.
        wrapper = getattr(anatomy.model.prepare_inputs_for_generation, "__self__", None)
        prefix = prefix_length(wrapper)
        prompt = runner.prompt_for(asked.prompt if prefix else outer_prompt(wrapper, asked.prompt))
        start = read_start(assembly, ids, prompt, asked.prompt_at, keywords)
        if prefix:
            _check_prefix(runner, start, prefix)
        keywords |= _options_for_observers(runner, start, observers)
        runner.report(Report("direct path, because `generate` runs step by step"))
        batch, given = start.batch, keywords.get("inputs_embeds") if ids is None else ids
        rows = 1 if given is None else len(given)
        with naming_rows(assembly, batch, keywords):
            positions = _image_positions(anatomy, start, keywords)
        forward = Forward(
            runner,
            Execution(assembly.ties, {stage: assembly.ties.weights_of(stage) for stage in runner.stages}),
            prompt=None if batch is None else batch.prompt,
            row_count=rows,
            adapter_names=_take_adapter_names(runner, keywords, rows),
            output_device=asked.output_device or (first if given is None else runner.output_device(None, given)),
            progress=Progress(observers),
            has_images=has_pixels(start.model_inputs),
            image_positions=positions,
        )
        if batch is not None:
            reset_rope(anatomy.model)
            keywords |= {} if batch.embeds is None else {"inputs_embeds": batch.finite_embeds()}
        recall_images(anatomy.model, cache_in(keywords))
        step, prepare = _step_and_prepare(forward, start)
        prepare = anatomy.model.prepare_inputs_for_generation if prefix else prepare
        model = looping_copy(anatomy, step, prepare, start, forward.progress)
        vars(model)["hf_device_map"] = assembly.device_map
        with runner.explained(), naming_rows(assembly, batch, keywords):
            output = run_loop(model, ids, keywords, first)
            note_images(anatomy.model, cache_in(output if isinstance(output, Mapping) else keywords))
            if start.is_apart and isinstance(output, ModelOutput):
                for name in output.keys() & CACHE_NAMES:  # The loop's own was never filled.
                    output[name] = LateCache(no_cache)
            return moved(output, forward.output_device)


def _options_for_observers(runner: LanguageRunner, start: Start, observers: Observers) -> Inputs:
    """Observers get the whole input in the first step, and one new token in each later one."""
    if start.mode == GenerationMode.ASSISTED_GENERATION and any(x.options.steps for x in captures_in(observers)):
        raise ValueError(
            "`capture(steps=True)` keeps a step for each new token, and assisted decoding makes several tokens in one "
            "forward: leave out one or the other."
        )
    if not observers or start.config.prefill_chunk_size is None:
        return {}
    runner.warn_once("`prefill_chunk_size` is left out, because `capture` and `intervene` must get whole rows.")
    return {"prefill_chunk_size": None}


def _check_prefix(runner: LanguageRunner, start: Start, length: int) -> None:
    """PEFT puts a prefix into the cache, before any padding, and moves the mask and positions of a plain step."""
    batch, refused = start.batch, [f"`{name}`" for name in start.needs_plain_loop]
    if start.mode not in _ONE_TOKEN_A_STEP:
        refused.append(start.mode.value.replace("_", " "))
    if not start.config.use_cache:
        refused.append("`use_cache=False`")
    if batch is not None:
        longest = length + batch.shape[1] + start.new_tokens - 1
        is_counted = not batch.real.all() and counts_holes(runner.assembly, longest)
        refused += ["padding in this batch, or on this model"] * (start.is_apart or is_counted)
        refused += ["`inputs_embeds`"] * (batch.ids is None) + ["`prompt_embeds`"] * (batch.prompt is not None)
    for name in refused:
        raise ValueError(f"PEFT's prefix cannot go with {name}: leave it out, or use prompt tuning.")


def prepare_after_prompt(anatomy: Anatomy, prompt_length: int) -> Prepare:
    """The model's own `prepare_inputs_for_generation`, with rows as long as the prompt makes them.

    Phi-3's drops the cache when rows grow past its short rotary table, so that all keys are made with the long one.
    """
    prepare = own_prepare(anatomy)

    def counting_prompt(input_ids: Tensor, **others: object) -> Inputs:
        is_cut = others.get("next_sequence_length") is not None and not others.get("is_first_iteration")
        added = prompt_length if is_cut and anatomy.rope_limit is not None else 0
        inputs = prepare(nn.functional.pad(input_ids, (added, 0)) if added else input_ids, **others)
        if added:
            return inputs | {"input_ids": inputs["input_ids"][:, -input_ids.shape[1] :]}
        if inputs.get("input_ids") is not None and inputs["input_ids"].shape[1] > input_ids.shape[1]:
            raise ValueError(
                f"{type(anatomy.model).__name__} adds a token of its own at each step, so it cannot generate with "
                "a soft prompt or with padding: pass one row at a time, without either."
            )
        return inputs

    return counting_prompt


def _image_positions(anatomy: Anatomy, start: Start, keywords: Inputs) -> np.ndarray | None:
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


def _step_and_prepare(forward: Forward, start: Start) -> tuple[Step, Prepare]:
    batch, anatomy = start.batch, forward.runner.assembly.anatomy
    prepare = prepare_after_prompt(anatomy, 0 if batch is None else batch.prompt_length)
    if start.is_apart:
        return StepApart(forward, _batch_to_run_apart(forward, start), prepare), whole_rows
    if batch is not None and batch.prompt is not None:
        return PromptedStep(forward, batch.splice, batch.ids), prepare
    return PlainStep(forward, None if start.has_own_loop else start.real), own_prepare(anatomy)


def _batch_to_run_apart(forward: Forward, start: Start) -> Batch:
    config, refused = start.config, [f"`{name}`" for name in start.needs_plain_loop]
    if start.mode not in _ONE_TOKEN_A_STEP:
        refused.append(start.mode.value.replace("_", " "))
    if captures_in(forward.progress.observers) and max(config.num_beams, config.num_return_sequences) > 1:
        refused.append("`capture` with beams or several samples")
    if start.batch and start.batch.embeds is not None and keeps_own_state(forward.runner.model):
        refused.append("`inputs_embeds`")
    if has_pixels(start.model_inputs) and start.batch is not None and not start.batch.real[:, -1].all():
        raise ValueError('rows with images must be padded on the left: give the processor `padding_side="left"`.')
    if refused or start.batch is None:
        raise ValueError(
            f"{_APART}, so rows must run apart, and then {[*refused, 'a cache of your own'][0]} cannot be used: "
            "leave it out, or generate for one row at a time, without padding."
        )
    forward.runner.warn_once(f"rows of different lengths generate apart, because {_APART}.")
    return start.batch


def _take_adapter_names(runner: LanguageRunner, keywords: Inputs, rows: int) -> list[str] | None:
    """They are for PEFT's forward, and transformers' loop would refuse them."""
    names = keywords.pop("adapter_names", None) if is_peft(runner.direct_model) else None
    if names is not None and (not isinstance(names, list | tuple) or len(names) != rows):
        raise ValueError(f"`adapter_names` is {names!r}: give a list with one name for each of the {rows} rows.")
    return None if names is None else list(names)
