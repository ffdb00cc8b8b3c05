"""What the caller wants from the last stage. A readout is written once, and reads the pieces of any job.

To add one, subclass `Readout`, and hand `runner.run` a function that makes it from the call's rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.observers.hidden_states import HiddenStates
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.head import Head
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.joiner import Placing
from shardpipe.partition.layout.slots import Slots
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.model.stage_cache import State

_Result_co = TypeVar("_Result_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a readout will ask of its pieces. Tokens after the last that it needs in a row are not computed."""

    # Each is [rows, positions]: the place in the result that a position fills, or -1.
    logits: np.ndarray | None = None
    losses: np.ndarray | None = None
    every_position: bool = False  # No token may be left out, as for the hidden states that an observer collects.
    loss_fn_columns: int = 0  # Of the logits that a `loss_fn` may read for each row.
    keeps_state: bool = False  # Later tokens will go on from each row's last one.
    may_lend: bool = False  # It can read some pieces on the first stage, which then runs the head for them.

    @property
    def head(self) -> bool:
        return self.logits is not None or self.losses is not None


def _as_is(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Piece:
    """The end of one forward: of a micro-batch, or on the direct path of the whole batch."""

    stage: int
    placing: Placing
    states: Tensor  # [slots, ...]: what `head` is still to turn into logits.
    head: Head
    go_back: Callable[[Roots], object]  # Starts a backward that ends at the results of `share`, or later goes on.
    share: Callable[[Tensor], Tensor] = _as_is  # For a result that is used together with those of later pieces.
    ended: np.ndarray | None = None  # Which of `placing.rows` end here. None if all are whole, and so are their groups.
    output: object = None  # The model's own, or the last hand-built stage's.
    is_optional: bool = False  # Later pieces read it, and so give it a backward even if it holds no result.

    def may_skip(self, wanted: np.ndarray) -> bool:
        """Whether it fills none of these places, and need not be read for its gradient of zeros either."""
        return self.is_optional and not len(self.placing.find(wanted)[0])

    def logits(self, slots: np.ndarray) -> Tensor:
        """[slots, vocabulary]"""
        return self.head.logits(self.states.index_select(0, upload(slots, self.states.device)))

    def token_losses(self, slots: np.ndarray, targets: np.ndarray, *, summed: bool) -> tuple[Tensor, Tensor]:
        """As `Head.losses`. Rows that share a slot often share its label too, and the head then runs once."""
        firsts, repeats = distinct(slots * (targets.max(initial=0) + 1) + targets)
        index, labels = upload(np.stack([slots[firsts], targets[firsts]]), self.states.device)
        total, losses = self.head.losses(self.stage, self.states, index, labels, summed=summed and repeats is None)
        if repeats is None:
            return total, losses
        losses = losses[upload(repeats, losses.device)]
        return losses.sum(), losses.detach() if summed else losses


class Readout(ABC, Generic[_Result_co]):
    needs = Needs()

    def start(self, devices: Mapping[int, torch.device], weight: float) -> None:
        """Before the job: where pieces will end, by stage, and what to multiply this process's gradients by."""

    def hidden_states(self) -> HiddenStates | None:
        """Asked by a pipelined job, which then collects them as micro-batches pass."""
        return None

    def keep_state(self, tree: Forest, virtual_stage: int, slots: Slots, state: State) -> None:
        """If `needs.keeps_state`: what each micro-batch in turn leaves on a virtual stage."""

    @abstractmethod
    def read(self, piece: Piece) -> Roots:
        """Keep what is wanted of a piece, in its stage's thread.

        A pipelined job calls this only if `needs` has logits or losses. It returns the roots of the piece's backward:
        pairs of a tensor, such as a sum of losses, and the gradient to it.
        """

    @abstractmethod
    def result(self, group: RankGroup) -> _Result_co:
        """After the job, in the caller's thread."""


def distinct(values: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray | None]:
    """An index of the distinct values, and for each value its place among those; None if no value is repeated."""
    if (values[1:] > values[:-1]).all():
        return slice(None), None
    _, firsts, repeats = np.unique(values, return_index=True, return_inverse=True)
    return (slice(None), None) if len(firsts) == len(values) else (firsts, repeats)
