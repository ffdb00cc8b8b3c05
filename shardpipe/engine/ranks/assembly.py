"""One rank's stage. No rank has the whole model, so the probes run on a narrow random model of its type."""

import torch
from torch import Tensor, nn

from shardpipe.compat.peft_models import is_peft
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.observers.controls import Controls
from shardpipe.engine.ranks.communicator import Communicator
from shardpipe.engine.runtime.prefetcher import Prefetchers
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import move_weight
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.placement import Placement, place
from shardpipe.partition.probing.probes import Probes


class RankAssembly(Assembly):
    has_whole_model = False

    def __init__(
        self,
        model: nn.Module,
        anatomy: Anatomy,
        placement: Placement,
        prefetchers: Prefetchers,
        controls: Controls,
        communicator: Communicator,
    ) -> None:
        self._communicator = communicator
        super().__init__(model, anatomy, placement, prefetchers, controls)

    def _place(self, model: nn.Module) -> Ties:
        if hasattr(model, "peft_config") and not is_peft(model):
            raise ValueError(
                "an adapter added after loading could not be saved across ranks: "
                "pass its config as `from_pretrained(..., peft_config=...)`."
            )
        users: dict[Tensor, set[int]] = {}
        for name, stage in self.stage_of_parts.items():
            for weight in self.anatomy.module(name).parameters():
                users.setdefault(weight, set()).add(stage)
        if any(len(stages) > 1 and stages != {0, self.last_stage} for stages in users.values()):
            raise ValueError("this model's blocks share weights, so it cannot be split across ranks: use one process.")
        own = self._communicator.stage
        self.own_weights = [weight for weight, stages in users.items() if stages == {own}]
        self.tied_weights = [weight for weight, stages in users.items() if own in stages and len(stages) > 1]
        if any(weight.is_meta for weight in (*self.own_weights, *self.tied_weights)):
            raise ValueError("a weight of this rank's stage is on `meta`: replace modules only on their own rank.")
        parts = [name for name, stage in self.stage_of_parts.items() if stage == own]
        offloaded = [self.anatomy.module(self.anatomy.blocks[i]) for i in self.placement.offloaded]
        place([(self.anatomy.module(name), self._communicator.device) for name in parts], move_weight, offloaded)
        return Ties([])

    def _probe(self) -> tuple[Probes, None]:
        probes, _ = self._probe_narrow()
        if probes.stage_objection is not None:
            raise ValueError(
                f"{type(self.anatomy.model).__name__} cannot be split across ranks, because {probes.stage_objection}. "
                "Split it in one process, without `mesh`, where the direct path can run it."
            )
        return probes, None

    def share_weights(self) -> None:
        """Make the copies of each trained weight equal: a new adapter starts from each rank's own random numbers."""
        communicator = self._communicator
        with torch.no_grad():
            for weight in (weight for weight in self.own_weights if weight.requires_grad):
                communicator.broadcast_(weight.data, communicator.peers[0], communicator.along_dp)
            for weight in (weight for weight in self.tied_weights if weight.requires_grad):
                communicator.broadcast_(weight.data, communicator.grid[0][0], communicator.both_ends)
