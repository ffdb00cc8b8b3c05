"""Counting the memory and work of code that runs on `meta`, for every shape at once.

The traced rows, width and keys are primes that divide none of the model's sizes. So a tensor's size shows which of them
it grows with, and one run gives a cost as coefficients of the eight products of the three: its *terms*.
"""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.compat.modes import TorchDispatchMode
from shardpipe.compat.ops import Op, forbid_address, makes_one_result

TERMS = 8  # Bit 0 of a term's index stands for rows, bit 1 for width and bit 2 for keys.
TOKENS, SCORES = 0b011, 0b111
FLOPS, MADE_BYTES, READ_BYTES, OPS = range(4)  # READ_BYTES are the weights that matrix products stream.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0}  # Where each one's left factor is.


def terms_of(rows: float, width: float, keys: float) -> np.ndarray:
    """[term]: what each coefficient is multiplied by, at this shape."""
    return np.kron([1.0, keys], np.kron([1.0, width], [1.0, rows]))


class Meter(TorchDispatchMode):
    """Charges each op to `part` and `phase` (0 forward, 1 backward), which its user moves along."""

    def __init__(self, rows: int, width: int, keys: int) -> None:
        super().__init__()
        self.primes = rows, width, keys
        self.part = self.phase = 0
        self.work: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, 4, TERMS)))  # By part: [phase, kind, term]
        self.levels: dict[int, list[np.ndarray]] = defaultdict(list)  # By part: what was live after each allocation.
        self._level = np.zeros(TERMS)
        self._live: dict[weakref.ref, tuple[int, int, float]] = {}

    def live_bytes(self, parts: int) -> np.ndarray:
        """[part, term], by the part that allocated them."""
        result = np.zeros((parts, TERMS))
        for part, term, size in list(self._live.values()):
            result[part, term] += size
        return result

    def factor(self, count: int) -> tuple[int, int]:
        """A count as its term and coefficient."""
        term = 0
        for bit, prime in enumerate(self.primes):
            if count % prime == 0:
                term, count = term | 1 << bit, count // prime
        return term, count

    def charge(self, kind: int, count: int) -> None:
        term, coefficient = self.factor(count)
        self.work[self.part][self.phase, kind, term] += coefficient

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        name = func.overloadpacket.__name__
        self.work[self.part][self.phase, OPS, 0] += 1
        if name == "_local_scalar_dense" and isinstance(args[0], Tensor) and args[0].is_meta:
            # Mask code asks whether all is as usual.
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        result = _run(func, args, kwargs or {})
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name]], args[_PRODUCTS[name] + 1]
            assert isinstance(left, Tensor) and isinstance(right, Tensor) and isinstance(result, Tensor)
            self.charge(FLOPS, 2 * left.numel() * right.shape[-1])
            self.charge(READ_BYTES, sum(x.nbytes for x in (left, right, result) if not self.factor(x.numel())[0]))
        if not func.is_view:
            inputs = [x.untyped_storage() for x in args if isinstance(x, Tensor)]
            for x in result if isinstance(result, tuple | list) else [result]:
                if isinstance(x, Tensor) and x.is_meta and x.untyped_storage() not in inputs:
                    self._allocate(forbid_address(x))
        return result

    def _allocate(self, x: Tensor) -> None:
        size, keys = x.untyped_storage().nbytes(), self.primes[2]
        if x.ndim == 4 and x.shape[-2:] == (self.primes[1], keys + 1):  # Attention with a sink has one key more.
            size = size // (keys + 1) * keys
        term, coefficient = self.factor(size)
        self.work[self.part][self.phase, MADE_BYTES, term] += coefficient
        self._live[weakref.ref(x.untyped_storage(), self._free)] = self.part, term, coefficient
        self._level[term] += coefficient
        self.levels[self.part].append(self._level.copy())

    def _free(self, storage: weakref.ref) -> None:
        _, term, coefficient = self._live.pop(storage)
        self._level[term] -= coefficient


class _Spec(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "_Spec":
        return cls(x.shape, x.stride(), x.dtype)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


def _run(func: Op, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if func.overloadpacket.__name__ == "_grouped_mm":  # `meta` has the experts' product only for bf16.
        left, right, offsets = args[:3]
        assert isinstance(left, Tensor) and isinstance(right, Tensor) and isinstance(offsets, Tensor)
        is_gradient = left.ndim == right.ndim == 2
        return left.new_empty(*[len(offsets)] * is_gradient, left.shape[-2], right.shape[-1])
    is_simple = torch.Tag.pointwise in func.tags and makes_one_result(func)
    if is_simple and not kwargs and all(x.is_meta for x in args if isinstance(x, Tensor)):
        return _pointwise(func, *(_Spec.of(x) if isinstance(x, Tensor) else x for x in args)).empty()
    return func(*args, **kwargs)


@lru_cache(maxsize=4096, typed=True)
def _pointwise(func: Op, *args: object) -> _Spec:
    """On `meta` these ops are written in Python, and would take most of a trace's time."""
    return _Spec.of(func(*(x.empty() if isinstance(x, _Spec) else x for x in args)))
