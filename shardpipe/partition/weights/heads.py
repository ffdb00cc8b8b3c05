"""Refusing a checkpoint or an adapter that was made for another task than predicting the next token.

Its backbone would load, and with a tied embedding nothing would be missing. Only its own head would be lost.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedConfig

if TYPE_CHECKING:
    from peft import PeftConfig

_OTHER_CLASSES = re.compile("Classification|QuestionAnswering|MultipleChoice|DoubleHeads|Reward|ValueHead")
_OTHER_HEADS = {"score", "classifier", "qa_outputs", "multiple_choice_head", "v_head", "value_head", "reward_head"}
_REMEDY = "Other heads are not supported. To use it without its head, load it with AutoModelForCausalLM and shard that."


def check_architecture(name: str, config: PreTrainedConfig) -> None:
    for architecture in filter(_OTHER_CLASSES.search, config.architectures or ()):
        raise ValueError(f"{name!r} is a {architecture}, not a causal LM. {_REMEDY}")


def check_keys(name: str, keys: Iterable[str], model: nn.Module) -> None:
    """For a head that the config does not tell of, such as the value head that TRL saves beside a causal LM."""
    foreign = _OTHER_HEADS - {part for path, _ in model.named_modules() for part in path.split(".")}
    for key in keys:
        if key.removeprefix("base_model.model.").partition(".")[0] in foreign:
            raise ValueError(f"{name!r} holds {key}, of a head that {type(model).__name__} lacks. {_REMEDY}")


def check_task(peft_config: "PeftConfig") -> None:
    task = getattr(peft_config.task_type, "value", peft_config.task_type)
    if task not in (None, "CAUSAL_LM"):
        raise ValueError(
            f"the adapter's `task_type` is {task}, but only causal LMs are supported, so its results would be logits "
            'over the vocabulary: use an adapter with `task_type="CAUSAL_LM"`.'
        )
