"""`intervene`: a module's output, changed in the caller's rows and columns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardpipe.engine.observers.columns import Columns, RowFunction, call_on_rows, in_callers_rows
from shardpipe.engine.observers.observer import Act, Observer
from shardpipe.engine.observers.padding import may_spoil_gradients
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.sites import Site


@dataclass(frozen=True, eq=False)
class Intervention(Observer):
    sites: list[Site]
    function: RowFunction

    def begin(self, rows: int, output_device: torch.device) -> Act:
        return in_callers_rows(self._act)

    def _act(self, name: str, x: Tensor, columns: Columns) -> Tensor:
        keys, given = columns.frame.dropout, columns.to_caller(x)
        drawn, entry = {} if keys is None else dict(vars(keys)), given.grad_fn
        new = self._result(name, given, columns)
        changed = columns.from_caller(new, x)
        if columns.has_padding and may_spoil_gradients(new, entry):
            if keys is not None:  # So that dropout draws the same masks again.
                vars(keys).update(drawn)
            safe = columns.from_caller(self._result(name, columns.filled(x), columns), x)
            if torch.allclose(safe, changed, equal_nan=True):
                changed = safe
            elif changed.isfinite().all() and not new.isfinite().all():
                raise ValueError(
                    f"the intervention on {name} makes NaN or infinity of the zeros at padding, which would reach its "
                    "gradients, and gives other results without them: add an epsilon where it divides."
                )
        if columns.frame.is_pack and changed.requires_grad:  # The function may use a tensor of its own for each row.
            changed.register_hook(columns.frame.execution.check_finite)
        return changed

    def _result(self, name: str, given: Tensor, columns: Columns) -> Tensor:
        new = call_on_rows(self.function, given, columns.rows, columns.frame, counts_dropout=True)
        if not isinstance(new, Tensor) or new.shape != given.shape:
            found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(f"the intervention on {name} returned {found}: return a tensor {tuple(given.shape)}.")
        return arrive(new, given.device).to(given.dtype)
