"""A link between the stages of two ranks."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardpipe.engine.ranks.team import Team
from shardpipe.engine.runtime.executor import Message
from shardpipe.engine.runtime.workers import Cancelled

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_END, _EMPTY, _NO_GRADIENT, _TENSOR = range(4)
_HEADER_LENGTH = 10  # Kind, messages received, dtype, whether it needs a gradient, rank of the shape, shape.


class RankLink:
    """Both directions between this rank and a neighbour, for one call. A message is one tensor at most.

    Shapes change from message to message, so a header goes first, on the host. A send never waits: its tensor is
    kept until a header from the neighbour shows that it has arrived.
    """

    def __init__(self, team: Team, neighbour: int, tag: int) -> None:
        self._team, self._neighbour, self._tag = team, neighbour, tag
        self._unconfirmed: deque[list[tuple[Any, Tensor]]] = deque()
        self._confirmed = self._received = 0
        self._has_ended = False

    def send(self, message: Message) -> None:
        if not message or message[0] is None:
            self._post([_NO_GRADIENT if message else _EMPTY, self._received])
        else:
            x = message[0]
            self._post([_TENSOR, self._received, _DTYPES.index(x.dtype), x.requires_grad, x.ndim, *x.shape], x)

    def _post(self, fields: list[int], x: Tensor | None = None) -> None:
        team = self._team
        header = torch.tensor(fields + [0] * (_HEADER_LENGTH - len(fields)), device="cpu")
        x = None if x is None else x.detach().contiguous()  # First: nothing may fail between a header and its tensor.
        sends = [(dist.isend(header, self._neighbour, team.control, self._tag), header)]
        if x is not None:
            sends.append((dist.isend(x, self._neighbour, team.one_way[team.rank, self._neighbour, self._tag]), x))
        self._unconfirmed.append(sends)

    def receive(self) -> Message:
        team = self._team
        header = torch.empty(_HEADER_LENGTH, dtype=torch.long, device="cpu")
        dist.recv(header, self._neighbour, team.control, self._tag)
        kind, confirmed, dtype, requires_grad, ndim, *shape = header.tolist()
        self._received += 1
        self._let_go(confirmed)
        if kind == _END:
            self._has_ended = True
            raise Cancelled
        if kind != _TENSOR:
            return () if kind == _EMPTY else (None,)
        x = torch.empty(shape[:ndim], dtype=_DTYPES[dtype], device=team.device)
        dist.recv(x, self._neighbour, team.one_way[self._neighbour, team.rank, self._tag])
        return (x.requires_grad_(bool(requires_grad)),)

    def _let_go(self, confirmed: int) -> None:
        while self._confirmed < confirmed:
            for work, _ in self._unconfirmed.popleft():
                work.wait()
            self._confirmed += 1

    def end(self) -> None:
        """A neighbour that still expects a message stops when it gets this one instead."""
        self._post([_END, self._received])

    def drain(self) -> None:
        """Take in what the neighbour sent before its end, so that the next call starts with an empty link."""
        try:
            while not self._has_ended:
                self.receive()
        except Cancelled:
            pass

    def flush(self) -> None:
        self._let_go(self._confirmed + len(self._unconfirmed))
