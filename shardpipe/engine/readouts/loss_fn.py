"""Running the caller's `loss_fn` on whole rows and whole groups, which may lie in several micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from shardpipe.compat.lazy_output import LazyOutput
from shardpipe.engine.joiner import Gathered, Losses, call_loss_fn, rows_by_group, whole_groups
from shardpipe.engine.readouts.readout import Reader, Readout, Wanted
from shardpipe.engine.runtime.frames import upload
from shardpipe.partition.layout.demand import loss_fn_tokens
from shardpipe.partition.layout.slots import Slots


@dataclass
class _Held:
    """A micro-batch whose rows have not all reached `loss_fn`. Its results go there cut from its graph, by `share`."""

    slots: Slots
    states: Tensor
    share: Callable[[Tensor], Tensor]
    losses: Callable[[Tensor, Wanted], tuple[Tensor, Tensor]]
    reader: Reader

    @cached_property
    def shared_states(self) -> Tensor:
        return self.share(self.states)

    @cached_property
    def token_losses(self) -> tuple[Wanted, Tensor]:
        wanted = self.reader.wanted_losses(self.slots)
        return wanted, self.share(self.losses(self.states, wanted)[1])


class LossFnCalls:
    """Each call's backward runs at once, as far as the micro-batches' results, so its logits do not outlive it."""

    def __init__(
        self, reader: Reader, readout: Readout, stage: int, lengths: np.ndarray, most_rows: int | None
    ) -> None:
        assert readout.loss_fn is not None
        self._reader, self._readout, self._loss_fn, self._stage = reader, readout, readout.loss_fn, stage
        self._lengths, self._most_rows = lengths, most_rows
        self._groups = np.arange(len(lengths)) if readout.groups is None else readout.groups
        self._rows, self._missing = rows_by_group(self._groups), np.bincount(self._groups)
        self._held: dict[int, _Held] = {}

    def losses(
        self, micro_batch: int, slots: Slots, states: Tensor, share: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Rows and their losses, for all groups that this micro-batch makes whole."""
        losses = partial(self._reader.losses, self._stage, summed=False)
        self._held[micro_batch] = _Held(slots, states, share, losses, self._reader)
        ended = self._groups[slots.rows[self._lengths[slots.rows] <= slots.start + slots.table.shape[1]]]
        np.subtract.at(self._missing, ended, 1)
        most = self._most_rows or loss_fn_tokens(len(states)) // len(self._reader.tokens.batch.kept)
        whole = (self._rows[group] for group in np.unique(ended[self._missing[ended] == 0]))
        for rows in map(np.array, whole_groups(whole, most)):
            yield rows, call_loss_fn(self._loss_fn, self._output(rows, states.device), rows, states.device)

    def release(self, micro_batch: int) -> None:
        del self._held[micro_batch]

    def _output(self, rows: np.ndarray, device: torch.device) -> LazyOutput:
        held = [each for each in self._held.values() if np.isin(each.slots.rows, rows).any()]
        in_our_modes = _present_modes(device)
        logits, token_losses = partial(self._logits, rows, held), partial(self._token_losses, rows, held)
        out = LazyOutput.of(in_our_modes(logits), in_our_modes(token_losses))
        if not self._reader.head.is_plain:  # `loss_fn` could switch the head's adapter off before it reads them.
            _ = out.logits, out.token_losses
        return out

    def _logits(self, rows: np.ndarray, held: list[_Held]) -> Tensor:
        reader, device = self._reader, held[0].states.device
        wanted = [reader.wanted_logits(each.slots, rows) for each in held]
        picked = [x.shared_states.index_select(0, upload(w.slots, device)) for x, w in zip(held, wanted, strict=True)]
        kept = len(reader.tokens.batch.kept)
        places = np.concatenate([_places(rows, each.rows) * kept + each.columns for each in wanted])
        values = reader.head.logits(torch.cat(picked))
        if np.array_equal(places, np.arange(len(rows) * kept)):
            return values.view(len(rows), kept, -1)
        logits = Gathered(len(rows), kept)
        logits.add(places, values)
        return logits.whole()

    def _token_losses(self, rows: np.ndarray, held: list[_Held]) -> Tensor | None:
        if self._readout.labels is None:
            return None
        width, device = self._readout.labels.shape[1], held[0].states.device
        result = Losses((len(rows), width), device)
        for wanted, losses in (each.token_losses for each in held):
            own = np.flatnonzero(np.isin(wanted.rows, rows))
            result.add(_places(rows, wanted.rows[own]) * width + wanted.columns[own], losses[upload(own, device)])
        return result.whole()


def _places(rows: np.ndarray, some: np.ndarray) -> np.ndarray:
    """The index in `rows` of each of `some`."""
    order = np.argsort(rows)
    return order[np.searchsorted(rows, some, sorter=order)]


def _present_modes(device: torch.device) -> ContextDecorator:
    """A decorator: what `loss_fn` first reads under its own `no_grad` or `autocast` must still be the call's result."""
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    cast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextmanager
    def restored() -> Iterator[None]:
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]), torch.autocast(device.type, *cast):
            yield

    return restored()
