"""A call: the caller's arguments, with the model's settings filled in. Nothing changes one once it is made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypedDict, cast

import torch
from torch import Tensor
from torch.amp import GradScaler
from transformers.utils import ModelOutput

from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.observers.observer import Observers
from shardpipe.engine.runtime.frames import LoopRows

Value = Tensor | tuple[Tensor, ...]  # What a hand-built stage takes and gives.
LossFunction = Callable[[ModelOutput, Tensor], Tensor] | Callable[[Value, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Call:
    inputs: Mapping[str, object]  # The batch, and keywords for the model.
    method: str = "forward"  # Or "forward_backward", "score" or "generate".
    backbone: str | None = None  # The inner module that is called in place of the model.
    micro_batch_size: int | None = None
    sets_micro_batch_size: bool = False  # The call did, and so agrees to plain hooks firing for each micro-batch.
    output_device: torch.device | None = None
    return_logits: bool = True
    num_items_in_batch: float | Tensor | None = None
    row_seeds: Tensor | None = None
    loss_fn: LossFunction | None = None
    groups: Tensor | None = None
    grad_scaler: GradScaler | None = None
    observers: Observers = ()  # The captures and interventions that it must serve.
    is_nested: bool = False  # A hook, an observer or a `loss_fn` makes it, inside another call.
    loop: LoopRows | None = None  # In `generate`, if its rows are the loop's.
    loop_option: str | None = None  # An option of `generate` that needs the model's own forward and cache.
    # Why it runs a second time, if it does.
    has_nan: bool = False  # In a line that held several rows.
    switches_model: bool = False  # Users' code changed the mode or the adapter while other stages were running.
    needs_whole_rows: bool = False  # An intervention with `by_row=False` does not treat each token alone.
    is_rerun: bool = False  # It has ended, and its caller wants something that only the direct path gives.

    @property
    def keeps_graph(self) -> bool:
        """It is `model(...)` or a backbone's call, whose backward is the caller's."""
        return self.method == "forward"

    @property
    def stops(self) -> bool:
        """A capture ends it before it has any result."""
        return any(each.options.stop for each in captures_in(self.observers))


class CallSettings(TypedDict):
    """The keywords of a call that are fields of `Call`, and not part of its `inputs`."""

    micro_batch_size: int | None
    return_logits: bool | None
    num_items_in_batch: float | Tensor | None
    row_seeds: Tensor | None


def take_settings(arguments: dict[str, object]) -> CallSettings:
    return cast(CallSettings, {name: arguments.pop(name, None) for name in CallSettings.__annotations__})


def check_micro_batch_size(size: object) -> None:
    if size is not None and (not isinstance(size, int) or isinstance(size, bool) or size < 1):
        raise ValueError(f"`micro_batch_size` is {size!r}: give a number of rows from 1 up, or None to have it chosen.")
