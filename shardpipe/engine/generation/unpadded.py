"""transformers' processors and criteria that read a row's tokens are given them without its padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StopStringCriteria, generation

from shardpipe.compat.generation_loop import MakeProcessors
from shardpipe.engine.runtime.frames import upload

Processor = Callable[[Tensor, Tensor], Tensor]

# These hold nothing that belongs to one batch, so the caller's own instances can be given any rows.
_FOR_ANY_ROWS = (
    generation.ForcedBOSTokenLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.NoBadWordsLogitsProcessor,
    generation.NoRepeatNGramLogitsProcessor,
    generation.RepetitionPenaltyLogitsProcessor,
    generation.SequenceBiasLogitsProcessor,
    generation.WatermarkLogitsProcessor,
)
_MADE_FROM_THE_INPUT = (
    generation.EncoderNoRepeatNGramLogitsProcessor,
    generation.EncoderRepetitionPenaltyLogitsProcessor,
    generation.SuppressTokensAtBeginLogitsProcessor,
)


class Unpadded:
    """The caller's rows, in groups of one length."""

    def __init__(self, real: np.ndarray) -> None:
        self._real, counts = real, real.sum(1)
        self._groups = [np.flatnonzero(counts == count) for count in np.unique(counts[counts > 0])]
        self.is_left = not (real[:, :-1] > real[:, 1:]).any()

    def parts(self, ids: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each group, its places among the loop's `ids`, where beams repeat each row, and its own tokens."""
        rows, width = np.arange(len(ids)) * len(self._real) // len(ids), ids.shape[1]
        real = np.pad(self._real, ((0, 0), (0, max(width - self._real.shape[1], 0))), constant_values=True)
        for group in self._groups:
            places = np.flatnonzero(np.isin(rows, group))
            columns = np.nonzero(real[rows[places], :width])[1].reshape(len(places), -1)
            index = upload(places, ids.device)
            yield index, ids[index[:, None], upload(columns, ids.device)]


def processors_without_padding(
    make: MakeProcessors, keywords: Mapping[str, object], real: np.ndarray | None
) -> LogitsProcessorList:
    """`make(**keywords)`. `real` is False at the input's padding."""
    width = cast(int, keywords["input_ids_seq_length"])
    # With only `inputs_embeds` the loop has no ids for the padding, and would skip as many of the new tokens.
    processors = make(**keywords) if width else make(**{**keywords, "model_kwargs": {}})
    if real is None or not 0 < width <= real.shape[1] or real[:, -width:].all():
        return processors
    rows, config = Unpadded(real[:, -width:]), cast(GenerationConfig, keywords["generation_config"])
    given = cast(Sequence[Processor], keywords["logits_processor"] or ())
    misled = [each for each in processors if _sees_padding(each, each in given, config, rows)]
    if not misled:
        return processors
    by_group = [
        make(**{**keywords, "input_ids_seq_length": ids.shape[1], "encoder_input_ids": ids, "model_kwargs": {}})
        for _, ids in rows.parts(cast(Tensor, keywords["encoder_input_ids"]))
    ]
    return LogitsProcessorList(
        _ByGroup(rows, own) if each in misled else each for each, *own in zip(processors, *by_group, strict=True)
    )


def _sees_padding(processor: Processor, is_given: bool, config: GenerationConfig, rows: Unpadded) -> bool:
    if getattr(processor, "prompt_ignore_length", None) is not None:  # transformers sets it to skip left padding.
        return not is_given and not rows.is_left
    if isinstance(processor, generation.MinLengthLogitsProcessor) and not is_given:
        return config.min_new_tokens is None  # Otherwise its length was counted from the padded input's.
    return type(processor) in _FOR_ANY_ROWS or (type(processor) in _MADE_FROM_THE_INPUT and not is_given)


@dataclass(frozen=True, eq=False)
class _ByGroup:
    rows: Unpadded
    processors: Sequence[Processor]  # One for each group.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        result = scores.clone()
        for processor, (places, ids) in zip(self.processors, self.rows.parts(input_ids), strict=True):
            result[places] = processor(ids, scores[places])
        return result


def criterion_without_padding(criterion: Callable[..., Tensor], real: np.ndarray | None) -> Callable[..., Tensor]:
    """A stop string may start in the input, which padding on the right cuts off from the new tokens."""
    if real is None or type(criterion) is not StopStringCriteria or (rows := Unpadded(real)).is_left:
        return criterion

    def by_group(input_ids: Tensor, scores: object, **keywords: object) -> Tensor:
        result = input_ids.new_zeros(len(input_ids)).bool()
        for places, ids in rows.parts(input_ids):
            result[places] = criterion(ids, scores, **keywords)
        return result

    return by_group
