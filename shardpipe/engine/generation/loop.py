"""transformers' own loop, on a copy of the model that calls our step in place of its forward."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps

from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerationMode, UnbatchedClassifierFreeGuidanceLogitsProcessor
from transformers.generation.streamers import BaseStreamer
from transformers.utils import ModelOutput

from shardpipe.compat.copies import shallow_copy
from shardpipe.compat.generation_loop import MakeCriteria, MakeProcessors, replace_makers
from shardpipe.engine.generation.direct_step import own_prepare
from shardpipe.engine.generation.progress import Progress, Stopping
from shardpipe.engine.generation.sampling import Drawing, plain_scores
from shardpipe.engine.generation.start import Inputs, Start
from shardpipe.engine.generation.unpadded import criterion_without_padding, processors_without_padding
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.runtime.transfer import arrive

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


def whole_rows(input_ids: Tensor, **_others: object) -> Inputs:
    """In place of `prepare_inputs_for_generation`, for a step that keeps its own cache."""
    return {"input_ids": input_ids}


class StreamingInput(BaseStreamer):
    """The caller's streamer, which is first given `ids` in place of the loop's."""

    def __init__(self, streamer: BaseStreamer, ids: Tensor) -> None:
        self._streamer, self._first = streamer, [ids]

    def put(self, value: Tensor) -> None:
        if self._first:
            ids = self._first.pop()
            value = ids.repeat_interleave(len(value) // len(ids), 0)
        self._streamer.put(value)

    def end(self) -> None:
        self._streamer.end()


@dataclass
class Loop:
    runner: LanguageRunner
    start: Start
    progress: Progress
    drops_ended_rows: bool
    _drawing: Drawing | None = None

    def run(
        self, step: Step, prepare: Callable[..., Inputs], ids: Tensor | None, keywords: Inputs
    ) -> Tensor | ModelOutput:
        device = self.runner.devices[0]
        keywords = {name: arrive(x, device) if isinstance(x, Tensor) else x for name, x in keywords.items()}
        keywords |= {"synced_gpus": False} if self.runner.group.spans_processes else {}
        output = self._model(step, prepare).generate(None if ids is None else arrive(ids, device), **keywords)
        if self._drawing is not None:
            self._drawing.check()
            if isinstance(output, ModelOutput) and output.get("scores") is not None:
                output.scores = plain_scores(output.scores)
        return output

    def _model(self, step: Step, prepare: Callable[..., Inputs]) -> PreTrainedModel:
        anatomy = self.runner.assembly.anatomy
        model: PreTrainedModel = shallow_copy(anatomy.model)

        @wraps(anatomy.model.forward)  # `generate` reads both signatures.
        def forward(*arguments: object, **inputs: object) -> ModelOutput:
            output = step(by_name(anatomy.model.forward, arguments, inputs))
            self.progress.note(output.logits)
            return output

        vars(model).update(
            forward=forward,
            prepare_inputs_for_generation=wraps(own_prepare(anatomy))(partial(prepare)),
            get_compiled_call=lambda _: forward,  # With a static cache it would compile, which fails across devices.
            hf_device_map=self.runner.assembly.device_map,
        )
        replace_makers(model, anatomy.model, partial(self._processors, forward), self._criteria)
        return model

    def _processors(self, forward: Callable[..., object], make: MakeProcessors, **given: object) -> LogitsProcessorList:
        start, group = self.start, self.runner.group
        made = processors_without_padding(make, given, start)
        for each in made:
            is_guidance = isinstance(each, UnbatchedClassifierFreeGuidanceLogitsProcessor)
            if is_guidance and each.model is self.runner.assembly.anatomy.model:
                each.model = self.progress.aside()(forward)
        if start.config.do_sample and (start.seeds is not None or group.spans_processes):
            made = self._drawing = Drawing(made, start.seeds, group)
        return made

    def _criteria(self, make: MakeCriteria, **keywords: object) -> StoppingCriteriaList:
        start = self.start
        criteria = [criterion_without_padding(each, start) for each in make(**keywords)]
        # Beams go on until all are done, and so do other rows if no token ends a text.
        is_plain = start.mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not start.has_own_loop
        pads_rows = is_plain and any(hasattr(each, "eos_token_id") for each in criteria)
        notes_ends = pads_rows and (self.drops_ended_rows or captures_in(self.progress.observers))
        return Stopping(criteria, self.runner.group, self.progress if notes_ends else None)
