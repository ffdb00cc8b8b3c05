"""What reads or replaces values inside the model during a call: a capture, an intervention, a hidden state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.engine.runtime.frames import Frame, current_frame
from shardpipe.engine.runtime.ties import Ties
from shardpipe.partition.model.sites import Site, hook_at

Act = Callable[[Frame, Site, object], Tensor | None]  # Given the value at a site. A tensor that it returns replaces it.


class Observer(ABC):
    sites: list[Site]
    where: np.ndarray | None = None  # [rows, tokens]: those that it keeps or changes, if not all.

    @abstractmethod
    def begin(self, rows: int, output_device: torch.device) -> Act:
        """What to do at the sites in one call, or in one step of `generate`, on so many of the caller's rows."""

    def modules(self, model: nn.Module) -> Mapping[Site, nn.Module]:
        """Looked up for each call, since an adapter may have replaced them."""
        return {site: model.get_submodule(site.module) for site in self.sites}


Observers = Sequence[Observer]


@contextmanager
def observing(
    model: nn.Module, ties: Ties, observers: Observers, rows: int, output_device: torch.device
) -> Iterator[list[Act]]:
    """Put hooks on the sites. They act only in frames whose `Execution.observers` is what this yields."""

    def in_frame(act: Act, site: Site, x: object) -> Tensor | None:
        frame = current_frame(ties)
        is_ours = frame is not None and frame.execution.observers is acts
        return act(frame, site, x) if frame is not None and is_ours and site != frame.deferred else None

    acts = [each.begin(rows, output_device) for each in observers]
    with ExitStack() as hooks:
        for observer, act in zip(observers, acts, strict=True):
            for site, module in observer.modules(model).items():
                hooks.enter_context(hook_at(site, module, partial(in_frame, act, site)))
        yield acts


def observed(observers: Observers, frame: Frame, site: Site, x: Tensor) -> Tensor:
    """What the hooks would have made of `x`, at a site that a frame has deferred. `observers` are the caller's."""
    for observer, act in zip(observers, cast(Sequence[Act], frame.execution.observers), strict=False):
        if site in observer.sites and (new := act(frame, site, x)) is not None:
            x = new
    return x


def read_where(where: object) -> np.ndarray | None:
    if where is None:
        return None
    if not isinstance(where, Tensor | np.ndarray) or torch.as_tensor(where).dtype != torch.bool or where.ndim != 2:
        found = (
            f"{where.dtype} {tuple(where.shape)}" if isinstance(where, Tensor | np.ndarray) else type(where).__name__
        )
        raise TypeError(f"`where` must be a boolean tensor of [rows, tokens], and is {found}.")
    return torch.as_tensor(where).cpu().numpy().copy()


def check_where(observers: Observers, real: np.ndarray) -> None:
    """`real` is False at the call's padding."""
    for where in (each.where for each in observers if each.where is not None):
        if where.shape != real.shape:
            raise ValueError(
                f"`where` has shape {where.shape} but must have the inputs' shape, {real.shape}, without columns for "
                "a prompt or prefix: open another `with` for a batch of another shape."
            )
        for row, column in np.argwhere(where & ~real)[:1]:
            raise ValueError(f"`where` is True at row {row}, column {column}, which is padding: select only tokens.")
