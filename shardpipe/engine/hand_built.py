"""The parts of a step for hand-built stages. Nothing is known of their tokens, so each row is a leaf of the tree."""

from collections.abc import Collection, Sequence
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.compat.modes import active_checkpoint
from shardpipe.compat.transforms import active_transform
from shardpipe.engine.call import Call
from shardpipe.engine.facts import facts_of_call
from shardpipe.engine.fast_paths import DirectPathWarning, FastPaths
from shardpipe.engine.inputs.tensor_rows import TensorRows, as_tuple
from shardpipe.engine.jobs.hand_built import HandBuiltJob
from shardpipe.engine.observers.capture import check_captures
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.readout import Needs
from shardpipe.engine.run import Runner
from shardpipe.engine.runtime.block_wrapper import BlockWrapper
from shardpipe.engine.runtime.joiner import rows_by_group, whole_groups
from shardpipe.engine.runtime.report import Report
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import check_routes, move_weight
from shardpipe.partition.decision import Decision, decide
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.tree import Forest, grow
from shardpipe.partition.model.placement import Device, as_device, check_present, place
from shardpipe.partition.model.state import ModelState
from shardpipe.partition.rules import PIPELINE

HandBuiltStages = Sequence[tuple[Device, nn.Module]]
_MICRO_BATCHES_A_STAGE = 4  # Nothing is known of these modules' costs. This keeps the stages at least 80% busy.


def is_hand_built(stages: object) -> TypeGuard[HandBuiltStages]:
    given = list(stages) if isinstance(stages, Collection) else []
    is_pair = [isinstance(each, tuple | list) and len(each) == 2 for each in given]
    return bool(given) and all(is_pair) and all(isinstance(module, nn.Module) for _, module in given)


class HandBuiltRunner(Runner[TensorRows]):
    def __init__(self, stages: HandBuiltStages, fast_paths: FastPaths) -> None:
        modules = [module for _, module in stages]
        if len(set(modules)) < len(stages):
            raise ValueError("one module is given as two stages: wrap each use in its own `nn.Sequential`.")
        super().__init__(nn.Sequential(*modules), [as_device(device) for device, _ in stages], fast_paths, RankGroup())
        self.stages = dict(enumerate(modules))
        check_present(self.devices)
        check_routes(self.devices)
        self._assemble()

    def _assemble(self) -> None:
        parts = [(module, i, self.devices[i]) for i, module in self.stages.items()]
        with torch.inference_mode(False):
            place([(module, device) for module, _, device in parts], move_weight)
            self._ties = Ties(parts)
        for module, stage, device in parts:
            BlockWrapper(module, stage, device, self._ties, self.controls)
        self.state = ModelState(self.model)

    def refresh(self) -> None:
        if not self.state.is_current():
            earlier, self.state = self.state, ModelState(self.model)
            if self.state.structure != earlier.structure:
                self._assemble()

    def stage_of(self, name: str) -> int | None:
        return int(name.partition(".")[0])

    def read_rows(self, call: Call) -> TensorRows:
        for name, value in call.inputs.items():
            if name != "input_ids" and (isinstance(value, Tensor) or value):
                raise TypeError(f"hand-built stages take one tensor or tuple of tensors, and no `{name}`.")
        tensors = as_tuple(call.inputs["input_ids"], "the input", None)
        check_captures(call.observers, frees_graph=not call.keeps_graph)
        is_training = any(self.state.training[1:])  # The first module is our own list of the stages.
        return TensorRows(call, tensors, self.output_device(call.output_device, tensors[0]), is_training)

    def decide(self, rows: TensorRows, needs: Needs) -> Decision:
        # A backward that stages run themselves never reaches a checkpoint around the call.
        transform = active_transform() or (None if rows.call.method == "forward_backward" else active_checkpoint())
        return decide(facts_of_call(self, rows, transform))

    def grow_tree(self, rows: TensorRows, needs: Needs, decision: Decision) -> Forest:
        return grow(np.zeros((rows.count, 0), dtype=np.int64), np.ones(rows.count, dtype=np.int64), rows.groups)

    def lay_out(self, rows: TensorRows, needs: Needs, tree: Forest, decision: Decision) -> tuple[Layout, Decision]:
        """A group stays in one micro-batch, even if that makes it larger than the others."""
        size = rows.call.micro_batch_size or -(-rows.count // (_MICRO_BATCHES_A_STAGE * len(self.devices)))
        groups = rows_by_group(np.array(tree.tree.groups or range(rows.count)))
        stacks = whole_groups(groups, rows.count if decision.is_direct else size)
        return Layout(tuple(MicroBatch(tuple(stack), 0, 1, (len(stack), 1)) for stack in stacks)), decision

    def pipelined_job(
        self, rows: TensorRows, needs: Needs, tree: Forest, layout: Layout, decision: Decision
    ) -> HandBuiltJob:
        self.report(Report("hand-built stages", layout))
        return HandBuiltJob(self, self._ties, rows, tree, layout, decision)

    def direct_job(self, rows: TensorRows, decision: Decision) -> HandBuiltJob:
        if not rows.call.is_nested:
            reason = decision.reasons[PIPELINE]
            self.warn_once(f"this call runs as one micro-batch, because {reason}.", DirectPathWarning)
        tree = self.grow_tree(rows, Needs(), decision)
        return self.pipelined_job(rows, Needs(), tree, *self.lay_out(rows, Needs(), tree, decision))
