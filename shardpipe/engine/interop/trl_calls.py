"""A call of the `forward` that TRL's trainers put on a model, which calls the backbone and applies the head itself."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from shardpipe.engine.inputs.batch import IGNORED
from shardpipe.engine.interop.adapters import has_own_prompt
from shardpipe.engine.interop.backbones import FIRST_COLUMN, backbones_served, is_served
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.capture import check_captures
from shardpipe.engine.runtime.block_wrapper import moved

_ALSO_BY_COLUMN = ("shift_labels", "support_ids", "score_ids")


def call_for_trl(
    forward: Callable[..., ModelOutput],
    runner: LanguageRunner,
    arguments: dict[str, object],
    device: torch.device | None,
) -> ModelOutput:
    """Its results go where those of `model(...)` do. TRL would fail on them on the head's device."""
    anatomy = runner.assembly.anatomy
    check_captures(runner.controls.observers(), whole_model_for="a loss")
    runner.controls.refuse_unwatched(anatomy.head_module)  # TRL uses its weight, and never calls it.
    given = {name: x for name, x in arguments.items() if x is not None}
    device = runner.output_device(device, cast(Tensor, given.get("input_ids", given.get("inputs_embeds"))))
    if skipped := _columns_to_skip(runner, given):
        given |= {"labels": cast(Tensor, given["labels"])[:, skipped:], FIRST_COLUMN: skipped}
    with backbones_served(True):
        output = forward(**given)
    for name, x in list(output.items()):
        if skipped and x.ndim > 1:  # TRL gives 0 wherever there is no label.
            output[name] = torch.cat([x.new_zeros(len(x), skipped, *x.shape[2:]), x], 1)
    return moved(output, device)


def _columns_to_skip(runner: LanguageRunner, given: dict[str, object]) -> int:
    """Those before the first that predicts a label. Without its Triton kernel, TRL would run the head on them too."""
    labels = given.get("labels")
    may_trim = runner.fast_paths.trim and is_served(runner.assembly.anatomy.model.base_model)
    if not may_trim or not isinstance(labels, Tensor) or has_own_prompt(runner.model) or given.keys() & _ALSO_BY_COLUMN:
        return 0
    return int((labels[:, 1:] != IGNORED).any(0).long().argmax())
