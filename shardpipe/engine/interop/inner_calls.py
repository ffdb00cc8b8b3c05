"""Turning a call of a backbone, or of the wrapped model itself, into a call of the sharded model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.compat.peft_models import calling_wrapper
from shardpipe.engine.call import Call
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.inputs.documents import documents_error
from shardpipe.engine.interop.adapters import adds_tokens, forward_objection
from shardpipe.engine.interop.backbones import Arguments, odd_argument
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.readouts.model_output import output_readout
from shardpipe.partition.model.tasks import Task


def serve_inner_call(
    sharded: nn.Module,
    runner: LanguageRunner,
    make_call: Callable[[Arguments], Call],
    module: nn.Module,
    backbone: str | None,
    arguments: Callable[[], Arguments],
) -> ModelOutput | None:
    """None if the module's own forward must take the call, as the wrapped model's does unless it is observed."""
    is_observed = bool(runner.controls.observers())
    if (runner.is_nested or backbone is None) and not is_observed:
        return None
    is_classifiers = backbone is not None and runner.assembly.anatomy.task is Task.CLASSIFIER
    if is_classifiers and not runner.is_nested and adds_tokens(calling_wrapper(sharded)):
        raise ValueError(
            "PEFT's prefix tuning would go around this classifier's forward, and pool in another way: "
            "add the adapter before sharding."
        )
    is_under_peft = backbone is None and module is not runner.model
    if is_under_peft and (adds_tokens(runner.model) or forward_objection(runner.model)):
        return None  # `model(...)` would do the part of PEFT's wrapper as well.
    inputs = _with_plain_positions(arguments())
    if odd := odd_argument(inputs):
        reason = f"`{odd}` is in a form that only the model's own forward reads"
        if is_observed:
            raise ValueError(f"`capture` and `intervene` cannot follow this call, because {reason}.")
        if _has_restart(inputs) and not runner.assembly.probes.keeps_documents_apart(1):
            raise documents_error(f"{reason}, where a document would see the one before it")
        if not inputs.get("use_cache") and cache_in(inputs) is None:
            runner.warn_of_direct_path(reason)
        return None
    return runner.run(replace(make_call(inputs), backbone=backbone), partial(output_readout, runner))


def _with_plain_positions(inputs: Arguments) -> Arguments:
    """Models that place images have positions on several axes. For text alone they are all the same."""
    positions = inputs.get("position_ids")
    if isinstance(positions, Tensor) and positions.ndim == 3 and (positions == positions[:1]).all():
        return inputs | {"position_ids": positions[0]}
    return inputs


def _has_restart(inputs: Arguments) -> bool:
    """Whether positions on several axes all go back to 0 within a row."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if not isinstance(positions, Tensor) or positions.ndim != 3:
        return False
    is_zero = (positions == 0).all(0).cpu()
    has_mask = isinstance(mask, Tensor) and mask.shape == is_zero.shape
    return bool(((is_zero & cast(Tensor, mask).bool().cpu() if has_mask else is_zero).sum(1) > 1).any())
