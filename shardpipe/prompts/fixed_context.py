"""The tokens that precede a search's prompt in every row, such as a system prompt. They are computed once a search."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

import torch

from shardpipe import LossOutput, Prefix, ShardedModel, SlowPathWarning
from shardpipe.prompts.encoding import Encoded, collate

_LEAST_TOKENS = 8


class FixedContext:
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._ids: list[int] | None = None
        self._prefix: Prefix | None = None

    def narrow_to(self, rows: Sequence[Encoded]) -> None:
        """Keep only what these rows, too, have before their prompts."""
        starts = [row.ids[: min(row.prompt_at, row.target_start - 1)] for row in rows]
        columns = zip(*starts, starts[0] if self._ids is None else self._ids, strict=False)
        ids = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        if ids != self._ids:
            self._ids, self._prefix = ids, None

    def call(self, method: Callable[..., LossOutput], rows: Sequence[Encoded], **arguments: object) -> LossOutput:
        """`method` on the rows. A `loss_fn` is given only the columns that follow the context."""
        ids = self._ids or []
        if len(ids) >= _LEAST_TOKENS and all(_goes_on_from(ids, row) for row in rows):
            try:
                self._prefix = self._prefix or self._model.prefill(torch.tensor(ids))
                return method(**collate([_after(len(ids), row) for row in rows]), prefix=self._prefix, **arguments)
            except ValueError as error:  # If the prefix was not the cause, the call below raises it again.
                warnings.warn(f"the rows' context is computed in each call: {error}", SlowPathWarning, stacklevel=2)
                self._ids, self._prefix = [], None
        return method(**collate(rows), **arguments)


def _goes_on_from(ids: list[int], row: Encoded) -> bool:
    return row.ids[: len(ids)] == ids and row.target_start > len(ids) and not row.earlier_targets


def _after(count: int, row: Encoded) -> Encoded:
    return replace(
        row, ids=row.ids[count:], target_start=row.target_start - count, prompt_at=max(row.prompt_at - count, 0)
    )
