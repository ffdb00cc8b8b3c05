"""`capture` and `intervene`: hooks that see a micro-batch in the caller's rows and columns."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardpipe.engine.runtime.columns import Columns, RowJoiner, as_rows
from shardpipe.engine.runtime.frames import Frame, current_frame, upload
from shardpipe.engine.runtime.gradients import scaffold
from shardpipe.engine.runtime.quiet_padding import QuietPadding
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.replay import first_output

TapFunction = Callable[[Tensor, Tensor], Tensor]
_Act = Callable[[str, Tensor, Columns], Tensor]


class Tap:
    """One call's use of a capture or an intervention. Its hooks are on the modules only while that call needs them."""

    def __init__(
        self, modules: Mapping[str, nn.Module], ties: Ties, watcher: "Capture | Intervention", act: _Act
    ) -> None:
        self.modules, self.watcher = modules, watcher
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

    def _hook(self, name: str, _module: nn.Module, _args: object, output: object) -> object:
        frame = current_frame(self._ties)
        if frame is None or frame.rows is None or self not in frame.call.taps:
            return None
        x = first_output(output)
        columns = Columns(frame, name, x)
        assert isinstance(x, Tensor)  # `Columns` has refused all else.
        # The user's function may itself call modules, as `unembed` does: they are not part of the row's forward.
        with _outside(frame):
            new = self._act(name, x, columns)
        return type(output)([new, *output[1:]]) if isinstance(output, tuple | list) else new


def _outside(frame: Frame) -> AbstractContextManager[None]:
    return replace(frame, rows=None, columns=None, dropout=None).entered()


def _call(function: TapFunction, x: Tensor, rows: np.ndarray, frame: Frame, *, counts_dropout: bool) -> Tensor:
    """Dropout inside `function` is keyed by these rows. Unless it counts, it does not move the block's later masks."""
    keys = frame.dropout
    if keys is None:
        return function(x, as_rows(rows))
    before = dict(vars(keys))
    if frame.slots is not None and frame.call.seeds is not None:
        keys.seeds, keys.tokens, keys.positions, keys.is_pack = frame.call.seeds[rows], x.shape[1], None, False
    try:
        return function(x, as_rows(rows))
    finally:
        vars(keys).update(before | ({"count": keys.count, "draws": keys.draws} if counts_dropout else {}))


@dataclass(frozen=True, eq=False)
class Intervention:
    names: list[str]
    function: TapFunction

    def begin(self, rows: int, output_device: torch.device) -> _Act:
        return self._act

    def _act(self, name: str, x: Tensor, columns: Columns) -> Tensor:
        given, padding = columns.to_caller(x), columns.padding() if torch.is_grad_enabled() else None
        with nullcontext() if padding is None else QuietPadding(given, upload(padding, x.device)):
            new = _call(self.function, given, columns.rows, columns.frame, counts_dropout=True)
        if not isinstance(new, Tensor) or new.shape != given.shape:
            found = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(f"the intervention on {name} returned {found}: return a tensor {tuple(given.shape)}.")
        return columns.from_caller(arrive(new, x.device).to(x.dtype), x)


class Collected(Mapping[str, Tensor]):
    """Tensors for the whole batch, by module name. Micro-batches are joined when a name is first read."""

    def __init__(self, rows: int = 0, device: torch.device | None = None) -> None:
        self._rows, self._device = rows, device
        self._parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._whole: dict[str, Tensor] = {}

    def expect(self, name: str) -> None:
        self._parts.setdefault(name, [])

    def add(self, name: str, rows: np.ndarray, part: Tensor) -> None:
        is_repeated = len(np.unique(rows)) < len(rows)  # Beams repeat each of the caller's rows, and come all at once.
        self._parts[name].append((as_rows(np.arange(len(rows)) if is_repeated else rows), part))

    def __getitem__(self, name: str) -> Tensor:
        parts = self._parts.get(name, [])
        if parts:
            assert self._device is not None
            first = parts[0][1]
            self._whole[name] = torch.zeros(self._rows, *first.shape[1:], dtype=first.dtype, device=self._device)
            while parts:
                rows, part = parts.pop(0)
                self._whole[name].index_copy_(0, arrive(rows, self._device), arrive(part, self._device))
        if name not in self._whole:
            raise KeyError(f"nothing was captured for {name!r}; there are {list(self)}.")
        return self._whole[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, parts in self._parts.items() if parts or name in self._whole])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Capture(Mapping[str, Tensor]):
    """The latest call's activations by module name, in execution order; `grads` holds their gradients."""

    def __init__(self, names: list[str], function: TapFunction | None, grad: bool, device: torch.device | None) -> None:
        self.names = names
        self.has_gradients = grad
        self._function, self._device = function, device
        self._values, self.grads = Collected(), Collected()

    def begin(self, rows: int, output_device: torch.device) -> _Act:
        self._values, self.grads = (Collected(rows, self._device or output_device) for _ in range(2))
        return _Capturing(self._values, self.grads if self.has_gradients else None, self._function, self._device).act

    def __getitem__(self, name: str) -> Tensor:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class _Capturing:
    """One call's part in a capture."""

    def __init__(
        self, values: Collected, grads: Collected | None, function: TapFunction | None, device: torch.device | None
    ) -> None:
        self._values, self._grads, self._function, self._device = values, grads, function, device
        self._joiners: dict[tuple[str, int, bool], RowJoiner] = defaultdict(RowJoiner)
        self._latest: dict[str, np.ndarray | None] = {}  # The rows of the frame in which each module last ran.
        self._uses: Counter[str] = Counter()  # A block may run one module several times. The last use is kept.

    def act(self, name: str, x: Tensor, columns: Columns) -> Tensor:
        frame = columns.frame
        if not frame.is_recomputing:
            self._uses[name] = self._uses[name] + 1 if self._latest.get(name) is frame.rows else 0
            self._latest[name] = frame.rows
            self._values.expect(name)
            self._keep(self._values, self._joiners[name, self._uses[name], False], name, columns, x)
        if self._grads is not None and torch.is_grad_enabled() and x.is_floating_point():
            # A new tensor, which needs a gradient even in a frozen model, and keeps its hook if changed in place.
            x = x + scaffold(x.new_zeros(()))
            if not frame.is_recomputing:
                self._grads.expect(name)
                x.register_hook(
                    partial(self._keep, self._grads, self._joiners[name, self._uses[name], True], name, columns)
                )
        return x

    def _keep(self, collected: Collected, joiner: RowJoiner, name: str, columns: Columns, x: Tensor) -> None:
        # Not under recomputation's hooks, which count the tensors that the block saves.
        with (
            torch.no_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
            _outside(columns.frame),
        ):
            if collected is self._grads:
                columns.frame.check_finite(x)
            for rows, part in joiner.add(columns, x):
                if self._function is not None:
                    part = _call(self._function, part, rows, columns.frame, counts_dropout=False)
                    if not isinstance(part, Tensor) or part.shape[:1] != rows.shape:
                        raise ValueError(f"`fn` must return a tensor with one entry a row; for {name} it did not.")
                    part = part.detach().clone()  # A slice would keep all that it was cut from alive.
                collected.add(name, rows, part if self._device is None else arrive(part, self._device))
