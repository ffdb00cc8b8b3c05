"""The direct path: the model's own forward, with no overlap, for all that the pipelined path cannot take."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.engine.inputs.classified_rows import ClassifiedRows
from shardpipe.engine.inputs.documents import (
    as_transformers_packs,
    document_keywords,
    documents_error,
    leak_between_documents,
)
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.jobs.job import executing
from shardpipe.engine.jobs.own_forward import OwnForward, row_groups
from shardpipe.engine.jobs.pooling import Pooling
from shardpipe.engine.observers.early_stop import EarlyStop, find_stop
from shardpipe.engine.ranks.group import Outcome
from shardpipe.engine.readouts.head import Head
from shardpipe.engine.readouts.own_loss import with_own_loss
from shardpipe.engine.readouts.readout import Needs, Piece, Readout
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Execution, Stopped, upload
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.joiner import Placing
from shardpipe.engine.runtime.runtime import Runtime
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.decision import Decision
from shardpipe.partition.model.tasks import LAST_STATE
from shardpipe.partition.rules import row_statistic

_Result = tuple[ModelOutput | None, Tensor, np.ndarray]  # The model's output, its states, and each position's slot.


class DirectJob:
    """It runs in the caller's thread, where the caller's hooks and modes are, and gives the readout one piece."""

    def __init__(self, runtime: Runtime, model: nn.Module, rows: TokenRows, decision: Decision) -> None:
        """`model` is the wrapped one, or the one under a PEFT prompt."""
        assembly, batch, call = rows.assembly, rows.batch, rows.call
        self._runtime, self._rows, self._stop = runtime, rows, find_stop(assembly, call)
        self._field = assembly.anatomy.task.field if call.backbone is None else LAST_STATE
        if decision.facts.own_loss:
            batch = with_own_loss(batch, call.num_items_in_batch, assembly.probes.takes_shifted_labels)
        leak = leak_between_documents(assembly, batch) if batch.has_documents else None
        if leak is not None:
            is_whole = batch.cache is not None or batch.has_custom_mask or decision.facts.watching.changes
            if is_whole or batch.keywords.keys() - document_keywords(batch):
                raise documents_error(leak)
            batch = replace(batch, keywords={})
        elif batch.has_documents:
            batch = as_transformers_packs(batch)
        module = model if call.backbone is None else assembly.anatomy.module(call.backbone)
        self._forward = OwnForward(assembly, module, batch, self._stop)
        self._groups = self._row_groups(leak, row_statistic(decision.facts))

    def _row_groups(self, leak: str | None, statistic: str | None) -> list[np.ndarray] | None:
        """The rows that run together, without their padding; None if the batch can run as it is."""
        rows = self._rows
        counts = rows.lengths - rows.batch.prompt_length
        if statistic and self._forward.needs_single_rows(statistic):
            return list(np.flatnonzero(counts)[:, None])
        if leak is not None:
            self._runtime.warn_once(f"the documents of packed rows run apart, because {leak}.")
        elif rows.batch.past is not None and rows.batch.first.any():  # Its padding would lie after the prefix.
            if rows.batch.keywords:
                name = next(iter(rows.batch.keywords))
                raise ValueError(f"on the direct path `prefix` and `{name}` need rows that are padded on the right.")
        elif not statistic and self._forward.must_run_apart():
            self._runtime.warn_once(
                "rows of different lengths run apart, because this model's results change with padding."
            )
        else:
            return None
        return row_groups(rows.assembly.probes, counts)

    def run(self, readout: Readout[object], gradients: Gradients | None) -> Outcome:
        runtime, rows, assembly = self._runtime, self._rows, self._rows.assembly
        last, roots = assembly.last_stage, Roots()
        readout.start({last: assembly.devices[last]}, runtime.group.weight)
        pooling = [Pooling(rows, is_whole=self._groups is None)] if isinstance(rows, ClassifiedRows) else []
        observers = [EarlyStop(assembly, self._stop), *pooling]
        with executing(runtime, rows, assembly.ties, None, gradients, observers) as execution:
            with runtime.explained():
                if self._stop is not None:
                    self._until_stop(execution)
                    return Outcome()
                output, states, table = (self._whole if self._groups is None else self._apart)(execution, readout.needs)
            placing = Placing(np.arange(len(table)), 0, table)
            roots = readout.read(Piece(last, placing, states, Head(), roots.extend, output=output)) + roots
            if roots and gradients is not None:
                with runtime.explained():
                    gradients.backward_whole(roots)
        return Outcome()

    def _until_stop(self, execution: Execution) -> None:
        for group in [None] if self._groups is None else self._groups:
            with suppress(Stopped):
                self._forward.whole(execution, 0) if group is None else self._run_group(execution, group)

    def _whole(self, execution: Execution, needs: Needs) -> _Result:
        rows, width = self._rows, self._rows.batch.splice.mask.shape[1]
        output = self._forward.whole(execution, self._last_columns(needs))
        states = arrive(output[self._field], rows.assembly.devices[-1])
        if isinstance(rows, ClassifiedRows):
            return output, states, rows.at_scored(rows.owners)
        columns = rows.spliced - (width - states.shape[1])
        return output, states.flatten(0, 1), rows.places(np.where(rows.is_token, columns, -1), states.shape[1])

    def _last_columns(self, needs: Needs) -> int:
        """For the model's `logits_to_keep`, where no other column is needed."""
        rows, count = self._rows, self._rows.batch.kept.shape[-1]
        if needs.logits is None or needs.losses is not None or rows.call.observers or count >= rows.batch.shape[1]:
            return 0
        return count if (rows.spliced[needs.logits >= 0] >= rows.batch.splice.mask.shape[1] - count).all() else 0

    def _apart(self, execution: Execution, needs: Needs) -> _Result:
        """Of each group's states, only those that the readout needs are kept."""
        rows, parts, table = self._rows, list[Tensor](), np.full(self._rows.is_token.shape, -1)
        wanted = [places >= 0 for places in (needs.logits, needs.losses) if places is not None]
        is_needed = rows.is_token if needs.every_position or not wanted else np.logical_or.reduce(wanted)
        for group in self._groups or ():
            states = arrive(self._run_group(execution, group)[self._field], rows.assembly.devices[-1])
            row, position = np.nonzero(is_needed[group])
            table[group[row], position] = sum(map(len, parts)) + np.arange(len(row))
            index = np.stack([row] if isinstance(rows, ClassifiedRows) else [row, position])
            parts.append(states[upload(index, states.device).unbind()])
        return None, torch.cat(parts), table

    def _run_group(self, execution: Execution, group: np.ndarray) -> ModelOutput:
        columns = self._rows.columns[group]
        return self._forward.unpadded(
            execution, self._rows.owners[group], columns[columns >= 0].reshape(len(group), -1)
        )
