"""From a checked call to the work of the pipelined path: its tree, its declined fast paths, and its layout."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Options
from shardpipe.engine.decision import Declines, Watching, find_declines
from shardpipe.engine.demand import find_demand, find_forest, needed_lengths
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.images import PlacedImages
from shardpipe.engine.inputs.rows import Tokens
from shardpipe.engine.observers.capture import Observers
from shardpipe.engine.readouts.head import Head
from shardpipe.engine.readouts.readout import Reader, Readout
from shardpipe.engine.runtime.frames import Call
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.planning.sizing import Sizer
from shardpipe.partition.probing.output_sites import OutputSites
from shardpipe.partition.probing.probes import Randomness

_LEAST_PROBED_KEYS = 16


@dataclass(frozen=True)
class Prepared:
    """A call that has passed its checks."""

    batch: Batch
    call: Call
    options: Options
    groups: np.ndarray | None
    counts: np.ndarray  # What each row adds to the divisor of the loss.
    divisor: float
    output_device: torch.device
    randomness: Randomness
    observers: Observers
    watching: Watching
    stops: bool  # A capture ends the call before it has any result.
    is_direct: bool
    images: PlacedImages | None
    records: OutputSites | None  # What stages must collect for the output, such as hidden states.


@dataclass(frozen=True)
class Work:
    reader: Reader
    readout: Readout
    declines: Declines
    forest: Forest

    @classmethod
    def of(cls, assembly: Assembly, prepared: Prepared, readout: Readout, paths: FastPaths) -> "Work":
        batch, watching = prepared.batch, prepared.watching
        tokens = Tokens(batch, prepared.images)
        declines = find_declines(assembly, tokens, prepared.options, readout, watching, prepared.randomness, paths)
        reader = Reader(tokens, Head(assembly, prepared.call, paths, is_watched=watching.head), readout.labels)
        lengths = needed_lengths(assembly, reader, readout, watching, declines)
        forest = find_forest(reader.tokens, lengths, readout.groups, declines, nests=not prepared.options.is_repeat)
        return cls(reader, readout, declines, forest)

    def laid_out(self, assembly: Assembly, sizer: Sizer, prepared: Prepared) -> tuple[Layout, Declines]:
        """Packs are probed only once they are chosen, and at about their size, which may decline them after all."""
        demand = find_demand(assembly, self.forest, self.reader, self.readout, prepared.watching, self.declines)
        declines = self.declines
        while True:
            layout = sizer.layout(
                demand, micro_batch_size=prepared.options.micro_batch_size, recompute=prepared.call.recompute
            )
            keys = max((each.keys for each in layout.micro_batches if each.is_pack), default=0)
            probed = max(1 << (keys - 1).bit_length(), _LEAST_PROBED_KEYS)
            if not keys or assembly.probes.may_pack(probed):
                return layout, declines if not keys else self.declines
            demand = replace(demand, pack_limit=probed // 2 if probed > _LEAST_PROBED_KEYS else 0)
            declines = declines | {"pack": f"this model gives other logits in a pack of {probed} tokens"}
