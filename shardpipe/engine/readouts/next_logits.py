"""The logits that follow each row's last token, and the state from which later tokens can go on."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.readout import Needs, Piece, Readout, distinct
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.joiner import Joiner
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.model.stage_cache import Entry, State


class NextLogits(Readout["NextLogits"]):
    """Its result is itself. Across ranks, `logits` is None on those that read no piece."""

    tree: Forest  # If states are kept.

    def __init__(self, rows: TokenRows, *, keeps_state: bool) -> None:
        self.rows = rows
        self.logits: Tensor | None = None
        self.slots: dict[int, Slots] = {}  # By micro-batch.
        self.states: dict[int, list[dict[Entry, Tensor]]] = defaultdict(list)  # By virtual stage and micro-batch.
        is_last = np.arange(rows.columns.shape[1]) == rows.lengths.clip(1)[:, None] - 1
        self._places = np.where(is_last, rows.owners[:, None], -1)
        self._joiner: Joiner | None = None
        self.needs = Needs(logits=self._places, keeps_state=keeps_state)

    def keep_state(self, tree: Forest, virtual_stage: int, slots: Slots, state: State) -> None:
        self.tree, self.slots[len(self.states[virtual_stage])] = tree, slots
        self.states[virtual_stage].append(dict(state))

    def read(self, piece: Piece) -> Roots:
        places, slots = piece.placing.find(self._places)
        if len(places):
            firsts, repeats = distinct(slots)
            self._joiner = self._joiner or Joiner((self.rows.count,))
            self._joiner.add(places, piece.logits(slots[firsts]), repeats)
        return []

    def result(self, group: RankGroup) -> "NextLogits":
        self.logits = None if self._joiner is None else self._joiner.whole()
        return self


def on_every_rank(logits: Tensor | None, rows: int, group: RankGroup, device: torch.device) -> Tensor:
    """[rows, vocabulary]. A rank that has `logits` has 0 in the rows of other replicas."""
    if logits is not None and not group.spans_processes:
        return arrive(logits, device)
    width = max(group.everyone("logits", 0 if logits is None else logits.shape[1]))
    return group.summed(torch.zeros(rows, width, device=device) if logits is None else logits)
