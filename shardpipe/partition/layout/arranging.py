"""Cutting a tree into micro-batches.

First the *shared prefixes* are chosen: paths that enough leaves share to be worth a micro-batch of their own. The rest
of each leaf is then packed, or stacked, with others that follow the same prefix. Only shared prefixes and chunks are
ever read, each by its descendants alone, so a stage holds no more of them than the tree is deep.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from shardpipe.kernels.sizes import rounded_size
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import MicroBatch
from shardpipe.partition.layout.tree import Tree

# What a shared prefix must save, as a share of a micro-batch's tokens. It has costs: leaves after different prefixes
# cannot go together, and a stack that reads one needs a mask, which a pack needs anyway.
_PACKED_SAVING, _STACKED_SAVING = 0.1, 0.25
# The same, as a share of the tokens that would read it. So one first token that all rows have is not worth sharing.
_LEAST_SHARE_SAVED = 0.03
_LEAST_FROZEN_TOKENS = 4  # Fewer, such as a row's first token, take less time in backward than one more forward does.

Cluster = range  # Neighbouring leaves that stay in one micro-batch if they fit: a small subtree, or a group.
Bundles = list[list[int]]  # The leaves of each of some micro-batches.
# Where chunks start, given a start, a stop, and whether they are a shared prefix's.
ChunkStarts = Callable[[int, int, bool], Sequence[int]]


@dataclass
class Branch:
    """A shared prefix, which is empty at the root, and the clusters and further prefixes that follow it."""

    leaves: range
    start: int
    stop: int
    clusters: list[Cluster] = field(default_factory=list)
    branches: list["Branch"] = field(default_factory=list)

    def walk(self) -> Iterator["Branch"]:
        pending = [self]
        while pending:
            yield (branch := pending.pop())
            pending += reversed(branch.branches)


class Limits(NamedTuple):
    """On each micro-batch. A single leaf may pass them."""

    tokens: int  # With padding. It also decides which shared prefixes are worth having.
    packs: bool = False
    lines: int | None = None  # Takes the place of `tokens` in stacking.
    # The tokens that a shared prefix, or one more stack, must save. By default a share of `tokens`.
    saving: float | None = None


def find_shared_prefixes(demand: Demand, limits: Limits) -> Branch:
    tree = demand.tree
    # Where neighbours part. Those of one group part half a position later, which makes each group a subtree.
    partings = 2 * np.array(tree.forks)
    if tree.groups:
        partings[1:] += np.diff(tree.groups) == 0
    least_own = 1 if demand.may_pad else demand.least_width  # The positions that each leaf keeps for itself.
    root = Branch(range(len(tree)), 0, 0)
    pending = [(root, root.leaves, 0)]
    while pending:  # Not recursive: a tree can be thousands of forks deep.
        branch, leaves, repeated = pending.pop()
        is_root = len(leaves) == len(tree) > 1
        may_pack = limits.packs and not (is_root and _has_frozen_start(demand, leaves, 0, min(tree.forks[1:])))
        if len(leaves) == 1 or (may_pack and _fits(demand, limits, leaves, branch.stop)):
            branch.clusters.append(leaves)
            continue
        parting = int(partings[leaves.start + 1 : leaves.stop].min())
        depth = max(min(parting // 2, min(tree.lengths[leaves.start : leaves.stop]) - least_own), branch.stop)
        is_group = bool(tree.groups) and tree.groups[leaves[0]] == tree.groups[leaves[-1]]
        cuts = leaves.start + 1 + np.flatnonzero(partings[leaves.start + 1 : leaves.stop] == parting)
        parts = list(starmap(range, pairwise([leaves.start, *cuts.tolist(), leaves.stop])))
        # The largest part can get a longer shared prefix later, so only the other parts gain by one that ends here.
        largest = max(parts, key=len)
        repeated += (len(leaves) - len(largest)) * (depth - branch.stop)
        has_shared_prefix = _is_worth_sharing(demand, limits, leaves, branch.stop, depth, repeated)
        if is_group and not has_shared_prefix and not limits.packs and _fits(demand, limits, leaves, branch.stop):
            branch.clusters.append(leaves)
            continue
        # A large group has its micro-batches to itself. If groups shared them, each would be held for the next.
        if has_shared_prefix or is_group:
            branch.branches.append(Branch(leaves, branch.stop, depth if has_shared_prefix else branch.stop))
            branch = branch.branches[-1]
        pending += [(branch, part, repeated * (part is largest and not has_shared_prefix)) for part in reversed(parts)]
    return root


def _has_frozen_start(demand: Demand, leaves: Sequence[int], start: int, stop: int, lines: int = 1) -> bool:
    """Whether enough of positions `start` to `stop` need no backward to be worth a micro-batch of their own."""
    return (min(demand.frozen_stop(leaves), stop) - start) * lines >= _LEAST_FROZEN_TOKENS


def _packed_tokens(tree: Tree, leaves: range, start: int) -> int:
    return sum(tree.lengths[leaves.start : leaves.stop]) - sum(tree.forks[leaves.start + 1 : leaves.stop]) - start


def _fits(demand: Demand, limits: Limits, leaves: range, start: int) -> bool:
    if limits.packs:
        return _packed_tokens(demand.tree, leaves, start) <= min(limits.tokens, demand.pack_limit - start)
    lengths = demand.tree.lengths[leaves.start : leaves.stop]
    is_full = len(leaves) > limits.lines if limits.lines else len(leaves) * (max(lengths) - start) > limits.tokens
    return not is_full and (demand.may_pad or min(lengths) == max(lengths))


def _is_worth_sharing(demand: Demand, limits: Limits, leaves: range, start: int, stop: int, repeated: int) -> bool:
    """Whether positions `start` to `stop` should be a shared prefix, or else be computed again in each line.

    `repeated` is how many tokens stacks would compute again, since the last shared prefix, if there is none here.
    """
    tree, is_root = demand.tree, len(leaves) == len(demand.tree)
    if stop - start < demand.least_width_from(start):
        return False
    if is_root and (demand.has_prompt or _has_frozen_start(demand, leaves, start, stop)):
        return True
    tokens = _packed_tokens(tree, leaves, stop)
    room = min(limits.tokens, demand.pack_limit - start) - (stop - start)
    lines = min(len(leaves), max(-(-tokens // room), 2)) if limits.packs and room > 0 else len(leaves)
    saved = (lines - 1) * (stop - start)
    least = limits.tokens * (_PACKED_SAVING if limits.packs else _STACKED_SAVING * (not is_root))
    least = least if limits.saving is None else min(least, limits.saving)
    if not limits.packs and repeated < least:
        return False
    return saved >= max(least, _LEAST_SHARE_SAVED * tokens) or (limits.packs and saved > _PACKED_SAVING * tokens)


def _stacks(demand: Demand, limits: Limits, clusters: Sequence[Cluster], start: int) -> Bundles:
    """Longest first, so that little is padded."""
    widths = [max(demand.tree.lengths[cluster.start : cluster.stop]) - start for cluster in clusters]
    order = sorted(zip(widths, clusters, strict=True), key=lambda each: -each[0])

    def fill(limit: int) -> Bundles:
        stacks: Bundles = []
        widest = 0
        for i, (width, cluster) in enumerate(order):
            lines = len(cluster) + (len(stacks[-1]) if stacks else 0)
            is_full = lines > limits.lines if limits.lines else lines * widest > limit
            is_full |= (widest - width) * (len(order) - i) >= (limits.saving or math.inf) * 2
            if not stacks or is_full or (not demand.may_pad and width != widest):
                stacks.append([])
                widest = width
            stacks[-1] += cluster
        return stacks

    return fill(0) if limits.lines else _evenly(fill, limits.tokens)


def _packs(demand: Demand, limits: Limits, clusters: Sequence[Cluster], start: int) -> Bundles:
    """In the tree's order, so that neighbours share."""
    tree = demand.tree
    alone = [_packed_tokens(tree, cluster, start) for cluster in clusters]
    shared = [0, *(min(tree.forks[before.stop : own.start + 1]) - start for before, own in pairwise(clusters))]

    def fill(limit: int) -> Bundles:
        packs: Bundles = []
        tokens = 0
        for cluster, size, common in zip(clusters, alone, shared, strict=True):
            tokens += size - common
            if not packs or tokens > limit:
                packs.append([])
                tokens = size
            packs[-1] += cluster
        return packs

    return _evenly(fill, min(limits.tokens, demand.pack_limit - start))


def _evenly(fill: Callable[[int], Bundles], most: int) -> Bundles:
    """Filled to the lowest limit that makes no more of them than `most` does, so that the last is not a remnant."""
    fullest = fill(most)
    if len(fullest) == 1:
        return fullest
    return fill(1 + bisect_left(range(1, most), True, key=lambda limit: len(fill(limit)) <= len(fullest)))


def rounded_width(width: int, limit: int) -> int:
    return max(width, min(rounded_size(width), limit))


def _whole(start: int, _stop: int, _is_shared_prefix: bool) -> Sequence[int]:
    return [start]


def arrange(
    demand: Demand, limits: Limits, chunk_starts: ChunkStarts = _whole, *, tapered: bool = False
) -> tuple[MicroBatch, ...]:
    """The tree's micro-batches, depth first.

    `chunk_starts` cuts a shared prefix or a stack into chunks. With `tapered`, a quarter is split off the first and the
    last stack: other stages wait while those fill and drain the pipeline.
    """
    result: list[MicroBatch] = []

    def add_chunks(leaves: Sequence[int], lines: int, start: int, stop: int, reads: tuple[int, ...]) -> tuple[int, ...]:
        is_shared_prefix = lines < len(leaves)
        # No chunk is all padding.
        last = stop if is_shared_prefix else max(demand.tree.lengths[leaf] for leaf in leaves)
        starts = (
            [start] if demand.whole_lines and not is_shared_prefix else [*chunk_starts(start, stop, is_shared_prefix)]
        )
        if _has_frozen_start(demand, leaves, start, stop, lines):  # No chunk may crowd this cut out.
            cut = min(
                demand.frozen_stop(leaves), stop - demand.least_width if demand.frozen_stop(leaves) < last else last
            )
            starts = [start, *sorted({cut, *(x for x in starts[1:] if abs(x - cut) >= demand.least_width)})]
        starts = _spaced([x for x in starts if x < last], stop, demand.least_width)
        for begin, end in pairwise([*starts, stop]):
            result.append(MicroBatch(leaves, begin, end, (lines, end - begin), (), reads, is_read=True))
            reads = (*reads, len(result) - 1)
        return reads

    pending: list[tuple[Branch, tuple[int, ...]]] = [(find_shared_prefixes(demand, limits), ())]
    while pending:
        branch, reads = pending.pop()
        start = branch.stop
        reads = add_chunks(branch.leaves, 1, branch.start, start, reads) if start > branch.start else reads
        pending += [(each, reads) for each in reversed(branch.branches)]
        bundles = (
            (_packs if limits.packs else _stacks)(demand, limits, branch.clusters, start) if branch.clusters else []
        )
        for leaves in _tapered(bundles) if tapered and len(bundles) > 1 and not demand.tree.groups else bundles:
            if limits.packs and len(leaves) > 1:
                result.append(_pack(demand, leaves, start, reads))
                continue
            width = max(max(demand.tree.lengths[leaf] for leaf in leaves) - start, demand.least_width_from(start))
            add_chunks(tuple(leaves), len(leaves), start, start + width, reads)
            last = result[-1]  # It alone is rounded: a whole row's padding would be larger than a chunk.
            width = rounded_width(last.shape[1], demand.round_up_to - last.start)
            result[-1] = last._replace(stop=last.start + width, shape=(len(leaves), width), is_read=False)
    return _with_holds(demand.tree, result)


def _spaced(starts: Sequence[int], stop: int, least: int) -> list[int]:
    """Without those that would make a chunk narrower than `least`."""
    result = [starts[0]]
    for start in starts[1:]:
        result += [start] * (result[-1] + least <= start <= stop - least)
    return result


def _tapered(bundles: Bundles) -> Bundles:
    first, *middle, last = bundles
    lead, tail = (len(first) + 2) // 4, len(last) - (len(last) + 2) // 4
    return [leaves for leaves in (first[:lead], first[lead:], *middle, last[:tail], last[tail:]) if leaves]


def _pack(demand: Demand, leaves: Sequence[int], start: int, reads: tuple[int, ...]) -> MicroBatch:
    tree = demand.tree
    forks = (start, *(min(tree.forks[before + 1 : leaf + 1]) for before, leaf in pairwise(leaves)))
    lengths = [tree.lengths[leaf] for leaf in leaves]
    width = rounded_width(sum(lengths) - sum(forks), min(demand.round_up_to, demand.pack_limit) - start)
    return MicroBatch(tuple(leaves), start, max(lengths), (1, width), forks, reads)


def _with_holds(tree: Tree, micro_batches: Sequence[MicroBatch]) -> tuple[MicroBatch, ...]:
    """A micro-batch is needed until its readers have run, and until all groups that it has a part in are whole."""
    holds = list(range(len(micro_batches)))
    if tree.groups:
        last = {
            tree.groups[leaf]: i for i, each in enumerate(micro_batches) if not each.is_read for leaf in each.leaves
        }
        holds = [
            i if each.is_read else max(last[tree.groups[leaf]] for leaf in each.leaves)
            for i, each in enumerate(micro_batches)
        ]
    for i in reversed(range(len(micro_batches))):
        for source in micro_batches[i].reads[-1:]:
            holds[source] = max(holds[source], holds[i])
    return tuple(each._replace(held_until=hold) for each, hold in zip(micro_batches, holds, strict=True))
