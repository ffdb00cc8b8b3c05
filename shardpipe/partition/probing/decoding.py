"""The trial of `generate` on the tree: two steps for two lines that share a start, beside the model's own forward."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.partition.layout.cache_layout import CacheLayout
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.in_place import InPlace
from shardpipe.partition.model.line_cache import Contexts, Lines, fill
from shardpipe.partition.model.stage_cache import StageCache
from shardpipe.partition.probing.bench import COMMON, LONG, PAD, SHORT, Bench
from shardpipe.partition.probing.generating import generated_logits

_STEPS = 2


class Decoding(NamedTuple):
    """What a model's steps may do."""

    objection: str | None = None  # Why none can run on the tree.
    mixes_lengths: bool = False  # Lines of different lengths may take one together.
    in_place: bool = False


def find_decoding(
    tried: Callable[[Callable[[Bench], str | None]], str | None], *, may_mix: bool, may_read_in_place: bool
) -> Decoding:
    """The first way that passes, from the fastest on. `tried` runs a trial, and gives its objection."""
    for mixes_lengths, in_place in dict.fromkeys(product((may_mix, False), (may_read_in_place, False))):
        if (objection := tried(partial(_try_steps, mixes_lengths=mixes_lengths, in_place=in_place))) is None:
            return Decoding(None, mixes_lengths, in_place)
    return Decoding(objection)


def _try_steps(bench: Bench, *, mixes_lengths: bool, in_place: bool) -> str | None:
    rows = LONG, (*SHORT, *PAD, *PAD) if mixes_lengths else (*LONG[:COMMON], *LONG[: COMMON - 1 : -1])
    lengths = tuple(len(row) - _STEPS for row in rows)
    layout = CacheLayout.of(Tree(lengths, (0, COMMON)), pads=False, saving=0)
    lines, stages = Lines(layout, np.arange(2), bench.move, _STEPS), range(len(bench.placement.devices))
    caches = [[StageCache(keep=True) for _ in stages] for _ in rows]
    for row, own in zip(rows, caches, strict=True):
        bench.staged(bench.ids(row[:-_STEPS]), own)
    slots = np.array([[0], [lengths[0]]]) + np.arange(max(lengths))
    found = Contexts(slots, np.array([[0, 0], [1, 0]]), np.arange(2))
    for stage in stages:
        fill([lines], stage, [dict(own[stage].take()) for own in caches], found)
    logits, uses = [], list[InPlace]()
    for step in range(-_STEPS, 0):
        placing = lines.placing(bench.wiring.first_position, bench.anatomy.keywords, torch.device("cpu"))
        own = [lines.stage_cache(stage, in_place=in_place, window=0) for stage in stages]
        logits.append(bench.staged(bench.ids(*([row[step]] for row in rows)), own, placing=placing))
        uses += [each.in_place for each in own if each.in_place is not None]
        lines.steps += 1
    if in_place and (any(each.copies for each in uses) or not any(each.calls for each in uses)):
        return "its keys do not reach the decoding kernel"
    expected = torch.stack([x[-_STEPS:] for x in bench.alone(*rows)])
    agree = all(map(bench.agree, torch.cat(logits, 1), expected))
    return None if agree else "it gives other logits when it takes one token at a time"


def try_own_loop(bench: Bench) -> str | None:
    """Some models' `generate` adds tokens or inputs of its own, or its cache forgets what the forward would see."""
    ids = bench.ids(LONG)
    logits = generated_logits(bench.anatomy.model, ids, torch.ones_like(ids))[0]
    agree = bench.agree(logits, bench.alone((*LONG, *[0] * (len(logits) - 1)))[0][-len(logits) :])
    return None if agree else "its `generate` gives other logits than its forward"
