"""Hidden states and the like: read from modules as micro-batches pass, and put in the model's own output."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from transformers.utils import ModelOutput

from shardpipe.engine.inputs.rows import Tokens
from shardpipe.engine.joiner import Gathered
from shardpipe.engine.runtime.frames import Frame
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.model.sites import Site
from shardpipe.partition.probing.output_sites import OutputSites

Fields = dict[str, object]


def note_record(frame: Frame, site: Site, x: object) -> None:
    """The hook. It makes no tensor, since a recomputed block must save the same ones both times."""
    if frame.records is not None and not frame.is_recomputing:
        assert isinstance(x, Tensor)
        frame.records[site] = x


class Records:
    """As on the direct path, they have columns for a soft prompt too. They are 0 at padding."""

    def __init__(self, sites: Sequence[Site], tokens: Tokens) -> None:
        self._tokens, self._shape = tokens, tokens.batch.splice.mask.shape
        self._gathered = {site: Gathered(*self._shape) for site in sites}
        self._shapes: dict[Site, tuple[int, ...]] = {}

    def add(self, slots: Slots, values: dict[Site, Tensor]) -> None:
        """Takes them out of `values`, which a recomputed block would keep alive."""
        positions = slots.start + np.arange(slots.table.shape[1])
        row, offset = np.nonzero((slots.table >= 0) & (positions < self._tokens.lengths[slots.rows, None]))
        rows = slots.rows[row]
        places = rows * self._shape[1] + self._tokens.first[rows, 0] + positions[offset]
        while values:
            site, x = values.popitem()
            if site not in self._gathered:
                continue
            is_flat = x.ndim == 2  # As a router's logits are.
            self._shapes[site] = (-1, x.shape[1]) if is_flat else (*self._shape, *x.shape[2:])
            self._gathered[site].add(places, x if is_flat else x.flatten(0, 1).flatten(1), slots.table[row, offset])

    def whole(self) -> list[Tensor]:
        return [each.whole().view(self._shapes[site]) for site, each in self._gathered.items()]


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
