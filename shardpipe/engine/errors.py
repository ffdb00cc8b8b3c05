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
    # Only these frames are read: Python keeps a copy of the locals read, and one that held `error` would be a cycle.
    calls = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "_call_impl")
    owners = (frame.f_locals.get("self") for frame in calls)
    module = [None, *(names[owner] for owner in owners if isinstance(owner, nn.Module) and owner in names)][-1]
    where = place(module)
    if where is not None:
        error.add_note(f"shardpipe: raised on {where}" + (f", in {module}." if module else "."))
    if isinstance(error, torch.OutOfMemoryError):
        error.add_note(_REMEDY)


def let_go(error: BaseException) -> None:
    """Free the tensors that the traceback holds: a retry inside `except` needs their memory."""
    traceback.clear_frames(error.__traceback__)
    entry = error.__traceback__
    while entry is not None and (inner := entry.tb_next) is not None:
        if inner.tb_frame.f_code.co_freevars:  # Even a cleared frame holds what its function closes over.
            entry.tb_next = inner.tb_next
        else:
            entry = inner
            if inner.tb_frame.f_code.co_name == "_call_impl":
                inner.tb_frame.f_locals  # noqa: B018 (reading them again empties the copy that `explain` made)
