"""Telling the user where an error arose, on the original exception."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardpipe.compat.calls import running_modules

_REMEDY = (
    "To use less memory, pass a smaller `micro_batch_size`, set `recompute=True`, or give this stage fewer blocks "
    "(`stages` or `max_memory`). `model(...)` keeps every activation; `forward_backward` and `score` do not."
)


def explain(error: Exception, model: nn.Module, place: Callable[[str | None], str | None]) -> None:
    """Add the innermost module in the traceback, and `place(its name)`, to `error`."""
    names = {module: name for name, module in model.named_modules() if name}
    module = [None, *(names[each] for each in running_modules(error.__traceback__) if each in names)][-1]
    where = place(module)
    if where is not None:
        error.add_note(f"shardpipe: raised on {where}" + (f", in {module}." if module else "."))
    if isinstance(error, torch.OutOfMemoryError):
        error.add_note(_REMEDY)


def let_go(error: BaseException) -> None:
    """Turn the traceback below the `with` that caught `error` into text.

    Its frames hold the call's tensors, even when cleared, and a retry inside `except` needs their memory.
    """
    entry = error.__traceback__ and error.__traceback__.tb_next
    if entry is not None and entry.tb_next is not None:
        error.add_note("It was raised at:\n" + "".join(traceback.format_tb(entry.tb_next, limit=-3)).rstrip())
        entry.tb_next = None


@contextmanager
def letting_go() -> Iterator[None]:
    """For the outermost frame of a call, which holds no tensor of its own."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        let_go(error)
        raise
