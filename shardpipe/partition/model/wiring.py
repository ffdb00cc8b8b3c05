"""How a model's forward feeds its blocks, and so what must cross a cut beside the hidden state."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from torch import Tensor

Arguments = dict[int | str, object]  # Of a block's call, by position or by name.


class Use(NamedTuple):
    """An argument of a block, or with `key` an entry of one that is a mapping."""

    block: int
    argument: int | str
    key: object = None

    def read(self, arguments: Arguments) -> tuple[Tensor, ...]:
        value = arguments[self.argument]
        return tensors_in(value[self.key] if isinstance(value, Mapping) else value)

    def write(self, arguments: Arguments, value: object) -> None:
        """A mapping is changed in place, as the blocks that share it would."""
        if self.key is None:
            arguments[self.argument] = value
        else:
            mapping = arguments[self.argument]
            assert isinstance(mapping, MutableMapping)
            mapping[self.key] = value


class Carried(NamedTuple):
    """A value that blocks after a cut are given, and that only the stages before it can make."""

    uses: tuple[Use, ...]
    arity: int | None  # The length of a tuple of tensors; None for a bare one.
    is_addend: bool = False  # The model's own code adds it to the block's input, as it does an image's deep features.


@dataclass(frozen=True)
class Wiring:
    arities: Sequence[int | None]  # For each block, the length of the tuple it returns; None for a bare tensor.
    rows_axis: int = 0  # Of the hidden state, whose next axis has the tokens.
    needs_ids: bool = False  # The model is given ids, and soft tokens enter at its embedding's output.
    has_images: bool = False  # So is the first stage alone, where the ids say where images go.
    writes_embeds: bool = False  # The model changes its `inputs_embeds` in place.
    first_position: int | None = None  # Set if the model's own positions ignore a cache, so that it must be given them.
    carried: Mapping[int, Sequence[Carried]] = field(default_factory=dict)  # By the first block after the cut.

    def takes_ids(self, is_first: bool) -> bool:
        return self.needs_ids or (self.has_images and is_first)


def arguments_of(args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
    return dict(chain(enumerate(args), kwargs.items()))


def tensors_in(value: object) -> tuple[Tensor, ...]:
    """Of a tensor or a tuple of them. Other values have none."""
    parts = value if isinstance(value, tuple) else (value,)
    tensors = tuple(x for x in parts if isinstance(x, Tensor))
    return tensors if len(tensors) == len(parts) else ()


def unflattened(carried: Sequence[Carried], tensors: Iterator[Tensor]) -> list[object]:
    return [
        next(tensors) if each.arity is None else tuple(next(tensors) for _ in range(each.arity)) for each in carried
    ]
