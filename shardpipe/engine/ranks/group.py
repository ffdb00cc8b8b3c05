"""The processes that run a model together. One process is a group of one, in which there is nothing to exchange."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.observers.controls import Controls
from shardpipe.engine.runtime.clipping import gradient_norms
from shardpipe.engine.runtime.executor import Links, thread_links
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.prefetcher import Prefetchers
from shardpipe.engine.runtime.restart import RowNotFinite
from shardpipe.partition.decision import Decision
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.placement import Placement

RowsT = TypeVar("RowsT", bound=Rows)
NeedsT = TypeVar("NeedsT")
LayOut = Callable[[RowsT, NeedsT, Forest, Decision], tuple[Layout, Decision]]
Linked = tuple[Mapping[int, Links], Callable[[], None]]  # By virtual stage, and what wakes all who wait on them.


class Outcome(NamedTuple):
    """What a job leaves in this process, beside what its readout holds."""

    is_finite: bool = True  # No line that held several rows has a NaN.
    gradients: Gradients | None = None
    inputs: Sequence[Tensor] = ()  # The caller's prompt and `inputs_embeds`.
    input_leaves: Sequence[Tensor] = ()  # Where their gradients gather.


class RankGroup:
    """`MeshGroup` overrides each method, for one stage a process."""

    spans_processes = False
    gradients_type = Gradients
    weight = 1.0  # Of this process's results in the present step.

    def local_stages(self, count: int) -> Sequence[int]:
        """Those that this process runs."""
        return range(count)

    def placed(self, placement: Placement) -> Placement:
        """With the devices as this process knows them."""
        return placement

    def assemble(
        self, model: nn.Module, anatomy: Anatomy, placement: Placement, prefetchers: Prefetchers, controls: Controls
    ) -> Assembly:
        return Assembly(model, anatomy, placement, prefetchers, controls)

    def stepping(self) -> AbstractContextManager[None]:
        """Around a step. An error in one process ends it in all."""
        return nullcontext()

    def agree(self, rows: RowsT, decision: Decision) -> tuple[RowsT, Decision]:
        """Check that all were given the same call, and settle on one decision and one set of dropout seeds."""
        return rows, decision

    def own_part(self, tree: Forest) -> Forest:
        """Replicas of the model divide the tree."""
        return tree

    def choose(
        self, lay_out: LayOut[RowsT, NeedsT], rows: RowsT, needs: NeedsT, tree: Forest, decision: Decision
    ) -> tuple[Layout, Decision]:
        """One process of a pipeline lays the tree out for all of them."""
        return lay_out(rows, needs, tree, decision)

    def links(self, owners: Sequence[int], devices: Sequence[torch.device]) -> AbstractContextManager[Linked]:
        """For one job. `owners` has each virtual stage's stage."""
        links, wake = thread_links([devices[stage] for stage in owners])
        return nullcontext((dict(enumerate(links)), wake))

    def add_up(self, rows: Rows, outcome: Outcome) -> None:
        """Sum the gradients and captures that several processes have parts of."""
        if not outcome.is_finite:
            raise RowNotFinite(rows.seeds)

    def summed(self, x: Tensor) -> Tensor:
        """A result of which each process has computed some entries, and has 0 in the others."""
        return x

    def everyone(self, doing: str, value: int) -> list[int]:
        """Each process's `value`."""
        return [value]

    def of_first_rank(self, doing: str, x: Tensor) -> Tensor:
        """For a few integers or flags that each process has worked out for itself."""
        return x

    def check_same(self, doing: str, values: Mapping[str, object]) -> None:
        """Raise unless all processes have these, which are by the name that an error gives them."""

    def note_replicated(self, tensor: Tensor) -> None:
        """Told of a tensor that functions on any stage may use."""

    def gradient_norms(self, model: nn.Module, order: float, device: torch.device) -> list[Tensor]:
        """Of all the model's gradients, each once."""
        return gradient_norms(model.parameters(), order, device)
