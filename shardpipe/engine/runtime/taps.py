"""`capture` and `intervene`: hooks that see a micro-batch in the caller's rows and columns."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardpipe.engine.runtime.frames import Frame, current_frame, upload
from shardpipe.engine.runtime.gradients import scaffold
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.replay import first_output

TapFunction = Callable[[Tensor, Tensor], Tensor]


def not_by_token(name: str) -> str:
    return (
        f"the output of {name} is not [rows, tokens, ...], so it cannot be put in the caller's rows and columns: "
        "use a plain hook (`register_forward_hook`) for this module."
    )


class _Columns:
    """Converts between a module's output and the caller's columns."""

    def __init__(self, frame: Frame, name: str, x: Any) -> None:
        assert frame.rows is not None
        self.rows = torch.from_numpy(frame.rows.copy())
        # Where they go in the whole batch. Beams repeat each of the caller's rows, and come all at once.
        self.places = torch.from_numpy(frame.rows) if len(set(frame.rows)) == len(frame.rows) else None
        leading = (len(frame.rows),) if frame.columns is None else frame.columns.shape
        if not isinstance(x, Tensor) or x.shape[: len(leading)] != leading:
            raise ValueError(not_by_token(name))
        self._width = frame.caller_width
        self._index = None
        if frame.columns is not None:
            row, slot = np.nonzero(frame.columns >= 0)
            self._index = upload(np.stack([row, slot, frame.columns[row, slot]]), x.device).unbind()

    def to_caller(self, x: Tensor) -> Tensor:
        if self._index is None:
            return x.clone()
        row, slot, column = self._index
        return x.new_zeros(len(x), self._width, *x.shape[2:]).index_put_((row, column), x[row, slot])

    def from_caller(self, new: Tensor, x: Tensor) -> Tensor:
        if self._index is None:
            return new
        row, slot, column = self._index
        return x.index_put((row, slot), new[row, column])


class Tap:
    """One call's use of a capture or an intervention. Its hooks are on the modules only while that call needs them."""

    def __init__(self, modules: Mapping[str, nn.Module], ties: Ties, act: Callable[..., Tensor]) -> None:
        self.modules = modules
        self._ties, self._act = ties, act
        self._lock = threading.Lock()
        self._users = 0
        self._handles: list[RemovableHandle] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._handles = [m.register_forward_hook(partial(self._hook, name)) for name, m in self.modules.items()]
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._users == 0 and self._handles:
                    self._handles.pop().remove()

    def _hook(self, name: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        frame = current_frame(self._ties)
        if frame is None or frame.rows is None or self not in frame.call.taps:
            return None
        x = first_output(output)
        # The user's function may itself call modules, as `unembed` does: they are not part of the row's forward.
        with _outside(frame):
            new = self._act(name, x, _Columns(frame, name, x), frame)
        return type(output)([new, *output[1:]]) if isinstance(output, tuple | list) else new


def _outside(frame: Frame) -> Any:
    return replace(frame, rows=None, columns=None, dropout=None).entered()


@dataclass(frozen=True, eq=False)
class Intervention:
    names: list[str]
    function: TapFunction

    def begin(self, rows: int, output_device: torch.device) -> Callable[..., Tensor]:
        return self._act

    def _act(self, name: str, x: Tensor, columns: _Columns, _frame: Frame) -> Tensor:
        given = columns.to_caller(x)
        new = self.function(given, columns.rows)
        if not isinstance(new, Tensor) or new.shape != given.shape:
            found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(f"the intervention on {name} returned {found}: return a tensor {tuple(given.shape)}.")
        return columns.from_caller(arrive(new, x.device).to(x.dtype), x)


class Collected(Mapping[str, Tensor]):
    """Tensors for the whole batch, by module name. Micro-batches are joined when a name is first read."""

    def __init__(self, rows: int = 0, device: torch.device | None = None) -> None:
        self._rows, self._device = rows, device
        self._pieces: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._whole: dict[str, Tensor] = {}

    def expect(self, name: str) -> None:
        self._pieces.setdefault(name, [])

    def add(self, name: str, rows: Tensor | None, piece: Tensor) -> None:
        self._pieces[name].append((torch.arange(len(piece), device="cpu") if rows is None else rows, piece))

    def __getitem__(self, name: str) -> Tensor:
        pieces = self._pieces.get(name, [])
        if pieces:
            assert self._device is not None
            first = pieces[0][1]
            self._whole[name] = torch.zeros(self._rows, *first.shape[1:], dtype=first.dtype, device=self._device)
            while pieces:
                rows, piece = pieces.pop(0)
                self._whole[name].index_copy_(0, arrive(rows, self._device), arrive(piece, self._device))
        if name not in self._whole:
            raise KeyError(f"nothing was captured for {name!r}; there are {list(self)}.")
        return self._whole[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, pieces in self._pieces.items() if pieces or name in self._whole])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Capture(Mapping[str, Tensor]):
    """The latest call's activations by module name, in execution order; `grads` holds their gradients."""

    def __init__(self, names: list[str], function: TapFunction | None, grad: bool, device: torch.device | None) -> None:
        self.names = names
        self._function, self._grad, self._device = function, grad, device
        self._values, self.grads = Collected(), Collected()

    def begin(self, rows: int, output_device: torch.device) -> Callable[..., Tensor]:
        self._values, self.grads = (Collected(rows, self._device or output_device) for _ in range(2))
        return partial(self._act, self._values, self.grads)

    def _act(
        self, values: Collected, grads: Collected, name: str, x: Tensor, columns: _Columns, frame: Frame
    ) -> Tensor:
        if not frame.is_replay:
            keys = frame.dropout and frame.dropout.copy()
            values.expect(name)
            self._keep(values, name, columns, frame, x)
            if keys is not None:  # Dropout inside `fn` must not move the block's later masks.
                vars(frame.dropout).update(vars(keys))
        if self._grad and torch.is_grad_enabled() and x.is_floating_point():
            # A new tensor, which needs a gradient even in a frozen model, and keeps its hook if changed in place.
            x = x + scaffold(x.new_zeros(()))
            if not frame.is_replay:
                grads.expect(name)
                x.register_hook(partial(self._keep, grads, name, columns, frame))
        return x

    def _keep(self, collected: Collected, name: str, columns: _Columns, frame: Frame, x: Tensor) -> None:
        # Not under recomputation's hooks, which count the tensors that the block saves.
        with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x), _outside(frame):
            piece = columns.to_caller(x)
            if self._function is not None:
                piece = self._function(piece, columns.rows)
                if not isinstance(piece, Tensor) or piece.shape[:1] != columns.rows.shape:
                    raise ValueError(f"`fn` must return a tensor with one entry a row; for {name} it did not.")
                piece = piece.detach().clone()  # A slice would keep all that it was cut from alive.
            collected.add(name, columns.places, piece if self._device is None else arrive(piece, self._device))

    def __getitem__(self, name: str) -> Tensor:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
