"""What each hand-built stage computes for each micro-batch: any modules, chained, with rows on axis 0."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardpipe.engine.inputs.tensor_rows import TensorRows, as_tuple
from shardpipe.engine.jobs.job import executing
from shardpipe.engine.ranks.group import Outcome
from shardpipe.engine.readouts.head import Head
from shardpipe.engine.readouts.readout import Piece, Readout
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Execution, Frame, upload
from shardpipe.engine.runtime.gradients import Gradients, together
from shardpipe.engine.runtime.joiner import Placing
from shardpipe.engine.runtime.runtime import Runtime
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.decision import Decision
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest


@dataclass(frozen=True)
class HandBuiltJob:
    runtime: Runtime
    ties: Ties
    rows: TensorRows
    tree: Forest
    layout: Layout
    decision: Decision

    def run(self, readout: Readout[object], gradients: Gradients | None) -> Outcome:
        runtime, facts, last = self.runtime, self.decision.facts, len(self.runtime.devices) - 1
        readout.start({last: runtime.devices[last]}, runtime.group.weight)
        with executing(runtime, self.rows, self.ties, self.layout, gradients) as execution:
            work = _Work(self, execution, readout, gradients)
            if facts.is_nested or facts.transform:  # Only this thread will do.
                outputs: tuple[Tensor, ...] = ()
                for stage, device in enumerate(runtime.devices):
                    outputs = work.forward(stage, 0, moved(outputs, device))
                work.finish(last, 0, outputs)
            else:
                runtime.execute(work, overlaps=self.decision.allows("overlap"))
        if not any(keys and keys.draws for keys in work.keys):
            self.rows.put_seeds_back()
        return Outcome()


class _Work:
    def __init__(
        self, job: HandBuiltJob, execution: Execution, readout: Readout[object], gradients: Gradients | None
    ) -> None:
        self._stages, self._device, self._readout = job.runtime.stages, job.runtime.devices[0], readout
        self.execution, self.layout, self.gradients = execution, job.layout, gradients
        self.virtual_stage_count = len(self._stages)
        self._is_tuple = [job.rows.is_tuple] * (len(self._stages) + 1)  # Before each stage, and after the last.
        self._rows = [job.tree.longest_rows(np.array(each.leaves)) for each in self.layout.micro_batches]
        self._inputs, order = [], np.concatenate(self._rows)
        for whole in job.rows.tensors:
            ordered = whole if (np.diff(order) > 0).all() else whole[upload(order, whole.device)]
            parts = ordered.split([len(rows) for rows in self._rows])
            self._inputs.append([part if gradients is None else gradients.proxy(part, part) for part in parts])
        # One count of dropout calls runs through all stages, so masks do not depend on where the cuts are.
        self.keys = [execution.dropout_keys(rows) for rows in self._rows]

    def forward(self, stage: int, index: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rows = self._rows[index].copy()  # A capture tells one forward from the next by this array.
        if stage == 0:  # Copies, since a module may change its input in place.
            inputs = tuple(arrive(parts[index], self._device).clone() for parts in self._inputs)
        with Frame(self.execution, stage, rows, dropout=self.keys[index]).entered():
            output = self._stages[stage](inputs if self._is_tuple[stage] else inputs[0])
        self._is_tuple[stage + 1] = isinstance(output, tuple)
        outputs = as_tuple(output, f"the output of stage {stage}", len(rows))
        return together(*outputs) if self.gradients is None else outputs

    def finish(self, stage: int, index: int, outputs: tuple[Tensor, ...]) -> Roots:
        rows, roots = self._rows[index], Roots()
        placing, output = Placing(rows, 0, np.arange(len(rows))[:, None]), outputs if self._is_tuple[-1] else outputs[0]
        return self._readout.read(Piece(stage, placing, outputs[0], Head(), roots.extend, output=output)) + roots

    def release(self, stage: int, index: int) -> Roots:
        return []  # No micro-batch reads another.
