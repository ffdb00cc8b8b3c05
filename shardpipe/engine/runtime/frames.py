"""What the modules that are running now, in this thread, are working on."""

import threading
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.runtime.precise_sums import Aliases
from shardpipe.engine.runtime.ties import TiedWeights, Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.kernels.dropout import DropoutKeys, KeyedDropout
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.stage_cache import Entry, State


class Stop(NamedTuple):
    """Where a forward ends, because nothing after it is wanted."""

    blocks: int  # How many run.
    before: str  # The first part that must not run.
    after: Site | None  # An earlier end, inside the last block.


class Stopped(Exception):  # Not an error: it ends a forward at a `Stop`.
    def __init__(self, value: Tensor) -> None:
        self.value = value  # The latest activation.


class LoopRows(NamedTuple):
    """In `generate`, how the rows and columns of a forward stand to the caller's."""

    callers_rows: np.ndarray  # Beams and samples repeat each.
    first_column: int = 0
    ended: np.ndarray | None = None  # True where the loop now feeds padding.


@dataclass(frozen=True)
class Execution:
    """What holds on every stage throughout one job."""

    ties: Ties  # Also tells one model's calls from another's.
    tied_weights: Mapping[int, TiedWeights] = field(default_factory=dict)  # By stage.
    recompute: bool = False
    parks: bool = False  # What recomputed blocks need in backward waits on the host.
    seeds: Tensor | None = None  # One for each of the caller's rows, if dropout is active.
    restores_generators: bool = False  # Recomputation restores them, which is right only while one thread draws.
    observers: Sequence[object] = ()  # What `observing` gave. The hooks of an outer call's do not act in this one.
    has_user_code: bool = False  # Hooks, observers, `loss_fn` or hand-built stages.
    aliases: Aliases | None = None  # Set if many micro-batches join one graph.
    loop: LoopRows | None = None
    trusts_by_token: bool = False  # An intervention with `by_row=False` is given tokens, and not whole rows.
    cancelled: threading.Event = field(default_factory=threading.Event)
    # Sums over lines of several rows, which a NaN in any would spoil.
    finite_checks: list[Tensor] = field(default_factory=list)

    def check_finite(self, x: Tensor | None) -> None:
        if x is not None:
            self.finite_checks.append(x.detach().sum(dtype=torch.float32))

    def use(self, x: Tensor) -> Tensor:
        """What a micro-batch computes with in place of a tensor that many of them use."""
        return x if self.aliases is None else self.aliases.of(x)

    def dropout_keys(
        self, rows: np.ndarray, tokens: int | None = None, positions: Tensor | None = None, *, is_pack: bool = False
    ) -> DropoutKeys | None:
        return None if self.seeds is None else DropoutKeys(self.seeds[rows], arrive, tokens, positions, is_pack)


@dataclass(frozen=True)
class Frame:
    """One forward of a stage, or of the whole model."""

    execution: Execution
    stage: int | None = None  # None on the direct path.
    rows: np.ndarray | None = None  # The caller's; None where observers must not fire.
    columns: np.ndarray | None = None  # [rows, tokens]: the caller's column, or -1 for the prompt and padding.
    caller_width: int = 0
    dropout: DropoutKeys | None = None
    is_recomputing: bool = False  # Backward is recomputing a block.
    # Where a module's output is not a line for each row: its shape, and the slot of each entry of `columns`.
    shape: tuple[int, int] | None = None
    slots: np.ndarray | None = None
    row_tokens: np.ndarray | None = None  # For each of the caller's rows, if its tokens may lie in several forwards.
    is_pack: bool = False
    given_outputs: Mapping[str, Tensor] = field(default_factory=dict)  # By name: parts that return these, unrun.
    stop: Stop | None = None
    records: dict[Site, Tensor] | None = None  # Filled with what the model's output holds, such as hidden states.
    # For an intervention that is given whole rows, of which earlier micro-batches hold the start.
    keeps: dict[Entry, Tensor] | None = None  # Filled with its values, if later micro-batches read this one.
    earlier: Sequence[tuple["Frame", State]] = ()  # What those left, each with where this frame's rows are in it.
    deferred: Site | None = None  # Observers act there later, once the rows that they part have slots of their own.

    def check_finite(self, x: Tensor) -> None:
        if self.is_pack:
            self.execution.check_finite(x)

    def entered(self) -> "_Entered":
        return _Entered(self)


class _Entered:
    """A class and not a generator, which takes several times as long: this is on every micro-batch's path."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._mode = None if frame.dropout is None else KeyedDropout(frame.dropout)

    def __enter__(self) -> None:
        self._token = _FRAME.set(self._frame)
        if self._mode is not None:
            self._mode.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._mode is not None:
            self._mode.__exit__(*error)
        _FRAME.reset(self._token)


_FRAME: ContextVar[Frame | None] = ContextVar("frame", default=None)


def current_frame(ties: Ties) -> Frame | None:
    frame = _FRAME.get()
    return frame if frame is not None and frame.execution.ties is ties else None


def upload(indices: np.ndarray, device: torch.device) -> Tensor:
    """Indices are worked out on the host, so that no stage waits for its device."""
    return arrive(torch.from_numpy(np.ascontiguousarray(indices)), device)
