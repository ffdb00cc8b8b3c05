"""Skipping the model's own code around its blocks, for a micro-batch that has the shape of the one before.

That code makes masks and rotary tables, which depend on the shape alone, and takes about as much host time as a block.
"""

from collections.abc import Hashable
from operator import attrgetter

from torch import Tensor, nn

from shardpipe.partition.model.stage_cache import StageCache

_CACHED = object()  # Where each micro-batch's own cache goes.
_KIND = attrgetter("dtype", "requires_grad")


def first_output(output: object) -> object:
    return output[0] if isinstance(output, tuple | list) and output else output


class Replay:
    """The calls of one stage's modules. They can be made again if each took the output of the one before, untouched."""

    def __init__(self) -> None:
        self.is_chain = True
        self.key: Hashable = None  # What the recorded calls hold for.
        self._calls: list[tuple[nn.Module, list[object], dict[str, object]]] = []
        self._latest: tuple[object, int] | None = None
        self._stage_cache: StageCache | None = None

    def begin(self, x: Tensor, stage_cache: StageCache | None) -> None:
        self.key, self._calls, self._latest, self._stage_cache = None, [], (x, x._version), stage_cache

    def record(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if self._latest is None:
            return module(*args, **kwargs)
        rest, named = [self._kept(x) for x in args[1:]], {name: self._kept(x) for name, x in kwargs.items()}
        self._check_follows(args[0] if args else None)
        self._calls.append((module, rest, named))
        output = module(*args, **kwargs)
        self._latest = (first_output(output), getattr(first_output(output), "_version", 0))
        return output

    def end(self, key: Hashable, result: Tensor | None) -> None:
        """`result` is None if the stage raised."""
        self._check_follows(result)
        self.key, self._latest, self._stage_cache = key if self.is_chain else None, None, None
        if not self.is_chain:
            self._calls = []

    def run(self, x: Tensor, stage_cache: StageCache | None) -> Tensor:
        for module, rest, named in self._calls:
            kwargs = {name: stage_cache if value is _CACHED else value for name, value in named.items()}
            hidden = first_output(module(x, *[stage_cache if value is _CACHED else value for value in rest], **kwargs))
            assert isinstance(hidden, Tensor)
            x = hidden
        return x

    def _check_follows(self, x: object) -> None:
        latest = self._latest
        self.is_chain &= (
            isinstance(x, Tensor) and latest is not None and _is_alias(x, latest[0]) and x._version == latest[1]
        )

    def _kept(self, value: object) -> object:
        if value is self._stage_cache and value is not None:
            return _CACHED
        self.is_chain &= _is_constant(value)
        return value


def _is_alias(x: Tensor, y: object) -> bool:
    """Models often take a view that changes nothing, such as a slice of all columns."""
    if not isinstance(y, Tensor):
        return False
    return x is y or all(get(x) == get(y) for get in (Tensor.data_ptr, Tensor.size, Tensor.stride, _KIND))


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return not value.requires_grad if isinstance(value, Tensor) else isinstance(value, bool | int | float | str | None)
