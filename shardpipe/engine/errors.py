"""Telling the user where an error arose, on the original exception."""

import traceback
from collections.abc import Callable

import torch
from torch import nn

_REMEDY = (
    "To use less memory, pass a smaller `micro_batch_size`, set `recompute=True`, or give this stage fewer blocks "
    "(`stages` or `max_memory`). `model(...)` keeps every activation; `forward_backward` and `score` do not."
)


def explain(error: Exception, model: nn.Module, place: Callable[[str | None], str | None]) -> None:
    """Add the innermost module in the traceback, and `place(its name)`, to `error`."""
    names = {module: name for name, module in model.named_modules() if name}
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    module = [None, *(names[owner] for owner in owners if isinstance(owner, nn.Module) and owner in names)][-1]
    where = place(module)
    if where is not None:
        error.add_note(f"shardpipe: raised on {where}" + (f", in {module}." if module else "."))
    if isinstance(error, torch.OutOfMemoryError):
        error.add_note(_REMEDY)
        traceback.clear_frames(error.__traceback__)  # A retry inside `except` needs the memory that they hold.
