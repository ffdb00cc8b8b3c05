"""Finding what blocks are given beside the hidden state that a later stage could not make for itself.

That is whatever an earlier block made, such as shared keys and values, and whatever else changes with the tokens, such
as per-layer inputs. Two forwards on different tokens show both.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardpipe.compat.copies import StandIn, with_parts
from shardpipe.compat.pytrees import tree_leaves
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.replay import first_output
from shardpipe.partition.model.wiring import Arguments, Carried, Use, Wiring, arguments_of, tensors_in

_PRELUDE = -1


class _Seen(NamedTuple):
    value: object
    maker: int  # The block that returned it or put it in its mapping, or `_PRELUDE`.
    identity: Hashable


class Watch:
    """One forward of `model`, a copy of the model whose blocks note their arguments."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.seen: dict[Use, _Seen] = {}
        self.added: set[Use] = set()  # The inputs of blocks that are not the output of the block before.
        self._latest: object = None
        self._makers: dict[Hashable, int] = {}
        self._alive: list[object] = []  # So that no id is used again.
        blocks = enumerate(map(anatomy.module, anatomy.blocks))
        self._blocks = {anatomy.block_list: [StandIn(block, partial(self._run, i, block)) for i, block in blocks]}
        self._model = anatomy.model

    def run(self, forward: Callable[[nn.Module], Tensor]) -> Tensor:
        blocks, self._blocks = self._blocks, {}  # They hold this object.
        return forward(with_parts(self._model, blocks))

    def _run(self, index: int, block: nn.Module, /, *args: object, **kwargs: object) -> object:
        arguments = arguments_of(args, kwargs)
        use = Use(index, 0 if args else "hidden_states")
        hidden, latest = arguments.pop(use.argument), self._latest
        if isinstance(hidden, Tensor) and isinstance(latest, Tensor) and hidden is not latest:
            self.added |= set() if torch.equal(hidden.cpu(), latest.cpu()) else {use}
        for use, value, identity in _values(index, arguments):
            self.seen[use] = _Seen(value, self._makers.setdefault(identity, _PRELUDE), identity)
        output = block(*args, **kwargs)
        self._alive.append((arguments, output))
        self._latest = first_output(output)
        made = [identity for _, _, identity in _values(index, arguments)]
        made += [(id(x),) for x in tree_leaves(output) if isinstance(x, Tensor)]
        self._makers = dict.fromkeys(made, index) | self._makers
        return output


def _values(block: int, arguments: Arguments) -> Iterator[tuple[Use, object, Hashable]]:
    """An entry of a mapping is known by its key: moving the mapping between devices replaces its tensors."""
    for name, argument in arguments.items():
        if isinstance(argument, Mapping):
            for key in (key for key, value in argument.items() if tensors_in(value)):
                yield Use(block, name, key), argument[key], (id(argument), key)
        elif tensors := tensors_in(argument):
            yield Use(block, name), argument, tuple(map(id, tensors))


def find_carried(one: Watch, other: Watch, ids: Tensor) -> dict[int, list[Carried]]:
    """By the first block after each cut. `ids`, which every stage is given, are those of `one`."""
    uses: dict[Hashable, list[Use]] = defaultdict(list)
    for use, seen in one.seen.items():
        if seen.value is not ids and (seen.maker != _PRELUDE or _differs(seen, other.seen.get(use))):
            uses[seen.identity].append(use)
    carried = defaultdict(list)
    for each in uses.values():
        value, maker, _ = one.seen[each[0]]
        for cut in range(max(maker, 0) + 1, each[-1].block + 1):
            later = tuple(use for use in each if use.block >= cut)
            stays = later[0].key is not None  # Once it is in its mapping.
            carried[cut].append(
                Carried(later[:1] if stays else later, len(value) if isinstance(value, tuple) else None)
            )
    return dict(carried)


def with_addends(wiring: Wiring, inputs: set[Use]) -> Wiring:
    carried = defaultdict(list, {cut: list(values) for cut, values in wiring.carried.items()})
    for use in sorted(inputs):
        for cut in range(1, use.block):
            carried[cut].append(Carried((use,), None, is_addend=True))
    return replace(wiring, carried=dict(carried))


def _differs(one: _Seen, other: _Seen | None) -> bool:
    if other is None:
        return True
    return not all(map(torch.equal, tensors_in(one.value), tensors_in(other.value)))
