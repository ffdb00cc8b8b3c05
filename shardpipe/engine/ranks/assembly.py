"""One rank's stage. No rank has the whole model, so the probes run on a narrow random model of its type."""

import torch
from torch import Tensor, nn

from shardpipe.compat.peft_models import is_peft
from shardpipe.engine.causal_lm.assembly import Assembly
from shardpipe.engine.ranks.team import Team
from shardpipe.engine.runtime.controls import Controls
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import move_weight
from shardpipe.engine.runtime.visits import Doors
from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.placement import Placement, place
from shardpipe.partition.probing.probes import Probes


class RankAssembly(Assembly):
    has_whole_model = False

    def __init__(
        self,
        model: nn.Module,
        anatomy: Anatomy,
        placement: Placement,
        doors: Doors,
        controls: Controls,
        team: Team,
    ) -> None:
        self._team = team
        super().__init__(model, anatomy, placement, doors, controls)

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
        own = self._team.stage
        self.own_weights = [weight for weight, stages in users.items() if stages == {own}]
        self.tied_weights = [weight for weight, stages in users.items() if own in stages and len(stages) > 1]
        if any(weight.is_meta for weight in (*self.own_weights, *self.tied_weights)):
            raise ValueError("a weight of this rank's stage is on `meta`: replace modules only on their own rank.")
        parts = [name for name, stage in self.stage_of_parts.items() if stage == own]
        visiting = [self.anatomy.module(self.anatomy.blocks[i]) for i in self.placement.visiting]
        place([(self.anatomy.module(name), self._team.device) for name in parts], move_weight, visiting)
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
        team = self._team
        with torch.no_grad():
            for weight in (weight for weight in self.own_weights if weight.requires_grad):
                team.broadcast_(weight.data, team.peers[0], team.along_dp)
            for weight in (weight for weight in self.tied_weights if weight.requires_grad):
                team.broadcast_(weight.data, team.grid[0][0], team.both_ends)
