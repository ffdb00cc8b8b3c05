"""Hidden states and the like: read from modules as micro-batches pass, and put in the model's own output."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.observers.observer import Act, Observer
from shardpipe.engine.runtime.frames import Frame
from shardpipe.engine.runtime.joiner import Joiner, Placing
from shardpipe.partition.model.sites import Site
from shardpipe.partition.probing.output_sites import OutputSites

Fields = dict[str, object]


class HiddenStates(Observer):
    """As on the direct path, they have columns for a soft prompt too. They are 0 at padding."""

    def __init__(self, rows: TokenRows, found: OutputSites) -> None:
        self.found, self.sites, self._anatomy = found, list(found.sites), rows.assembly.anatomy
        shape = rows.batch.splice.mask.shape
        self._places = rows.places(np.where(rows.is_token, rows.spliced, -1), shape[1])
        self._joiners = {site: Joiner(shape) for site in self.sites}
        self._flat: set[Site] = set()  # Where the model has one axis for rows and tokens, as in a router's logits.

    def modules(self, model: nn.Module) -> Mapping[Site, nn.Module]:
        return super().modules(self._anatomy.model)

    def begin(self, rows: int, output_device: torch.device) -> Act:
        return _note

    def collect(self, placing: Placing, values: dict[Site, Tensor]) -> None:
        """After a stage's forward. Takes them out of `values`, which a recomputed block would keep alive."""
        places, slots = placing.find(self._places)
        while values:
            site, x = values.popitem()
            if site in self._joiners:
                if x.ndim == 2:
                    self._flat.add(site)
                self._joiners[site].add(places, x if x.ndim == 2 else x.flatten(0, 1), slots)

    def whole(self) -> list[Tensor]:
        joined = {site: joiner.whole() for site, joiner in self._joiners.items()}
        return [x.flatten(0, 1) if site in self._flat else x for site, x in joined.items()]


def _note(frame: Frame, site: Site, x: object) -> None:
    """It makes no tensor, since a recomputed block must save the same ones both times."""
    if frame.records is not None and not frame.is_recomputing:
        assert isinstance(x, Tensor)
        frame.records[site] = x


def as_fields(found: OutputSites, values: Sequence[Tensor | None]) -> Fields:
    """`values` are in the order of `found.sites`."""
    at: dict[Site | None, Tensor | None] = dict(zip(found.sites, values, strict=True))
    return {name: at[x] if isinstance(x, Site) else tuple(map(at.get, x)) for name, x in found.fields.items()}


def from_fields(found: OutputSites, output: ModelOutput) -> list[Tensor]:
    """The reverse, for an output of the direct path."""
    at: dict[Site | None, Tensor] = {}
    for name, sites in found.fields.items():
        at.update([(sites, output[name])] if isinstance(sites, Site) else zip(sites, output[name], strict=True))
    return [at[site] for site in found.sites]
