"""transformers' own loop, on a copy of the model that calls our step in place of its forward."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerationMode, UnbatchedClassifierFreeGuidanceLogitsProcessor
from transformers.utils import ModelOutput

from shardpipe.compat.copies import shallow_copy
from shardpipe.compat.generation_loop import MakeCriteria, MakeProcessors, replace_makers
from shardpipe.compat.peft_models import is_peft
from shardpipe.engine.generation.apart import Prepare
from shardpipe.engine.generation.progress import NotingEnds, Progress
from shardpipe.engine.generation.start import Start
from shardpipe.engine.generation.step import Inputs
from shardpipe.engine.generation.unpadded import criterion_without_padding, processors_without_padding
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.anatomy import Anatomy

Step = Callable[[Inputs], ModelOutput]


def by_name(method: Callable[..., object], arguments: tuple[object, ...], keywords: Mapping[str, object]) -> Inputs:
    """The keywords, with the arguments that `method` is given by position among them."""
    named = inspect.signature(method).bind_partial(*arguments).arguments if arguments else {}
    return dict(**named, **keywords)


def generate_keywords(ids: object, arguments: tuple[object, ...], keywords: Mapping[str, object]) -> Inputs:
    """All that a call of transformers' `generate` is given, with its tokens as `input_ids`."""
    named = by_name(partial(GenerationMixin.generate, None, None), arguments, keywords)
    inputs = named.pop("inputs", None)
    if ids is not None and inputs is not None:
        raise TypeError("`inputs` is another name for `input_ids`: pass only one of them.")
    return named | {"input_ids": inputs if ids is None else ids}


def looping_copy(anatomy: Anatomy, step: Step, prepare: Prepare, start: Start, progress: Progress) -> PreTrainedModel:
    """A copy of the model whose `generate` calls `step` and `prepare` in place of the model's own methods."""
    model: PreTrainedModel = shallow_copy(anatomy.model)

    @wraps(anatomy.model.forward)  # `generate` reads both signatures.
    def forward(*arguments: object, **inputs: object) -> ModelOutput:
        return step(by_name(anatomy.model.forward, arguments, inputs))

    def processors(make: MakeProcessors, **keywords: object) -> LogitsProcessorList:
        made = processors_without_padding(make, keywords, start.real)
        for each in made:
            if isinstance(each, UnbatchedClassifierFreeGuidanceLogitsProcessor) and each.model is anatomy.model:
                each.model = progress.aside()(forward)
        return made

    vars(model).update(
        forward=forward,
        prepare_inputs_for_generation=wraps(own_prepare(anatomy))(partial(prepare)),
        get_compiled_call=lambda _: forward,  # With a static cache it would compile, which fails across devices.
    )
    replace_makers(model, anatomy.model, processors, partial(_criteria, start, progress))
    return model


def _criteria(start: Start, progress: Progress, make: MakeCriteria, **keywords: object) -> StoppingCriteriaList:
    real = start.real if start.batch is not None and start.batch.ids is not None else None
    criteria = [criterion_without_padding(each, real) for each in make(**keywords)]
    # Beams go on until all are done, and so do other rows if no token ends a text.
    is_plain = start.mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not start.has_own_loop
    pads_rows = is_plain and any(hasattr(each, "eos_token_id") for each in criteria)
    if pads_rows and captures_in(progress.observers):
        return NotingEnds(criteria, progress)
    return StoppingCriteriaList(criteria)


def run_loop(
    model: PreTrainedModel, ids: Tensor | None, keywords: Mapping[str, object], device: torch.device
) -> Tensor | ModelOutput:
    keywords = {name: arrive(x, device) if isinstance(x, Tensor) else x for name, x in keywords.items()}
    return model.generate(None if ids is None else arrive(ids, device), **keywords)


def whole_rows(input_ids: Tensor, **others: object) -> Inputs:
    """In place of `prepare_inputs_for_generation`, for a step that keeps its own cache."""
    return {"input_ids": input_ids, **others}


def own_prepare(anatomy: Anatomy) -> Prepare:
    """Never PEFT's, which would add its prompt again."""
    model = anatomy.model
    prepare = model.prepare_inputs_for_generation
    is_replaced = is_peft(getattr(prepare, "__self__", None))
    return type(model).prepare_inputs_for_generation.__get__(model) if is_replaced else prepare
