"""Generating for rows that cannot share a forward: each group has its own, without padding, and its own cache.

transformers' loop still runs once, on the whole batch, so your processors, criteria and streamers see what they expect.
"""

import copy
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardpipe.engine.generation.step import Forward, Inputs, SplicedRows
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.inputs.splice import Splice
from shardpipe.engine.jobs.own_forward import row_groups
from shardpipe.engine.runtime.frames import Execution, Frame, upload
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.rope import reset_rope

Prepare = Callable[..., Inputs]  # A model's `prepare_inputs_for_generation`.


def keeps_own_state(model: nn.Module) -> bool:
    """RecurrentGemma's modules hold a part of the cache, so groups that take turns must each send whole rows."""
    return any(hasattr(type(module), "_setup_cache") for module in model.modules())


def no_cache() -> NoReturn:
    raise ValueError(
        "these rows generated apart, each group with a cache of its own, so there is none to go on from: "
        "pass the whole text again without a cache, or pad on the left."
    )


class StepApart:
    """Is given the arguments of `prepare`, with whole rows of ids, and calls it for each group."""

    def __init__(self, forward: Forward, batch: Batch, prepare: Prepare) -> None:
        self._forward, self._batch, self._prepare = forward, batch, prepare
        self._groups: list[_Group] = []
        self._input_width = 0  # Of the loop's ids, which have no columns for `inputs_embeds`.

    def __call__(self, inputs: Inputs) -> CausalLMOutputWithPast:
        ids = inputs["input_ids"]
        if not self._groups:
            self._input_width, rows = ids.shape[1], self._forward.callers_rows(len(ids))
            for group in row_groups(self._forward.runner.assembly.probes, self._batch.counts):
                places = np.flatnonzero(np.isin(rows, group))
                self._groups.append(_Group(self._forward, self._batch, self._prepare, places, rows[places], inputs))
        new = ids[:, self._input_width :].cpu().numpy()
        with self._forward.observed(len(ids)) as execution:
            parts = torch.cat([group.logits(execution, new[group.places]) for group in self._groups])
        index = upload(np.concatenate([group.places for group in self._groups]), parts.device)
        return CausalLMOutputWithPast(logits=parts.new_zeros(len(ids), *parts.shape[1:]).index_copy(0, index, parts))


class _Group:
    def __init__(
        self, forward: Forward, batch: Batch, prepare: Prepare, places: np.ndarray, rows: np.ndarray, first: Inputs
    ) -> None:
        """`places` are its rows in the loop's batch, `rows` the caller's, and `first` the loop's first inputs."""
        self.places, self._prepare, self._width = places, prepare, batch.shape[1]
        self._anatomy, self._device = forward.runner.assembly.anatomy, forward.runner.devices[0]
        self._columns = np.nonzero(batch.real[rows])[1].reshape(len(rows), -1)
        splice = Splice(np.ones(self._columns.shape, dtype=bool), batch.prompt_length, batch.splice.at[rows])
        self._spliced = SplicedRows(forward, rows, splice)
        self._ids = self._columns[:, :0] if batch.ids is None else batch.ids[rows[:, None], self._columns]
        self._new: np.ndarray | None = None  # The tokens generated before the last forward.
        self._cache: Cache | None = copy.deepcopy(cache_in(first))  # It is still empty.
        self._keywords: Inputs = {name: first[name] for name in ("use_cache", "logits_to_keep") if name in first}
        if keeps_own_state(self._anatomy.model):
            self._cache, self._keywords["use_cache"] = None, False
        if first.get("position_ids") is not None:  # The window replaces it.
            self._keywords["position_ids"] = torch.zeros_like(first["position_ids"][..., :1])
        if batch.embeds is not None:
            embeds = arrive(batch.finite_embeds(), self._device)
            self._keywords["inputs_embeds"] = embeds[
                upload(rows[:, None], self._device), upload(self._columns, self._device)
            ]

    def logits(self, execution: Execution, new: np.ndarray) -> Tensor:
        """[rows, 1, vocabulary], after the input and the `new` tokens."""
        is_first = self._new is None
        self._follow_beams(new)
        inputs = self._prepare(
            upload(np.concatenate([self._ids, new], 1), self._device),
            next_sequence_length=None if is_first or self._cache is None else 1,
            is_first_iteration=is_first,
            **self._keywords | ({} if self._cache is None else {self._anatomy.cache_keyword: self._cache}),
        )
        window = self._spliced.window(inputs)
        columns, width = [window.token_columns, window.columns], window.width
        if window.holds_input:
            width = self._width + new.shape[1]
            added = np.broadcast_to([*range(self._width, width), -1], (len(new), new.shape[1] + 1))
            columns = [np.take_along_axis(np.concatenate([self._columns, added], 1), x, 1) for x in columns]
        if self._anatomy.rope_limit is not None:
            reset_rope(self._anatomy.model)  # A longer group may have run just now.
        before, after = (Frame(execution, None, self._spliced.rows, x, width) for x in columns)
        output = self._spliced.run(window, before, after, inputs | {"return_dict": True})
        self._cache = cache_in(output) if self._keywords.get("use_cache") else None
        return output["logits"][:, -1:]

    def _follow_beams(self, new: np.ndarray) -> None:
        """A beam goes on from the one, of the same row, whose tokens it has."""
        earlier, self._new = self._new, new
        if earlier is None or self._cache is None or np.array_equal(earlier, new[:, :-1]):
            return
        rows = self._spliced.rows
        parents = [((earlier == own[:-1]).all(1) & (rows == row)).argmax() for row, own in zip(rows, new, strict=True)]
        self._cache.reorder_cache(upload(np.array(parents), self._device))
