"""The readouts of `model(...)` and of a backbone: results on one graph, in the output that the model itself gives."""

import dataclasses
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import ModelOutput

from shardpipe.compat.late_cache import LateCache
from shardpipe.engine.inputs.batch import IGNORED, Batch
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.inputs.classified_rows import ClassifiedRows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.observers.early_stop import find_stop
from shardpipe.engine.observers.hidden_states import Fields, HiddenStates, as_fields, from_fields
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.readouts.head import Head
from shardpipe.engine.readouts.logits import Logits
from shardpipe.engine.readouts.losses import Labels, divisor_of
from shardpipe.engine.readouts.own_loss import check_row_labels, model_output, whole_loss
from shardpipe.engine.readouts.readout import Needs, Piece, Readout
from shardpipe.engine.readouts.rerun import Rerun
from shardpipe.engine.readouts.state_gradients import Results, with_ancestry
from shardpipe.engine.run import Runner
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import LoopRows
from shardpipe.engine.runtime.gradients import together
from shardpipe.engine.runtime.joiner import Joiner, Placing
from shardpipe.partition.model.anatomy import CACHE_NAMES
from shardpipe.partition.model.tasks import LAST_STATE
from shardpipe.partition.probing.output_sites import OutputSites


def output_readout(runner: Runner[TokenRows], rows: TokenRows) -> Readout[ModelOutput]:
    if rows.call.stops:
        return _NoOutput(rows)
    return _ModelOutput(runner, rows) if rows.call.backbone is None else _BackboneOutput(runner, rows)


class _Parts(NamedTuple):
    own: ModelOutput | None  # The model's, if it ran on the whole batch.
    logits: Tensor | None  # Of a backbone, its last hidden state.
    token_losses: Tensor | None  # Of the labels that `logits` do not predict.


class _PartsReadout(Readout[_Parts]):
    def __init__(self, rows: TokenRows) -> None:
        has_logits = rows.call.return_logits or rows.batch.labels is None
        self.from_logits, others = _split_labels(rows.batch, has_logits)
        self._logits = Logits(rows) if has_logits else None
        self._labels = None if others is None else Labels(rows, others)
        self._losses = Joiner(rows.batch.shape, rows.assembly.devices[-1])
        self._own: ModelOutput | None = None
        self.needs = Needs(
            logits=None if self._logits is None else self._logits.needs.logits,
            losses=None if self._labels is None else self._labels.places,
            every_position=bool(rows.recorded_keywords),
        )

    def read(self, piece: Piece) -> Roots:
        self._own = cast(ModelOutput | None, piece.output)
        if self._logits is not None:
            self._logits.read(piece)
        if self._labels is not None and not piece.may_skip(self._labels.places):
            places, _, losses = self._labels.losses(piece)
            self._losses.add(places, losses)
        return []

    def result(self, group: RankGroup) -> _Parts:
        logits = None if self._logits is None else self._logits.result(group)
        return _Parts(self._own, logits, None if self._labels is None else self._losses.whole())


class _Output(Readout[ModelOutput]):
    """Stages collect the hidden states that the model's own forward would return."""

    def __init__(self, runner: Runner[TokenRows], rows: TokenRows) -> None:
        self._runner, self._rows, self._parts = runner, rows, _PartsReadout(rows)
        self._hidden: HiddenStates | None = None

    def hidden_states(self) -> HiddenStates | None:
        if isinstance(found := self._rows.output_sites, OutputSites):
            self._hidden = HiddenStates(self._rows, found)
        return self._hidden

    def _on_one_graph(
        self, logits: Tensor | None, losses: Tensor | None, device: torch.device | None
    ) -> tuple[Fields, Tensor | None, Tensor | None]:
        """The fields that stages collected, the logits and the token losses."""
        hidden = self._hidden
        results: Results = together(*([] if hidden is None else hidden.whole()), logits, losses)
        results = results if device is None else moved(results, device)
        if hidden is not None and torch.is_grad_enabled() and len(hidden.sites) + self.needs.head > 1:
            again = partial(_results_from, Rerun(self._runner, self._rows), hidden.found)
            results = with_ancestry(results, len(hidden.sites), self._rows.batch.splice.mask, again)
        *states, logits, losses = results
        return {} if hidden is None else as_fields(hidden.found, states), logits, losses


class _ModelOutput(_Output):
    """Its loss hangs on the very logits that the caller gets, so that a hook on those sees their gradient."""

    def __init__(self, runner: Runner[TokenRows], rows: TokenRows) -> None:
        labels = rows.batch.labels
        counts = np.ones(1) if labels is None else labels != IGNORED
        self._by_row = rows.labels if isinstance(rows, ClassifiedRows) else None
        if isinstance(rows, ClassifiedRows) and rows.labels is not None:
            check_row_labels(runner.model, rows)
            counts = rows.labels.counts
        self._divisor = divisor_of(rows.call, counts)
        super().__init__(runner, rows)
        self.needs = self._parts.needs

    def read(self, piece: Piece) -> Roots:
        return self._parts.read(piece)

    def result(self, group: RankGroup) -> ModelOutput:
        own, logits, losses = self._parts.result(group)
        device = self._rows.output_device
        fields, logits, losses = self._on_one_graph(logits, losses, device)
        own = self._rows.assembly.probes.output_type(**fields) if fields else own
        if self._rows.batch.splice.lead and own is not None and own.get("hidden_states"):
            own.hidden_states = tuple(map(self._rows.batch.splice.without_lead, own.hidden_states))
        if self._parts.from_logits is not None and logits is not None:
            losses = self._losses_of(logits, self._parts.from_logits) + (0 if losses is None else losses)
        if self._by_row is not None and logits is not None:
            row_losses = self._by_row.losses(logits[:, 0])
        elif losses is not None:
            row_losses = losses.sum(1)
        else:
            return model_output(self._rows, own, device, None, logits, None)
        loss = whole_loss(self._rows.assembly.anatomy.model, own, row_losses.sum() / self._divisor)
        return model_output(self._rows, own, device, loss, logits, losses, row_losses)

    def _losses_of(self, logits: Tensor, labels: np.ndarray) -> Tensor:
        """The joined logits are one more piece."""
        rows = self._rows
        placing = Placing(np.arange(len(rows.owners)), 0, rows.places(rows.columns, labels.shape[1]))
        places, _, losses = Labels(rows, labels).losses(Piece(0, placing, logits.flatten(0, 1), Head(), list))
        joiner = Joiner(labels.shape, logits.device)
        joiner.add(places, losses)
        return joiner.whole()


class _BackboneOutput(_Output):
    """Its states stay on the devices that made them. By default it has a cache, which few callers read."""

    needs = Needs(every_position=True)

    def read(self, piece: Piece) -> Roots:
        return self._parts.read(piece) if self._hidden is None else []

    def result(self, group: RankGroup) -> ModelOutput:
        rows, anatomy = self._rows, self._rows.assembly.anatomy
        if self._hidden is None:
            own, last, _ = self._parts.result(group)
            kind, fields = BaseModelOutputWithPast if own is None else type(own), {**(own or {}), LAST_STATE: last}
        else:
            kind, (fields, _, _) = self._hidden.found.kind, self._on_one_graph(None, None, None)
        if (
            fields.get("router_logits") and anatomy.head
        ):  # TRL adds their loss to one that it computes beside the head's weight.
            fields["router_logits"] = moved(fields["router_logits"], next(anatomy.head_module.parameters()).device)
        config = vars(anatomy.module(rows.call.backbone or "")).get("config", anatomy.model.config).get_text_config()
        cache_name = next((field.name for field in dataclasses.fields(kind) if field.name in CACHE_NAMES), None)
        is_unsaid = rows.call.inputs.get("use_cache") is None and not rows.batch.uses_cache
        if cache_name is not None and is_unsaid and getattr(config, "use_cache", False):
            fields[cache_name] = LateCache(partial(_cache_from, Rerun(self._runner, rows)))
        return kind(**fields)


class _NoOutput(Readout[ModelOutput]):
    """For `capture(stop=True)`. If the model cannot stop before its head, that is what is captured."""

    def __init__(self, rows: TokenRows) -> None:
        self._kind = rows.assembly.probes.output_type if rows.call.backbone is None else BaseModelOutputWithPast
        self.needs = Needs() if find_stop(rows.assembly, rows.call) else Logits(rows).needs

    def read(self, piece: Piece) -> Roots:
        return []

    def result(self, group: RankGroup) -> ModelOutput:
        return self._kind()


def _split_labels(batch: Batch, has_logits: bool) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The labels that the returned logits predict, and the others, such as those that the prompt predicts."""
    if batch.labels is None or not has_logits or not np.array_equal(batch.kept, np.arange(batch.shape[1])):
        return None, batch.labels
    if batch.labels_are_shifted:
        return batch.labels, None
    follows_prompt = batch.splice.follow_soft_tokens
    others = np.where(follows_prompt, batch.labels, IGNORED)
    return np.where(follows_prompt, IGNORED, batch.labels), others if (others != IGNORED).any() else None


def cache_and_logits_from(
    again: Rerun, remedy: str, loop: LoopRows | None = None, **keywords: object
) -> tuple[Cache, Tensor | None]:
    own, logits, _ = again.run(_PartsReadout, "its cache", remedy, loop, **keywords, use_cache=True)
    if not isinstance(cache := cache_in(own or {}), Cache):
        raise RuntimeError(f"this model's cache cannot be made after the call: {remedy}.")
    return cache, logits


def _cache_from(again: Rerun) -> Cache:
    return cache_and_logits_from(again, "pass `use_cache=True` to the call")[0]


def _results_from(again: Rerun, found: OutputSites) -> Results:
    own, logits, losses = again.run(_PartsReadout, "the gradient to a hidden state", "use `capture(..., grad=True)`")
    assert own is not None  # Rows that must run apart have raised, since hidden states are asked for.
    return [*from_fields(found, own), logits, losses]
