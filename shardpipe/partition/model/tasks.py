"""What a causal model is for: predicting tokens, scoring whole rows, or giving hidden states."""

from enum import Enum
from typing import TypeAlias

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from shardpipe.compat.vision import auto_class, sees_images

AutoClass: TypeAlias = type[
    AutoModel | AutoModelForCausalLM | AutoModelForImageTextToText | AutoModelForSequenceClassification
]
CLASSIFIER_SUFFIX, LAST_STATE = "ForSequenceClassification", "last_hidden_state"


class Task(Enum):
    """The values are PEFT's `task_type`."""

    LM = "CAUSAL_LM"
    CLASSIFIER = "SEQ_CLS"  # A reward model is one, with one label.
    BACKBONE = "FEATURE_EXTRACTION"

    @property
    def noun(self) -> str:
        return {Task.LM: "causal LM", Task.CLASSIFIER: "sequence classifier", Task.BACKBONE: "backbone"}[self]

    @property
    def field(self) -> str:
        """Of the model's output: the one that holds its result."""
        return LAST_STATE if self is Task.BACKBONE else "logits"

    def auto_class(self, config: PreTrainedConfig, vision: bool) -> AutoClass:
        if self is Task.LM:
            return auto_class(config, vision)
        return AutoModel if self is Task.BACKBONE else AutoModelForSequenceClassification


def task_of_auto_class(given: object) -> Task:
    if given is AutoModelForCausalLM:
        return Task.LM
    if given is AutoModelForSequenceClassification or given is AutoModel:
        return Task.BACKBONE if given is AutoModel else Task.CLASSIFIER
    raise ValueError(
        f"`auto_class` is {getattr(given, '__name__', repr(given))}: pass transformers' class AutoModelForCausalLM, "
        "AutoModelForSequenceClassification or AutoModel."
    )


def task_of(model: PreTrainedModel) -> Task:
    name, config = type(model).__name__, model.config
    if model.can_generate() and not config.is_encoder_decoder:
        return Task.LM
    if not is_causal(config):
        raise ValueError(
            f"{name} is not a causal LM, nor built on one: only models whose tokens see no later ones can be split, "
            "such as GPT-2 or Llama."
        )
    if any(kind.__name__.endswith(CLASSIFIER_SUFFIX) for kind in type(model).__mro__):
        return Task.CLASSIFIER
    if model.base_model is model:
        return Task.BACKBONE
    raise ValueError(
        f"{name} is not a causal LM, a sequence classifier or a backbone, and other heads are not supported: "
        "shard its `base_model`, and apply the head to that one's `last_hidden_state`."
    )


def is_causal(config: PreTrainedConfig) -> bool:
    """BERT and BART have a causal class too, which would load their weights and predict nonsense."""
    has_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    return (has_class or sees_images(config)) and not is_encoder and not config.is_encoder_decoder


def pad_id(model: PreTrainedModel) -> int | None:
    """A classifier scores a row at its last token that is not this one."""
    return getattr(model.config.get_text_config(), "pad_token_id", None)
