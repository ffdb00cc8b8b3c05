"""What each stage computes when lines take one new token. A micro-batch is a group of lines."""

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Execution, Frame, upload
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.joiner import Joiner
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.model.in_place import window_in
from shardpipe.partition.model.line_cache import Lines


class DecodingWork:
    """For the executor. It lasts for all the steps that go on from one context."""

    gradients: Gradients | None = None
    execution: Execution
    layout: Layout

    def __init__(self, runner: LanguageRunner, groups: list[Lines], loop_rows: np.ndarray, *, in_place: bool) -> None:
        """`loop_rows` has each line's row in the loop."""
        assembly = self._assembly = runner.assembly
        self.groups, self.loop_rows, self._stages, self._owners = groups, loop_rows, runner.stages, runner.owning_stages
        self._in_place, self._window, self.virtual_stage_count = (
            in_place,
            window_in(assembly.anatomy),
            len(self._owners),
        )
        own = (i for i, stage in enumerate(self._owners) if stage in runner.local_stages)
        self._stage_models = {i: assembly.stage_model(i) for i in own}
        self._after_head = assembly.model_after_blocks(after_head=True)

    def begin(self, execution: Execution, ids: np.ndarray) -> None:
        """`ids` has the newest token of each of the loop's rows."""
        shapes = [(len(each.lines), 1) for each in self.groups]
        self.layout = Layout(tuple(MicroBatch(range(lines), 0, 1, (lines, width)) for lines, width in shapes))
        self.execution, self._ids = execution, ids
        self._logits: Joiner | None = None

    def end(self) -> Tensor | None:
        """The logits, if this process has the head."""
        for lines in self.groups:
            lines.steps += 1
        return None if self._logits is None else self._logits.whole()

    def forward(self, virtual_stage: int, index: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        assembly, lines, stage = self._assembly, self.groups[index], self._owners[virtual_stage]
        anatomy, wiring, device = assembly.anatomy, assembly.probes.wiring, assembly.devices[stage]
        placing = lines.placing(wiring.first_position, anatomy.keywords, device)
        if wiring.takes_ids(is_first=True):
            placing["input_ids"] = self._new_ids(lines, device)
        cache = lines.stage_cache(virtual_stage, in_place=self._in_place, window=self._window)
        with self._frame(stage, lines).entered():
            inputs = inputs or (anatomy.module(anatomy.embedding)(self._new_ids(lines, device)),)
            stage_model = self._stage_models[virtual_stage]
            result = self._stages[stage](*inputs, stage_model=stage_model, stage_cache=cache, **placing)
        return (result,) if isinstance(result, Tensor) else result

    def finish(self, stage: int, index: int, outputs: tuple[Tensor, ...]) -> Roots:
        anatomy, lines = self._assembly.anatomy, self.groups[index]
        with self._frame(stage, lines).entered():
            logits = self._after_head(anatomy.head_module(outputs[0]))
        self._logits = self._logits or Joiner((len(self._ids),))
        self._logits.adopt(self.loop_rows[lines.lines], logits[:, 0], np.arange(len(logits)))
        return []

    def release(self, virtual_stage: int, index: int) -> Roots:
        return []

    def _new_ids(self, lines: Lines, device: torch.device) -> Tensor:
        return upload(self._ids[self.loop_rows[lines.lines], None], device)

    def _frame(self, stage: int, lines: Lines) -> Frame:
        rows = self.loop_rows[lines.lines]
        return Frame(self.execution, stage, rows, np.zeros((len(rows), 1), dtype=np.int64), caller_width=1)
