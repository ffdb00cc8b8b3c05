"""Where observers make rows differ: at the tokens that `where` selects, and from the moment of their site on.

A *moment* is a place between modules: `2 * b` is just before block `b`, and `2 * b + 1` is that block's output.
"""

from typing import NamedTuple

import numpy as np

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Call
from shardpipe.engine.observers.capture import Capture
from shardpipe.engine.observers.intervention import Intervention
from shardpipe.engine.observers.observer import Observer
from shardpipe.partition.model.sites import Site


class Mark(NamedTuple):
    tokens: np.ndarray  # [rows, positions]
    moment: int
    is_by_row: bool  # Otherwise rows that are marked alike stay together.


def is_by_row(observer: Observer, call: Call, has_gradients: bool) -> bool:
    """Whether it may give each row other values, or reads each row's own gradient."""
    if isinstance(observer, Intervention):
        return observer.by_row or call.needs_whole_rows
    return isinstance(observer, Capture) and observer.options.grad and has_gradients


def keeps_to_where(observer: Observer, assembly: Assembly) -> bool:
    """Whether rows can share all that precedes its `where`.

    An intervention then reads earlier tokens from what their forward kept: one value a site, and none from the head.
    """
    if observer.where is None or not isinstance(observer, Intervention):
        return observer.where is not None
    sites, head = list(map(assembly.own_site, observer.sites)), f"{assembly.anatomy.head}."
    moments = assembly.probes.structure.token_shaped
    return all(site in moments and moments[site].is_only and not f"{site.module}.".startswith(head) for site in sites)


def moment_of(site: Site, assembly: Assembly) -> int:
    """The last one that does not come after it."""
    site, blocks = assembly.own_site(site), assembly.anatomy.blocks
    found = assembly.probes.structure.token_shaped.get(site)
    if found is None or not found.is_only or not found.blocks:
        return 0
    block = found.blocks - 1
    return 2 * block + (site == Site(blocks[block]) and block < len(blocks) - 1)
