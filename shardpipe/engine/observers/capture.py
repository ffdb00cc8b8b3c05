"""`capture`: a module's values from all micro-batches, joined in the caller's rows and columns."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardpipe.compat.offshoots import offshoot
from shardpipe.compat.transforms import is_batched
from shardpipe.engine.observers.columns import Columns, RowFunction, call_on_rows, in_callers_rows, outside, whole_rows
from shardpipe.engine.observers.observer import Act, Observer, Observers
from shardpipe.engine.observers.padding import without_nan_from_padding
from shardpipe.engine.runtime.frames import Frame
from shardpipe.engine.runtime.gradients import scaffold
from shardpipe.engine.runtime.joiner import Joiner, PendingRows
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.layout.demand import loss_fn_tokens
from shardpipe.partition.model.sites import Site

_Key = tuple[str, int, bool]  # A module's name, which of its uses in a forward, and whether it is the gradient.


@dataclass(frozen=True)
class CaptureOptions:
    """The keywords of `capture`."""

    fn: RowFunction | None
    grad: bool
    device: torch.device | None
    stop: bool
    graph: bool
    steps: bool


class Collected(Mapping[str, Tensor]):
    """Tensors for the whole batch, by module name. Micro-batches are joined when a name is first read.

    With `like`, a name is left out until it has all the rows that it has there, since a backward may end early.
    """

    def __init__(self, rows: int = 0, device: torch.device | None = None, like: "Collected | None" = None) -> None:
        self._rows, self._device, self._like = rows, device, like
        self._joiners: dict[str, Joiner] = {}
        self._counts: dict[str, np.ndarray] = {}  # How often each row has come.
        self._whole: dict[str, Tensor] = {}
        self.unselected: np.ndarray | bool = False  # The rows that get no gradient, as `where` has no token of theirs.

    def expect(self, name: str) -> None:
        if name not in self._counts:
            self._counts[name] = np.zeros(self._rows, dtype=np.int64)

    def add(self, name: str, rows: np.ndarray, part: Tensor) -> None:
        self._joiners.setdefault(name, Joiner((self._rows,), self._device)).add(rows, part)
        self._counts[name][rows] += 1

    def repeat_rows(self, copies: int) -> None:
        self._whole = {name: x.repeat_interleave(copies, 0) for name, x in self.items()}

    def _has(self, name: str) -> bool:
        counts = self._counts.get(name)
        if counts is None or not counts.any():
            return False
        return self._like is None or len(np.unique(counts[(self._like._counts[name] > 0) > self.unselected])) <= 1

    def __getitem__(self, name: str) -> Tensor:
        if not self._has(name):
            raise KeyError(f"nothing was captured for {name!r}; there are {list(self)}.")
        if name in self._joiners:
            whole = self._joiners[name].whole()
            with torch.inference_mode(whole.is_inference()), torch.set_grad_enabled(whole.requires_grad):
                self._whole[name] = offshoot(whole, _refuse_gradient) if whole.requires_grad else whole
            del self._joiners[name]
        return self._whole[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(filter(self._has, list(self._counts))))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _refuse_gradient() -> NoReturn:
    raise RuntimeError(
        "a captured tensor is a copy, through which the model's later modules do not pass: for the loss's gradient "
        "to it, use `capture(..., grad=True)`, and for that of your own terms alone, take it at a `.clone()`."
    )


class Capture(Observer, Mapping[str, Tensor]):
    """The latest forward's activations by module name, in execution order; `grads` holds their gradients."""

    def __init__(self, sites: list[Site], options: CaptureOptions, where: np.ndarray | None = None) -> None:
        self.sites, self.options, self.where = sites, options, where
        self.forget()

    @property
    def steps(self) -> list[Mapping[str, Tensor]]:
        """The activations of each forward of the latest call: `generate` makes one for each new token."""
        if not self.options.steps:
            raise AttributeError("only the last step was kept: pass `steps=True` to `capture`.")
        return list(self._steps)

    def forget(self) -> None:
        self._values, self.grads = Collected(), Collected()
        self._steps: list[Collected] = []

    def summable(self, has_backward: bool) -> list[Tensor]:
        """All that it holds, for replicas to sum. One with no token in `where` has no gradients, and gives zeros."""
        for name in self.keys() - self.grads.keys() if self.options.grad and has_backward else ():
            if self.where is not None and self[name].is_floating_point():
                self.grads.expect(name)
                self.grads.add(name, np.arange(len(self[name])), torch.zeros_like(self[name]))
        return [*self.values(), *(self.grads[name] for name in self if name in self.grads)]

    def forget_step(self) -> None:
        del self._steps[-1:]

    def repeat_rows(self, copies: int) -> None:
        """For `generate`, which computes a context once for all its beams or samples."""
        if copies > 1:
            self._values.repeat_rows(copies)

    def begin(self, rows: int, output_device: torch.device) -> Act:
        device = self.options.device or output_device
        self._values = Collected(rows, device)
        self.grads = Collected(rows, device, like=self._values)
        self._steps += [self._values] * self.options.steps
        return in_callers_rows(_Capturing(self._values, self.grads, self.options, self.where).act)

    def __getitem__(self, name: str) -> Tensor:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def captures_in(observers: Observers) -> list[Capture]:
    return [each for each in observers if isinstance(each, Capture)]


def check_captures(observers: Observers, *, whole_model_for: str | None = None, frees_graph: bool = False) -> None:
    """Refuse a call that cannot do what a capture asks."""
    for options in (each.options for each in captures_in(observers)):
        if options.stop and whole_model_for:
            raise ValueError(
                f"`capture(stop=True)` ends the call early, but {whole_model_for} needs the whole model: "
                "leave out one or the other."
            )
        if options.graph and frees_graph:
            raise ValueError(
                "`capture(graph=True)` needs the graph of `model(...)`, and this call keeps none: use that call, "
                "or leave out `graph`."
            )


class _Capturing:
    """One forward's part in a capture."""

    def __init__(self, values: Collected, grads: Collected, options: CaptureOptions, where: np.ndarray | None) -> None:
        self._values, self._grads, self._options, self._where = values, grads, options, where
        if where is not None and options.grad:
            grads.unselected = where.sum(1) == 0
        self._pending: dict[_Key, PendingRows[tuple[Columns, Tensor]]] = {}
        self._latest: dict[str, np.ndarray | None] = {}  # The rows of the frame in which each module last ran.
        self._uses: Counter[str] = Counter()  # A block may run one module several times. The last use is kept.

    def act(self, name: str, x: Tensor, columns: Columns) -> Tensor:
        frame = columns.frame
        has_gradient = self._options.grad and torch.is_grad_enabled() and x.is_floating_point()
        has_gradient &= self._where is None or bool(columns.selected(self._where).has_tokens.any())
        if has_gradient:
            # A new tensor, which needs a gradient even in a frozen model, and keeps its hook if changed in place.
            x = x + scaffold(x.new_zeros(()))
        if frame.is_recomputing:
            return x
        uses = self._uses[name] = self._uses[name] + 1 if self._latest.get(name) is frame.rows else 0
        self._latest[name] = frame.rows
        self._values.expect(name)
        self._keep(self._values, name, uses, columns.without_ended_rows(), x)
        if self._where is not None and not self._where.any() and self._options.grad and torch.is_grad_enabled():
            self._grads.expect(name)
            self._keep(self._grads, name, uses, columns, x.detach())  # All of it is left out.
        if has_gradient:
            self._grads.expect(name)
            x.register_hook(partial(self._keep, self._grads, name, uses, columns))
        return x

    def _keep(self, collected: Collected, name: str, uses: int, columns: Columns, x: Tensor) -> None:
        fn, device, is_gradient = self._options.fn, self._options.device, collected is self._grads
        if is_gradient and is_batched(x):
            raise RuntimeError(
                "`capture(grad=True)` keeps one gradient for each module, and this backward brings a batch of them: "
                "leave out `is_grads_batched` or `vectorize`, and run one backward for each."
            )
        is_on_graph = self._options.graph and torch.is_grad_enabled() and not is_gradient
        # Not under recomputation's hooks, which count the tensors that the block saves.
        with (
            torch.set_grad_enabled(is_on_graph),
            saved_tensors_hooks(Tensor.detach, lambda x: x),
            outside(columns.frame),
        ):
            if is_gradient:
                columns.frame.check_finite(x)
            for rows, part in self._whole_rows((name, uses, is_gradient), columns, x):
                if fn is not None:
                    apply = partial(_applied, fn, name, rows, columns.frame)
                    may_spoil = is_on_graph and columns.frame.columns is not None
                    part = without_nan_from_padding(apply, part) if may_spoil else apply(part)
                collected.add(name, rows, part if device is None else arrive(part, device))

    def _whole_rows(self, key: _Key, columns: Columns, x: Tensor) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Those that `x` completes, a few at a time: shared tokens and padding take room only here."""
        selected = columns.selected(self._where)
        frame, part, sizes = columns.frame, (selected, x), columns.frame.row_tokens
        if sizes is None or frame.columns is None or selected.frame.columns is None:
            yield columns.rows, selected.to_caller(x)
            return
        counts = (frame.columns >= 0).sum(1)
        if key[2] and self._where is not None and self._where.any():  # No backward reaches what precedes those.
            sizes, counts = self._where.sum(1), (selected.frame.columns >= 0).sum(1)
        if key not in self._pending:
            self._pending[key] = PendingRows(sizes)
        pending, most = self._pending[key], loss_fn_tokens(x.shape[0] * x.shape[1]) // frame.caller_width
        for rows, parts in pending.add(part, columns.rows[counts > 0], counts[counts > 0], most):
            yield rows, whole_rows(parts, rows)
        pending.replace(part, lambda: (selected, x.clone()))  # The model may go on to change `x` in place.


def _applied(fn: RowFunction, name: str, rows: np.ndarray, frame: Frame, x: Tensor) -> Tensor:
    result = call_on_rows(fn, x, rows, frame, counts_dropout=False)
    if not isinstance(result, Tensor) or result.shape[:1] != rows.shape:
        raise ValueError(f"`fn` must return a tensor with one entry a row; for {name} it did not.")
    return result.clone()  # A slice would keep all that it was cut from alive.
