"""A stage: the model's own forward, with stand-ins for whatever the stage does not own.

Masks and rotary tables are thus made on each stage by the model's own code. Only the hidden state travels, with
whatever else the model hands from its embeddings or earlier blocks to later ones.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from shardpipe.compat.copies import Part, StandIn, twin, with_parts
from shardpipe.compat.vision import forget_images
from shardpipe.partition.model.anatomy import Anatomy, Reached, logits_only
from shardpipe.partition.model.flash import row_bounds, takes_row_bounds
from shardpipe.partition.model.in_place import with_data
from shardpipe.partition.model.masks import Pack, masking
from shardpipe.partition.model.replay import Replay
from shardpipe.partition.model.rope import reset_rope
from shardpipe.partition.model.stage_cache import StageCache
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.model.wiring import Arguments, Carried, Wiring, arguments_of, unflattened

Move = Callable[[Tensor, torch.device], Tensor]


def hidden_of(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return args[0] if args else kwargs.get("hidden_states")


@dataclass
class _Passage:
    """What stand-ins read and write during one forward. If they held the stage model, it would be in a cycle."""

    entering: Sequence[Carried]
    leaving: Sequence[Carried]
    shape: Sequence[int] = ()  # Rows and tokens.
    given: list[Tensor] = field(default_factory=list)  # The stage's input.
    received: list[object] = field(default_factory=list)  # For each of `entering`.
    hidden: list[Tensor] = field(default_factory=list)  # The stage's output.
    sent: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)  # By the place in `leaving`.

    def filled(self, block: int, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        """A block's arguments, with the values that came over the cut."""
        arguments = arguments_of(args, kwargs)
        for carried, value in zip(self.entering, self.received, strict=True):
            for use in (use for use in carried.uses if use.block == block):
                if carried.is_addend:
                    assert isinstance(value, Tensor)
                    use.write(arguments, use.read(arguments)[0] + value)
                else:
                    use.write(arguments, value)
        return arguments

    def clear(self) -> None:
        self.given, self.received, self.hidden, self.sent = [], [], [], {}


class StageModel:
    """A copy of the model that runs `blocks`, and what lies before or after them if they are the first or last.

    It maps embeddings (first) or a hidden state to a hidden state or the head's input (last), each followed by what
    the cut carries. With no blocks it starts from the last block's output, and with `after_head` from the head's, to
    apply any scale or soft-cap. A copy misses later changes to the model, so one is made for each call.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        wiring: Wiring,
        blocks: range,
        device: torch.device,
        move: Move,
        *,
        after_head: bool = False,
        replays: bool = False,
    ) -> None:
        self._replay = Replay() if replays else None
        self._anatomy, self._needs_ids = anatomy, wiring.takes_ids(0 in blocks)
        self._keywords, self._writes_embeds = logits_only(anatomy.model), wiring.writes_embeds
        self._takes_row_bounds = takes_row_bounds(anatomy.model)
        self._is_first = 0 in blocks
        self._rows_axis = 0 if self._is_first or after_head else wiring.rows_axis
        self._passage = passage = _Passage(wiring.carried.get(blocks.start, ()), wiring.carried.get(blocks.stop, ()))
        # NaN spreads to the result if a model uses its embeddings past the first block, and the probe sees that.
        self._nan = torch.full((), math.nan, dtype=anatomy.dtype, device=device)
        is_last = blocks.stop == len(anatomy.blocks) and not after_head
        owned = {*(anatomy.prelude if self._is_first else ()), *(anatomy.epilogue if is_last else ())}
        parts: dict[str, Part | list[Part]] = {anatomy.block_list: self._block_list(wiring, blocks, after_head)}
        self._rotary = [anatomy.module(name) for name in (*owned, *anatomy.blocks[blocks.start : blocks.stop])]
        for name in {*anatomy.prelude, *anatomy.epilogue} - owned:
            module = anatomy.module(name)
            if next(module.parameters(), None) is not None:
                features = anatomy.features.get(name) if wiring.needs_ids else None
                parts[name] = StandIn(module, partial(_skip_part, self._nan, passage, features))
            else:
                parts[name] = copy = twin(module, lambda buffer: move(buffer, device).clone()).eval()
                self._rotary.append(copy)
        if self._is_first and self._needs_ids:
            parts[anatomy.embedding] = StandIn(anatomy.module(anatomy.embedding), partial(_give, passage, None))
        for name in anatomy.epilogue if is_last else ():
            parts[name] = self._recorded(anatomy.module(name))
        if anatomy.head is not None:
            head = partial(_give, passage, None) if after_head else partial(_leave, passage, -1, None)
            parts[anatomy.head] = StandIn(anatomy.module(anatomy.head), head)
        self._model = with_parts(anatomy.model, parts, lambda buffer: move(buffer, device))
        path = anatomy.block_list.split(".")
        self._around_blocks = [self._model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        forget_images(self._around_blocks)
        for module in () if blocks else self._around_blocks:  # The model's own dropout would work on the dummy input.
            module.training = False

    @classmethod
    def after_blocks(
        cls, anatomy: Anatomy, wiring: Wiring, device: torch.device, move: Move, *, after_head: bool = False
    ) -> Callable[..., Tensor]:
        if after_head and anatomy.task is not Task.LM:  # Only a classifier's pooling follows, which readouts do.
            return lambda x, stage_cache=None: x
        count = len(anatomy.blocks)
        stage_model = cls(anatomy, wiring, range(count, count), device, move, after_head=after_head)
        return lambda x, stage_cache=None: stage_model((x,), stage_cache)[0]

    def _block_list(self, wiring: Wiring, blocks: range, after_head: bool) -> list[Part]:
        """A plain list: models slice theirs on every call, which is slow for a ModuleList."""
        own: list[nn.Module] = list(self._anatomy.model.get_submodule(self._anatomy.block_list))
        result: list[Part] = [*own]
        passage, arities = self._passage, wiring.arities
        receivers = {use.block for carried in passage.entering for use in carried.uses}
        for i, block in enumerate(own):
            if i >= blocks.stop:
                result[i] = StandIn(block, partial(_leave, passage, i, arities[i]))
            elif i < blocks.start:
                gives = not blocks and not after_head
                skip = partial(_give, passage, arities[i]) if gives else partial(_skip_block, arities[i])
                result[i] = StandIn(block, skip)
            elif i == blocks.start > 0 or i in receivers:
                result[i] = StandIn(block, partial(_enter, passage, i, i == blocks.start, self._recorded(block)))
            else:
                result[i] = self._recorded(block)
        return result

    def _recorded(self, module: nn.Module) -> Part:
        return module if self._replay is None else StandIn(module, partial(self._replay.record, module))

    def __call__(
        self,
        inputs: Sequence[Tensor],
        stage_cache: StageCache | None = None,
        pack: Pack | None = None,
        **placing: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """`placing` may hold `position_ids`, a mask, `input_ids` if the model needs them, and images.

        Right padding needs no mask, and masks cost a host sync.
        """
        if pack is not None:
            return self._forward(inputs, stage_cache, placing, pack)
        replay = self._replay
        if replay is None or not replay.is_chain or any(value is not None for value in placing.values()):
            return self._forward(inputs, stage_cache, placing)
        (x,) = inputs
        key = (x.shape, x.dtype, None if stage_cache is None else stage_cache.get_seq_length())
        if key == replay.key:
            return (replay.run(x, stage_cache),)
        result = None
        replay.begin(x, stage_cache)
        try:
            (result,) = self._forward(inputs, stage_cache, placing)
        finally:
            replay.end(key, result)
        return (result,)

    def _forward(
        self,
        inputs: Sequence[Tensor],
        stage_cache: StageCache | None,
        placing: dict[str, Tensor | None],
        pack: Pack | None = None,
    ) -> tuple[Tensor, ...]:
        masks = pack or (None if stage_cache is None else stage_cache.in_place)
        x, passage = inputs[0], self._passage
        passage.shape = shape = x.shape[self._rows_axis : self._rows_axis + 2]
        kwargs = self._keywords | {name: value for name, value in placing.items() if value is not None}
        if self._takes_row_bounds and all(value is None or name == "input_ids" for name, value in placing.items()):
            kwargs |= row_bounds(shape, x.device, stage_cache)
        kwargs["use_cache"] = stage_cache is not None
        if stage_cache is not None:
            kwargs[self._anatomy.cache_keyword] = stage_cache
        if self._anatomy.rope_limit is not None:
            for module in self._rotary:
                reset_rope(module)
        if not self._needs_ids:
            kwargs.pop("input_ids", None)
            embeds = x if self._is_first else self._nan.expand(*shape, self._anatomy.width)
            kwargs["inputs_embeds"] = embeds.clone() if self._writes_embeds else embeds
        elif "input_ids" not in kwargs:
            kwargs["input_ids"] = torch.full(shape, self._anatomy.filler_id, device=x.device)
        passage.given, passage.received = [x], unflattened(passage.entering, iter(inputs[1:]))
        try:
            with nullcontext() if masks is None else masking(self._around_blocks, masks.mask):
                return (getattr(self._model.forward(**kwargs), self._anatomy.task.field),)
        except Reached:
            return (*passage.hidden, *(with_data(x) for _, tensors in sorted(passage.sent.items()) for x in tensors))
        finally:
            passage.clear()


def _as_output(hidden: object, arity: int | None) -> object:
    return hidden if arity is None else (hidden, *[None] * (arity - 1))


def _skip_block(arity: int | None, /, *args: object, **kwargs: object) -> object:
    return _as_output(hidden_of(args, kwargs), arity)


def _give(passage: _Passage, arity: int | None, /, *_args: object, **_kwargs: object) -> object:
    return _as_output(passage.given[0], arity)


def _enter(passage: _Passage, index: int, is_first: bool, block: Part, /, *args: object, **kwargs: object) -> object:
    arguments = passage.filled(index, args, kwargs)
    if is_first:
        arguments[0 if args else "hidden_states"] = passage.given[0]
    return block(*(arguments[i] for i in range(len(args))), **{name: arguments[name] for name in kwargs})


def _leave(passage: _Passage, index: int, arity: int | None, /, *args: object, **kwargs: object) -> object:
    """Stands for a later block, or the head. The forward ends once all that crosses the cut has been seen."""
    arguments = passage.filled(index, args, kwargs)
    hidden = arguments[0 if args else "hidden_states"]
    assert isinstance(hidden, Tensor)
    passage.hidden = passage.hidden or [hidden]
    firsts = (carried.uses[0] for carried in passage.leaving)
    passage.sent |= {i: use.read(arguments) for i, use in enumerate(firsts) if use.block == index}
    if len(passage.sent) == len(passage.leaving):
        raise Reached
    return _as_output(torch.zeros_like(hidden), arity)  # The next block's input is then its addend alone.


def _skip_part(
    nan: Tensor, passage: _Passage, features: Sequence[int] | None, /, *args: object, **kwargs: object
) -> Tensor:
    """Stands for a module with weights on another stage. Keeps the shape of a hidden state; a lookup gives NaN."""
    if features is not None:
        return nan.expand(*passage.shape, *features).clone()
    candidates = (*args, *kwargs.values())
    return next((x for x in candidates if isinstance(x, Tensor) and x.is_floating_point() and x.ndim >= 3), nan)


class Stage(nn.Module):
    """What `ShardedModel.stages` lists: one stage's modules. It is called once for each micro-batch."""

    def __init__(self, parts: Sequence[nn.Module], make_stage_model: Callable[[], StageModel]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.make_stage_model = make_stage_model

    def forward(
        self,
        x: Tensor,
        *carried: Tensor,
        stage_model: StageModel | None = None,
        stage_cache: StageCache | None = None,
        pack: Pack | None = None,
        **placing: Tensor | None,
    ) -> Tensor | tuple[Tensor, ...]:
        """The hidden state, in a tuple if the cut carries more."""
        outputs = (stage_model or self.make_stage_model())((x, *carried), stage_cache, pack, **placing)
        return outputs if len(outputs) > 1 else outputs[0]
