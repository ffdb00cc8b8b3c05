"""`intervene`: a module's input or output, changed in the caller's rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.observers.by_token import check_by_token
from shardpipe.engine.observers.columns import Columns, Part, RowFunction, call_on_rows, filled, outside, whole_rows
from shardpipe.engine.observers.observer import Act, Observer
from shardpipe.engine.observers.padding import may_spoil_gradients
from shardpipe.engine.runtime.frames import Frame, upload
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.stage_cache import Entry, Held


@dataclass(frozen=True, eq=False)
class Intervention(Observer):
    sites: list[Site]
    function: RowFunction
    where: np.ndarray | None = None
    by_row: bool = True

    def begin(self, rows: int, output_device: torch.device) -> Act:
        return partial(self._at_site, set[Site]())

    def _at_site(self, tried: set[Site], frame: Frame, site: Site, x: object) -> Tensor | None:
        """`tried` has the sites at which the function has shown, in this call, that it treats each token alone."""
        is_by_token = not self.by_row and frame.execution.trusts_by_token and frame.slots is not None
        reads_earlier, entry = self.where is not None and not is_by_token, Entry(Held.OBSERVED, id(self), str(site))
        if frame.rows is None:
            return None
        columns = Columns(frame, site, x)
        assert isinstance(x, Tensor)  # `Columns` has refused all else.
        if reads_earlier and frame.keeps is not None:
            kept = x.clone()  # The model may go on to change `x` in place.
            frame.keeps.update({} if frame.is_recomputing else {entry: kept})
        written = columns.selected(self.where)
        if self.where is not None and not written.has_tokens.any():
            return None
        with outside(frame):
            if is_by_token:
                return self._on_tokens(site, x, written, tried)
            parts = [
                (Columns(each, site, state[entry]), state[entry]) for each, state in frame.earlier if entry in state
            ]
            parts, which = [*parts, (columns, x)], written.has_tokens
            if self.where is not None:
                parts, written = [(each.of_rows(which), value) for each, value in parts], written.of_rows(which)
            return self._on_rows(site, x, parts, written)

    def _on_tokens(self, site: Site, x: Tensor, written: Columns, tried: set[Site]) -> Tensor:
        """Each slot is given once, as a row of one token, however many rows share it."""
        index = upload(np.unique(written.tokens()[1]), x.device)
        given = x.flatten(0, 1).index_select(0, index)
        if site not in tried and not written.frame.is_recomputing:
            check_by_token(self.function, given, written.frame.caller_width)
            tried.add(site)
        return x.flatten(0, 1).index_copy(0, index, self._result(site, given[:, None], written)[:, 0]).view(x.shape)

    def _on_rows(self, site: Site, x: Tensor, parts: Sequence[Part], written: Columns) -> Tensor:
        frame = written.frame
        given = x.clone() if frame.columns is None else whole_rows(parts, None)
        keys, entry = frame.dropout, given.grad_fn
        drawn = {} if keys is None else dict(vars(keys))
        new = self._result(site, given, written)
        changed = written.from_caller(new, x)
        tokens = 0 if frame.columns is None else sum(len(each.tokens()[0]) for each, _ in parts)
        if 0 < tokens < given.shape[0] * frame.caller_width and may_spoil_gradients(new, entry):
            if keys is not None:  # So that dropout draws the same masks again.
                vars(keys).update(drawn)
            safe = written.from_caller(self._result(site, filled(parts), written), x)
            if torch.allclose(safe, changed, equal_nan=True):
                changed = safe
            elif changed.isfinite().all() and not new.isfinite().all():
                raise ValueError(
                    f"the intervention on {site.module} makes NaN or infinity of the zeros at padding, which would "
                    "reach its gradients, and gives other results without them: add an epsilon where it divides."
                )
        if frame.is_pack and changed.requires_grad:  # The function may use a tensor of its own for each row.
            changed.register_hook(frame.execution.check_finite)
        return changed

    def _result(self, site: Site, given: Tensor, columns: Columns) -> Tensor:
        function = self.function if self.by_row else partial(_without_rows, self.function)
        new = call_on_rows(function, given, columns.rows, columns.frame, counts_dropout=True)
        if not isinstance(new, Tensor) or new.shape != given.shape:
            found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(
                f"the intervention on {site.module} returned {found}: return a tensor {tuple(given.shape)}."
            )
        return arrive(new, given.device).to(given.dtype)


def _without_rows(function: RowFunction, x: Tensor, _rows: Tensor | None) -> Tensor:
    return function(x, None)
