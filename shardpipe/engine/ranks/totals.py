"""What each rank holds once its stage has run, and over which ranks each thing is summed."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import TypedDict

from torch import Tensor

from shardpipe.engine.observers.capture import Capture
from shardpipe.engine.ranks.agreement import Fingerprint, fingerprint
from shardpipe.engine.ranks.assembly import RankAssembly
from shardpipe.engine.ranks.communicator import Communicator, RankError
from shardpipe.engine.ranks.group import Outcome
from shardpipe.engine.ranks.sums import RankGradients, filled_gradients, sum_all_


class TotalsNote(TypedDict):
    """What a rank tells the others before they sum."""

    has_gradient: dict[str, list[bool]]  # For each leaf, by kind of leaf.
    has_run: bool
    is_finite: bool
    along_dp: list[list[int | str]]  # Shapes and dtypes.
    closed_over: list[Fingerprint]


def anyone(flags: Iterable[Sequence[bool]]) -> list[bool]:
    return [any(column) for column in zip(*flags, strict=True)]


class Totals:
    def __init__(
        self,
        communicator: Communicator,
        assembly: RankAssembly,
        outcome: Outcome,
        replicated: Sequence[Tensor],
        captures: Sequence[Capture],
        *,
        is_spare: bool,
    ) -> None:
        self._communicator, self._gradients, self._is_finite = communicator, outcome.gradients, outcome.is_finite
        self._leaves = {"own": assembly.own_weights, "tied": assembly.tied_weights, "inputs": outcome.input_leaves}
        self._closed_over: dict[Tensor, Tensor] = {}
        if isinstance(outcome.gradients, RankGradients):
            weights = set(assembly.anatomy.model.parameters())
            self._leaves["known"] = outcome.gradients.known_to_all(outcome.inputs, replicated, weights)
            self._closed_over = outcome.gradients.closed_over(weights | set(self._leaves["known"]))
        has_backward = outcome.gradients is not None
        captured = [x for each in captures if communicator.replicas > 1 for x in each.summable(has_backward)]
        for x in captured if is_spare else ():
            x.zero_()
        self._along_dp = [*captured, *self._closed_over.values()]

    def note(self) -> TotalsNote:
        return {
            "has_gradient": {name: [x.grad is not None for x in leaves] for name, leaves in self._leaves.items()},
            "has_run": self._gradients is not None and self._gradients.has_run,
            "is_finite": self._is_finite,
            "along_dp": [[*x.shape, str(x.dtype)] for x in self._along_dp],
            "closed_over": [fingerprint(x.reshape(1, -1)) for x in self._closed_over],
        }

    def add_up(self, notes: Sequence[TotalsNote]) -> None:
        communicator = self._communicator
        _check_can_be_summed(communicator, notes)
        sum_all_(communicator, self._along_dp, communicator.along_dp)
        if self._gradients is None:
            return
        self._gradients.has_run = any(note["has_run"] for note in notes)

        def gradients(name: str, holders: Iterable[TotalsNote]) -> list[Tensor]:
            return filled_gradients(self._leaves[name], anyone(note["has_gradient"][name] for note in holders))

        sum_all_(communicator, gradients("own", [notes[rank] for rank in communicator.peers]), communicator.along_dp)
        if self._leaves["tied"]:
            sum_all_(
                communicator,
                gradients("tied", [note for note in notes if note["has_gradient"]["tied"]]),
                communicator.both_ends,
            )
        for group in (communicator.along_dp, communicator.along_pp):
            sum_all_(communicator, gradients("known", notes), group)
        for grad in gradients("inputs", notes):
            communicator.spread_(grad, 0)


def _check_can_be_summed(communicator: Communicator, notes: Sequence[TotalsNote]) -> None:
    for stage, peers in enumerate(zip(*communicator.grid, strict=True)):
        if any(notes[rank]["along_dp"] != notes[peers[0]]["along_dp"] for rank in peers):
            raise RankError(
                f"the replicas of stage {stage} captured, or closed over, different tensors, so these cannot be "
                "summed: use the same captures, interventions and `loss_fn` on every rank, and pass a tensor that only "
                "some rows use through `model.replicate`."
            )
    for (one, a), (other, b) in combinations(enumerate(communicator.grid[0]), 2):
        if any(each in notes[b]["closed_over"] for each in notes[a]["closed_over"]):
            raise RankError(
                f"functions on stages {one} and {other} seem to use the same tensor, and each rank would get only its "
                "own share of the gradient: before the call, pass it through `model.replicate` on every rank."
            )
