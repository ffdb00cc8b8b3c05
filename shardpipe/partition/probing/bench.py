"""Running a few tokens through a twin of the model, whole or as stages, and comparing the results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardpipe.compat.copies import StandIn, with_parts
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.masks import Pack
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.model.stage import Move, StageModel
from shardpipe.partition.model.stage_cache import StageCache
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.model.wiring import Wiring

# The longer row has a length that no count of heads is likely to equal. The shorter starts as it does.
# A negative number is no id, but a distance from the bench's `first_id`.
LONG, SHORT, COMMON = (-5, -9, -4, -12, -7, -13, -6), (-5, -9, -4, -11), 3
PAD = (-8,)
# Rounding moves logits by less than this share of their norm; a wrong position or mask moves them by far more.
HALF_TOLERANCE = {torch.bfloat16: 8e-2, torch.float16: 2e-2}
_FP32_TOLERANCE, _TF32_TOLERANCE = 1e-4, 2e-2
_NOTHING: Mapping[str, Tensor] = {}


@dataclass(frozen=True)
class Bench:
    anatomy: Anatomy  # Of the twin.
    wiring: Wiring
    placement: Placement
    move: Move
    first_id: int
    uses_tf32: bool

    @property
    def tolerance(self) -> float:
        return HALF_TOLERANCE.get(self.anatomy.dtype, _TF32_TOLERANCE if self.uses_tf32 else _FP32_TOLERANCE)

    def ids(self, *rows: Sequence[int]) -> Tensor:
        ids = [[i if i >= 0 else self.first_id - i for i in row] for row in rows]
        return torch.tensor(ids, device=self.placement.devices[0]) % self.anatomy.vocab_size

    def embed(self, ids: Tensor) -> Tensor:
        return self.anatomy.module(self.anatomy.embedding)(ids)

    def whole(self, **inputs: object) -> Tensor:
        return self.anatomy.by_token(self.anatomy.model, **inputs)

    def alone(self, *rows: Sequence[int]) -> list[Tensor]:
        return [self.whole(input_ids=self.ids(row))[0] for row in rows]

    def soft(self, ids: Tensor, embeds: Tensor, model: nn.Module | None = None) -> Tensor:
        """The whole model, or a copy of it, given `embeds` in the way that stages give them."""
        anatomy = self.anatomy
        model = model or anatomy.model
        if not self.wiring.needs_ids:
            return anatomy.by_token(model, inputs_embeds=embeds)
        embedding = StandIn(anatomy.module(anatomy.embedding), lambda *_args, **_kwargs: embeds)
        return anatomy.by_token(with_parts(model, {anatomy.embedding: embedding}), input_ids=ids)

    def stage_models(self, *, replays: bool = False) -> list[StageModel]:
        stages = ((blocks, self.placement.devices[stage]) for stage, blocks in self.placement.virtual_stages)
        return [StageModel(self.anatomy, self.wiring, *stage, self.move, replays=replays) for stage in stages]

    def staged(
        self,
        ids: Tensor,
        caches: Sequence[StageCache] = (),
        *,
        embeds: Tensor | None = None,
        stage_models: Sequence[StageModel] = (),
        pack_table: Tensor | None = None,
        placing: Mapping[str, Tensor] = _NOTHING,
        images: Mapping[str, Tensor] = _NOTHING,
    ) -> Tensor:
        anatomy, devices, move = self.anatomy, self.placement.devices, self.move
        first = self.wiring.first_position
        passed: Sequence[Tensor] = (self.embed(ids) if embeds is None else embeds,)
        for stage, (device, stage_model) in enumerate(zip(devices, stage_models or self.stage_models(), strict=True)):
            pack = None if pack_table is None else Pack(*move(pack_table, device))
            given = {name: move(x, device) for name, x in placing.items()} | dict(images if stage == 0 else {})
            if pack is not None:
                given["position_ids"] = pack.positions[None, -ids.shape[1] :] + (first or 0)
            elif first is not None and caches and "position_ids" not in given:
                given["position_ids"] = (
                    torch.arange(ids.shape[1], device=device)[None] + first + caches[0].get_seq_length()
                )
            if self.wiring.takes_ids(stage == 0):
                given["input_ids"] = move(ids, device)
            passed = stage_model([move(x, device) for x in passed], caches[stage] if caches else None, pack, **given)
        if anatomy.task is not Task.LM:
            return passed[0]
        after_head = StageModel.after_blocks(anatomy, self.wiring, devices[-1], move, after_head=True)
        return after_head(anatomy.head_module(passed[0]))

    def comparable(self, x: Tensor) -> Tensor:
        """A shift of all logits means nothing, unlike one of a hidden state."""
        x = x.detach().cpu().float()
        return x.log_softmax(-1).clamp(min=-1e4) if self.anatomy.task is Task.LM else x

    def agree(self, logits: Tensor, expected: Tensor) -> bool:
        actual, wanted = self.comparable(logits), self.comparable(expected)
        spread = (wanted - wanted.mean(-1, keepdim=True)).norm()
        # Logits are rounded at their own size, and GPT-2's lie near -100.
        grid = torch.finfo(self.anatomy.dtype).eps / 2 * expected.cpu().float().clamp(min=-1e4).norm()
        return actual.shape == wanted.shape and bool((actual - wanted).norm() <= self.tolerance * spread + grid + 1e-5)
