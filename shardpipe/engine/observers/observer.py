"""What reads or replaces values inside the model during a call: a capture, an intervention, a hidden state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from shardpipe.engine.runtime.frames import Frame, current_frame
from shardpipe.engine.runtime.ties import Ties
from shardpipe.partition.model.sites import Site, hook_at

Act = Callable[[Frame, Site, object], Tensor | None]  # Given the value at a site. A tensor that it returns replaces it.


class Observer(ABC):
    sites: list[Site]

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
        return act(frame, site, x) if frame is not None and frame.execution.observers is acts else None

    acts = [each.begin(rows, output_device) for each in observers]
    with ExitStack() as hooks:
        for observer, act in zip(observers, acts, strict=True):
            for site, module in observer.modules(model).items():
                hooks.enter_context(hook_at(site, module, partial(in_frame, act, site)))
        yield acts
