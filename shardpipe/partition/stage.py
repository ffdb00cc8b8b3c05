"""A stage: the model's own forward, with stand-ins for whatever the stage does not own.

Masks and rotary tables are thus made on each stage by the model's own code, and only the hidden state travels.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from shardpipe.compat.copies import Part, StandIn, twin, with_parts
from shardpipe.partition.anatomy import Anatomy, Reached, logits_only
from shardpipe.partition.flash import row_bounds, takes_row_bounds
from shardpipe.partition.masks import Pack, masking
from shardpipe.partition.past import Past
from shardpipe.partition.replay import Replay
from shardpipe.partition.rope import reset_rope

Move = Callable[[Tensor, torch.device], Tensor]
Arities = Sequence[int | None]  # For each block, the length of the tuple it returns; None for a bare tensor.


def hidden_of(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return args[0] if args else kwargs.get("hidden_states")


class Shell:
    """A copy of the model that runs `blocks`, and what lies before or after them if they are the first or last.

    It maps embeddings (first) or a hidden state to a hidden state or the head's input (last). With no blocks it
    starts from the last block's output, and with `after_head` from the head's, to apply any scale or soft-cap.
    A copy misses later changes to the model, so one is made for each call.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        arities: Arities,
        blocks: range,
        device: torch.device,
        move: Move,
        *,
        after_head: bool = False,
        replays: bool = False,
    ) -> None:
        self._replay = Replay() if replays else None
        self._anatomy = anatomy
        self._keywords = logits_only(anatomy.model)
        self._takes_row_bounds = takes_row_bounds(anatomy.model)
        self._is_first = 0 in blocks
        self._incoming: list[Tensor] = []  # Not an attribute that stand-ins read: they would keep `self` in a cycle.
        # NaN spreads to the result if a model uses its embeddings past the first block, and the probe sees that.
        self._nan = torch.full((), math.nan, dtype=anatomy.dtype, device=device)
        is_last = blocks.stop == len(anatomy.blocks) and not after_head
        owned = {*(anatomy.prelude if self._is_first else ()), *(anatomy.epilogue if is_last else ())}
        parts: dict[str, Part | list[Part]] = {anatomy.block_list: self._block_list(arities, blocks, after_head)}
        self._rotary = [anatomy.module(name) for name in (*owned, *anatomy.blocks[blocks.start : blocks.stop])]
        for name in {*anatomy.prelude, *anatomy.epilogue} - owned:
            module = anatomy.module(name)
            if next(module.parameters(), None) is not None:
                parts[name] = StandIn(module, partial(_skip_part, self._nan))
            else:
                parts[name] = copy = twin(module, lambda buffer: move(buffer, device).clone()).eval()
                self._rotary.append(copy)
        for name in anatomy.epilogue if is_last else ():
            parts[name] = self._recorded(anatomy.module(name))
        if anatomy.head is not None:
            head = partial(_give, self._incoming, None) if after_head else _stop
            parts[anatomy.head] = StandIn(anatomy.module(anatomy.head), head)
        self._model = with_parts(anatomy.model, parts, lambda buffer: move(buffer, device))
        path = anatomy.block_list.split(".")
        self._around_blocks = [self._model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        for module in () if blocks else self._around_blocks:  # The model's own dropout would work on the dummy input.
            module.training = False

    @classmethod
    def after_blocks(
        cls, anatomy: Anatomy, arities: Arities, device: torch.device, move: Move, *, after_head: bool = False
    ) -> "Shell":
        count = len(anatomy.blocks)
        return cls(anatomy, arities, range(count, count), device, move, after_head=after_head)

    def _block_list(self, arities: Arities, blocks: range, after_head: bool) -> list[Part]:
        """A plain list: models slice theirs on every call, which is slow for a ModuleList."""
        own: list[nn.Module] = list(self._anatomy.model.get_submodule(self._anatomy.block_list))
        result: list[Part] = [*own]
        for i, block in enumerate(own):
            if i >= blocks.stop:
                result[i] = StandIn(block, _stop)
            elif i < blocks.start:
                gives = not blocks and not after_head
                skip = partial(_give, self._incoming, arities[i]) if gives else partial(_skip_block, arities[i])
                result[i] = StandIn(block, skip)
            elif i == blocks.start and i > 0:
                result[i] = StandIn(block, partial(_enter, self._incoming, self._recorded(block)))
            else:
                result[i] = self._recorded(block)
        return result

    def _recorded(self, module: nn.Module) -> Part:
        return module if self._replay is None else StandIn(module, partial(self._replay.record, module))

    def __call__(
        self, x: Tensor, past: Past | None = None, pack: Pack | None = None, **placing: Tensor | None
    ) -> Tensor:
        """`placing` may hold `position_ids` and a mask. Right padding needs none, and masks cost a host sync."""
        if pack is not None:
            with masking(self._around_blocks, pack):
                return self._forward(x, past, placing)
        replay = self._replay
        if replay is None or not replay.is_chain or any(value is not None for value in placing.values()):
            return self._forward(x, past, placing)
        key = (x.shape, x.dtype, None if past is None else past.get_seq_length())
        if key == replay.key:
            return replay.run(x, past)
        result = None
        replay.begin(x, past)
        try:
            result = self._forward(x, past, placing)
        finally:
            replay.end(key, result)
        return result

    def _forward(self, x: Tensor, past: Past | None, placing: dict[str, Tensor | None]) -> Tensor:
        kwargs = self._keywords | {name: value for name, value in placing.items() if value is not None}
        if self._takes_row_bounds and all(value is None for value in placing.values()):
            kwargs |= row_bounds(x, past)
        kwargs["use_cache"] = past is not None
        if past is not None:
            kwargs[self._anatomy.cache_keyword] = past
        if self._anatomy.rope_limit is not None:
            for module in self._rotary:
                reset_rope(module)
        embeds = x if self._is_first else self._nan.expand(*x.shape[:2], self._anatomy.width)
        self._incoming.append(x)
        try:
            return self._model.forward(inputs_embeds=embeds, **kwargs).logits
        except Reached as reached:
            return cast(Tensor, reached.value)
        finally:
            self._incoming.clear()


def _as_output(hidden: object, arity: int | None) -> object:
    return hidden if arity is None else (hidden, *[None] * (arity - 1))


def _skip_block(arity: int | None, /, *args: object, **kwargs: object) -> object:
    return _as_output(hidden_of(args, kwargs), arity)


def _give(incoming: list[Tensor], arity: int | None, /, *_args: object, **_kwargs: object) -> object:
    return _as_output(incoming[0], arity)


def _enter(incoming: list[Tensor], block: Part, /, *args: object, **kwargs: object) -> object:
    if args:
        return block(incoming[0], *args[1:], **kwargs)
    return block(**{**kwargs, "hidden_states": incoming[0]})


def _stop(*args: object, **kwargs: object) -> None:
    raise Reached(hidden_of(args, kwargs))


def _skip_part(nan: Tensor, /, *args: object, **kwargs: object) -> Tensor:
    """Stands for a module with weights on another stage. Keeps the shape of a hidden state; a lookup gives NaN."""
    candidates = (*args, *kwargs.values())
    return next((x for x in candidates if isinstance(x, Tensor) and x.is_floating_point() and x.ndim >= 3), nan)


class Stage(nn.Module):
    """What `ShardedModel.stages` lists: one stage's modules. It is called once for each micro-batch."""

    def __init__(self, parts: Sequence[nn.Module], make_shell: Callable[[], Shell]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.make_shell = make_shell

    def forward(
        self,
        x: Tensor,
        *,
        shell: Shell | None = None,
        past: Past | None = None,
        pack: Pack | None = None,
        **placing: Tensor | None,
    ) -> Tensor:
        return (shell or self.make_shell())(x, past, pack, **placing)
