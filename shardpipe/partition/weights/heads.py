"""The task that a checkpoint is loaded for, and refusing one that was made for another.

Its backbone would load, and with a tied embedding nothing would be missing. Only its own head would be lost.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig, PreTrainedModel

from shardpipe.partition.model.tasks import CLASSIFIER_SUFFIX, Task, task_of_auto_class

if TYPE_CHECKING:
    from peft import PeftConfig

_TASK = re.compile(r".+For([A-Z]\w*)")  # transformers names a class <Model>For<Task>.
_PREDICTS_TOKENS = re.compile(r"LM|Generation|2Text|2Seq|TextToText|PreTraining")
_NAMES_A_HEAD = re.compile("Classifi|Reward|ValueHead|DoubleHeads")  # for classes that are named otherwise
_OF_A_NETWORK = re.compile(r"attn|attention|embed|\.\d+(\.\w+){3}")  # The last is a layer inside a numbered block.
_REMEDY = (
    "Only the heads of causal LMs and of sequence classifiers are supported. "
    "To use it without its head, pass `auto_class=AutoModel`."
)


def choose_task(name: str, config: PreTrainedConfig, auto_class: object, task_type: str | None) -> Task:
    """By the caller's `auto_class`, or else an adapter's `task_type`, or else the class that was saved."""
    architectures = config.architectures or ()
    is_classifier = any(each.endswith(CLASSIFIER_SUFFIX) for each in architectures)
    asked = _task_named(task_type) if auto_class is None else task_of_auto_class(auto_class)
    task = asked or (Task.CLASSIFIER if is_classifier else Task.LM)
    if task is Task.BACKBONE or (task is Task.CLASSIFIER and is_classifier):
        return task
    for architecture in architectures:
        saved = _TASK.fullmatch(architecture)
        if (saved and not _PREDICTS_TOKENS.search(saved[1])) or _NAMES_A_HEAD.search(architecture):
            remedy = "It scores rows, and predicts no tokens." if is_classifier else _REMEDY
            raise ValueError(f"{name!r} is a {architecture}, not a {task.noun}. {remedy}")
    return task


def check_unused(name: str, shapes: Mapping[str, Sequence[int]], model: PreTrainedModel) -> None:
    """For a head that the config does not tell of, such as the value head that TRL saves beside a causal LM.

    `shapes` are those of stored tensors. The ones of modules that `model` has are passed over.
    """
    paths = {path for path, _ in model.named_modules(remove_duplicate=False)}
    lacking: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)  # by the outermost module that the model lacks
    for key, shape in shapes.items():
        owners = accumulate(key.split(".")[:-1], "{}.{}".format)
        outermost = next((path for path in owners if path not in paths), None)
        if outermost and not any(map(str.isdecimal, outermost.split("."))):  # Nothing among the blocks is a head.
            lacking[outermost][key] = shape
    for tensors in lacking.values():
        if _is_head(tensors, model.config.get_text_config()):
            key = min(tensors, key=lambda key: (len(tensors[key]) != 2, key))
            raise ValueError(f"{name!r} holds {key}, of a head that {type(model).__name__} lacks. {_REMEDY}")


def _is_head(shapes: Mapping[str, Sequence[int]], config: PreTrainedConfig) -> bool:
    """Linear layers that turn hidden states into something else than hidden states or logits over the vocabulary.

    A vision tower or a multi-token predictor is a network of its own, and a projector gives hidden states.
    """
    if any(_OF_A_NETWORK.search(key) or len(shape) > 3 for key, shape in shapes.items()):
        return False
    matrices = [shape for key, shape in shapes.items() if key.endswith(".weight") and len(shape) == 2]
    outputs, inputs = {shape[0] for shape in matrices}, {shape[1] for shape in matrices}
    widths = {getattr(config, field, None) for field in ("hidden_size", "word_embed_proj_dim")}
    results = outputs - inputs - widths - {getattr(config, "vocab_size", None)}
    return bool(results and inputs & widths) or 1 in inputs | outputs  # GPT-2's layers are stored transposed.


def adapter_task(peft_config: "PeftConfig | None") -> str | None:
    task = None if peft_config is None else peft_config.task_type
    return getattr(task, "value", task)


def check_task(peft_config: "PeftConfig", task: Task) -> None:
    named = _task_named(adapter_task(peft_config))
    if named not in (None, task):
        raise ValueError(
            f"the adapter's `task_type` is {adapter_task(peft_config)}, but the model is a {task.noun}: use an adapter "
            f'with `task_type="{task.value}"`, or load the model for the adapter\'s task.'
        )


def _task_named(task_type: str | None) -> Task | None:
    known = [task.value for task in Task]
    if task_type is not None and task_type not in known:
        raise ValueError(f"the adapter's `task_type` is {task_type}, but only {', '.join(known)} are supported.")
    return None if task_type is None else Task(task_type)
