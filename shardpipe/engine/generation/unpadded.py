"""transformers' processors and criteria that read a row's tokens are given them with no padding, after any prefix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StopStringCriteria, generation

from shardpipe.compat.generation_loop import MakeProcessors
from shardpipe.engine.generation.start import Start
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
    """The caller's rows, in groups of one length, each after the ids `before`."""

    def __init__(self, real: np.ndarray, before: Sequence[int]) -> None:
        self._real, self._before, counts = real, np.array(before, dtype=np.int64), real.sum(1)
        self._groups = [np.flatnonzero(counts == count) for count in np.unique(counts[counts > 0])]
        self.ends_whole = not before and not (real[:, :-1] > real[:, 1:]).any()  # The loop's ids end in all of a row's.

    def parts(self, ids: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each group, its places among the loop's `ids`, where beams repeat each row, and its own tokens."""
        rows, width = np.arange(len(ids)) * len(self._real) // len(ids), ids.shape[1]
        real = np.pad(self._real, ((0, 0), (0, max(width - self._real.shape[1], 0))), constant_values=True)
        before = upload(self._before, ids.device)
        for group in self._groups:
            places = np.flatnonzero(np.isin(rows, group))
            columns = np.nonzero(real[rows[places], :width])[1].reshape(len(places), -1)
            index = upload(places, ids.device)
            own = ids[index[:, None], upload(columns, ids.device)]
            yield index, torch.cat([before.expand(len(places), -1), own], 1)


def processors_without_padding(
    make: MakeProcessors, keywords: Mapping[str, object], start: Start
) -> LogitsProcessorList:
    """`make(**keywords)`."""
    width, real, before = cast(int, keywords["input_ids_seq_length"]), start.real, start.prefix_ids
    if real is not None and (not width or (start.batch is not None and width != start.width)):
        return _after_embeddings(make, keywords, start.config, real.sum(1) + len(before))
    processors = make(**keywords)
    if real is None or width > real.shape[1] or (real[:, -width:].all() and not before):
        return processors
    rows, config = Unpadded(real[:, -width:], before), cast(GenerationConfig, keywords["generation_config"])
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


def _after_embeddings(
    make: MakeProcessors, keywords: Mapping[str, object], asked: GenerationConfig, counts: np.ndarray
) -> LogitsProcessorList:
    """The loop has no ids for the padding, and would skip as many of the new tokens, or count it in `min_length`."""
    keywords = {**keywords, "model_kwargs": {}}
    if not asked.min_length or asked.min_new_tokens is not None:
        return make(**keywords)
    config, given = copy(cast(GenerationConfig, keywords["generation_config"])), keywords["logits_processor"] or ()
    config.min_length = asked.min_length
    return LogitsProcessorList(
        _LeastLengths(asked.min_length - counts, each.eos_token_id)
        if isinstance(each, generation.MinLengthLogitsProcessor) and each not in cast(Sequence[Processor], given)
        else each
        for each in make(**keywords | {"generation_config": config})
    )


@dataclass(frozen=True, eq=False)
class _LeastLengths:
    lengths: np.ndarray  # [the caller's rows]: of the loop's ids.
    ends: Tensor  # The tokens that end a text.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_short = np.repeat(self.lengths > input_ids.shape[1], len(scores) // len(self.lengths))
        is_end = torch.isin(torch.arange(scores.shape[1], device=scores.device), self.ends)
        return scores.masked_fill(upload(is_short, scores.device)[:, None] & is_end, -torch.inf)


def _sees_padding(processor: Processor, is_given: bool, config: GenerationConfig, rows: Unpadded) -> bool:
    if getattr(processor, "prompt_ignore_length", None) is not None:  # transformers sets it to skip left padding.
        return not is_given and not rows.ends_whole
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


def criterion_without_padding(criterion: Callable[..., Tensor], start: Start) -> Callable[..., Tensor]:
    """A stop string may start in a prefix, or in an input which padding on the right cuts off from the new tokens."""
    if start.batch is None or start.id_width != start.width or type(criterion) is not StopStringCriteria:
        return criterion
    if (rows := Unpadded(start.batch.real, start.prefix_ids)).ends_whole:
        return criterion

    def by_group(input_ids: Tensor, scores: object, **keywords: object) -> Tensor:
        result = input_ids.new_zeros(len(input_ids)).bool()
        for places, ids in rows.parts(input_ids):
            result[places] = criterion(ids, scores, **keywords)
        return result

    return by_group
