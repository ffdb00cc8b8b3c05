"""The private steps in which transformers' `generate` makes its logits processors and stopping criteria."""

from collections.abc import Callable
from functools import partial

from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

MakeProcessors = Callable[..., LogitsProcessorList]
MakeCriteria = Callable[..., StoppingCriteriaList]


def replace_makers(
    copy: PreTrainedModel, model: PreTrainedModel, processors: MakeProcessors, criteria: MakeCriteria
) -> None:
    """`copy.generate` calls each of the two with `model`'s own maker, and then that maker's keywords."""
    vars(copy).update(
        _get_logits_processor=partial(processors, model._get_logits_processor),
        _get_stopping_criteria=partial(criteria, model._get_stopping_criteria),
    )
