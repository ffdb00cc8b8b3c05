"""One traced forward: is the model a plain chain of blocks?"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from torch import Tensor, nn

from shardpipe.compat.copies import StandIn, with_parts
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.sites import Site, hook_at
from shardpipe.partition.model.stage import hidden_of
from shardpipe.partition.model.tasks import Task


class Moment(NamedTuple):
    """When a site fires for the last time."""

    order: int
    blocks: int  # How many have begun by then.
    is_only: bool


@dataclass
class Structure:
    arities: list[int | None] = field(default_factory=list)
    rows_axis: int = 0  # Of the hidden state. Some models keep several streams along the first.
    token_shape: tuple[int, ...] = ()  # The hidden state's other axes.
    token_shaped: dict[Site, Moment] = field(default_factory=dict)  # The sites that hold [rows, tokens, ...].
    objections: list[str] = field(default_factory=list)  # To running it as stages.


def trace_structure(anatomy: Anatomy, ids: Tensor) -> tuple[Structure, Tensor]:
    """The structure and the logits."""
    tracer = _Tracer(anatomy, ids)
    blocks = [StandIn(block, partial(tracer.run_block, i, block)) for i, block in enumerate(tracer.blocks)]
    model = with_parts(anatomy.model, {anatomy.block_list: blocks})
    with ExitStack() as hooks:
        for part in anatomy.parts:
            for name, module in anatomy.module(part).named_modules(prefix=part):
                for site in (Site(name, is_input=True), Site(name)):
                    hooks.enter_context(hook_at(site, module, partial(tracer.saw, part, site, module)))
        logits = anatomy.by_token(model, input_ids=ids)
    structure = tracer.structure
    if tracer.order != list(range(len(blocks))):
        structure.objections.insert(0, "its blocks do not run once each, in order")
    if anatomy.task is not Task.BACKBONE and Site(anatomy.head or "") not in structure.token_shaped:
        structure.objections.append("its logits do not come from one output layer")
    in_parts = {weight for part in anatomy.parts for weight in anatomy.module(part).parameters()}
    for name, weight in anatomy.model.named_parameters():
        if weight not in in_parts:
            structure.objections.append(f"its weight {name} belongs to no one stage")
    return structure, logits


class _Tracer:
    def __init__(self, anatomy: Anatomy, ids: Tensor) -> None:
        self.structure = Structure()
        self.blocks = [anatomy.module(name) for name in anatomy.blocks]
        self.order: list[int] = []
        self._anatomy = anatomy
        self._shape = ids.shape
        self._clock = count()

    def saw(self, part: str, site: Site, module: nn.Module, x: object) -> None:
        sites = self.structure.token_shaped
        if isinstance(x, Tensor) and x.ndim >= 3 and x.shape[:2] == self._shape:
            sites[site] = Moment(next(self._clock), len(self.order), site not in sites)
        is_early = part in self._anatomy.epilogue and len(self.order) < len(self.blocks)
        is_late = part in self._anatomy.prelude and self.order
        if (is_early or is_late) and next(module.parameters(), None) is not None:
            self.structure.objections.append(f"{part} runs between or after its blocks")

    def run_block(self, index: int, block: nn.Module, /, *args: object, **kwargs: object) -> object:
        objections = self.structure.objections
        self.order.append(index)
        hidden = hidden_of(args, kwargs)
        shape = hidden.shape if isinstance(hidden, Tensor) else ()
        axes = [axis for axis in (0, 1) if shape[axis : axis + 2] == self._shape]
        if not axes:
            objections.append("its hidden state is not [rows, tokens, ...]")
        self.structure.rows_axis = rows = min(axes, default=0)
        self.structure.token_shape = (*shape[:rows], *shape[rows + 2 :])
        sizes = [(x, len(x)) for x in (*args, *kwargs.values()) if isinstance(x, list)]
        output = block(*args, **kwargs)
        if any(len(container) != size for container, size in sizes):
            objections.append("its blocks leave a list for later blocks")
        self.structure.arities.append(len(output) if isinstance(output, tuple | list) else None)
        return output
