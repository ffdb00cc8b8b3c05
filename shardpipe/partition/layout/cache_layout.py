"""Where the cache of `generate` holds each line's context. A *line* is one row of transformers' loop.

    shared, and read-only                 each line's own
    stack 0        stack 1
    the cat        sat on the             mat   . . .
                                          hat   . . .
                   ran off the            roof  . . .

A *node* is a run of tokens that one or more lines read. Nodes of like size, of which no line reads two, form a stack,
and attention takes a stack in one call. The last few tokens of each context are the line's own, and new ones follow.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shardpipe.partition.layout.arranging import Branch, Limits, find_shared_prefixes
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.tree import Tree

_LEAST_SAVED_TOKENS = 16  # By a shared node. Fewer are not worth another call of attention in each layer.
_MOST_PADDING = 0.1  # Of the distinct tokens: in the lines' own parts, and in each stack.
_MOST_HIDDEN = 3  # The pairs of a line and a token in a node, over those that are not masked.


class _Node(NamedTuple):
    level: int  # How many nodes its lines read before it.
    lines: range
    start: int
    stops: np.ndarray  # For each of its lines.

    @property
    def width(self) -> int:
        return int(self.stops.max()) - self.start


class NodeStack(NamedTuple):
    first: int  # Its first slot. The others follow node by node.
    width: int
    # For each line:
    nodes: np.ndarray  # The node that it reads, or -1.
    starts: np.ndarray  # The position of that node's first token.
    counts: np.ndarray  # How many of that node's tokens it reads.


@dataclass(frozen=True)
class CacheLayout:
    lengths: np.ndarray  # Of each line's context.
    own_width: int  # A shorter context is padded on the left.
    stacks: Sequence[NodeStack]
    held: np.ndarray  # [2, slots]: a line and a position that have each shared slot's token.

    @classmethod
    def of(
        cls,
        tree: Tree,
        *,
        least_own: int = 0,
        pads: bool = True,
        mixes_rows: bool = True,
        saving: int = _LEAST_SAVED_TOKENS,
    ) -> "CacheLayout":
        """`tree` has a leaf for each line, of which the last `least_own` tokens must be the line's own.

        Without `pads`, no line's own part is padded. Without `mixes_rows`, no mask hides another row's tokens.
        """
        lengths = np.array(tree.lengths)
        shared = list(_shared_nodes(find_shared_prefixes(Demand(tree), Limits(tree.tokens, saving=saving)), mixes_rows))
        starts, levels = np.zeros_like(lengths), np.zeros_like(lengths)  # Of what follows each line's shared nodes.
        for node in shared:
            starts[node.lines], levels[node.lines] = node.stops, node.level + 1
        own_width = max(_own_width(lengths - starts, _MOST_PADDING * tree.tokens * pads), least_own)
        ends = lengths - own_width
        nodes = [node._replace(stops=np.minimum(node.stops, ends[node.lines])) for node in shared]
        nodes += [_Node(levels[i], range(i, i + 1), starts[i], ends[i : i + 1]) for i in range(len(tree))]
        stacks, held = list[NodeStack](), [np.empty((2, 0), dtype=np.int64)]
        for alike in _alike([node for node in nodes if node.width > 0]):
            stacks.append(_stack(alike, sum(each.shape[1] for each in held), len(tree)))
            for node in alike:  # Padding repeats the node's last token.
                positions = node.start + np.arange(stacks[-1].width).clip(max=node.width - 1)
                held.append(np.stack([np.full_like(positions, node.lines[node.stops.argmax()]), positions]))
        return cls(lengths, own_width, stacks, np.concatenate(held, 1))

    def own_positions(self, lines: np.ndarray) -> np.ndarray:
        """[lines, own width]. Padding repeats the first token."""
        return (self.lengths[lines, None] + np.arange(-self.own_width, 0)).clip(0)

    def shared_slots(self, lines: np.ndarray) -> np.ndarray:
        """[lines, columns]: the slots of all that precedes their own parts, and -1 at padding on the left."""
        ends = self.lengths[lines] - self.own_width
        table = np.full((len(lines), max(ends.max(), 0)), -1)
        for stack in self.stacks:
            i, offsets = np.nonzero(np.arange(stack.width) < stack.counts[lines, None])
            columns = table.shape[1] - ends[i] + stack.starts[lines[i]] + offsets
            table[i, columns] = stack.first + stack.nodes[lines[i]] * stack.width + offsets
        return table


def _shared_nodes(root: Branch, mixes_rows: bool) -> Iterator[_Node]:
    """Each before those that follow it. A branch with most of a node's lines goes on in that node, to keep them few."""
    pending = [(root, 0)]
    while pending:
        first, level = pending.pop()
        stops = np.zeros(len(first.leaves), dtype=np.int64)
        path = [first]
        for branch in path:
            stops[np.subtract(branch.leaves, first.leaves.start)] = branch.stop
            for each in branch.branches:
                seen = (stops - first.start).sum() + len(each.leaves) * (each.stop - each.start)
                is_main = 2 * len(each.leaves) > len(branch.leaves)
                if mixes_rows and is_main and len(stops) * (each.stop - first.start) <= _MOST_HIDDEN * seen:
                    path.append(each)
                else:
                    pending.append((each, level + 1))
        yield _Node(level, first.leaves, first.start, stops)


def _own_width(rests: np.ndarray, most_padding: float) -> int:
    """The widest that a few tokens of padding allow. `rests` is what each line shares with no other."""
    rests = np.sort(rests)
    padding = rests * np.arange(1, len(rests) + 1) - rests.cumsum()
    return int(rests[padding <= most_padding][-1])


def _alike(nodes: Sequence[_Node]) -> Iterator[list[_Node]]:
    """The nodes of each stack, in the order of their lines."""
    for _, level in groupby(sorted(nodes, key=lambda x: (x.level, -x.width)), lambda x: x.level):
        stacks: list[list[_Node]] = []
        width = most_lines = tokens = pairs = 0
        for node in level:
            count, most_lines = len(stacks[-1]) + 1 if stacks else 1, max(most_lines, len(node.lines))
            tokens, pairs = tokens + node.width, pairs + node.width * len(node.lines)
            is_padded = count * width > (1 + _MOST_PADDING) * tokens + _LEAST_SAVED_TOKENS
            if not stacks or is_padded or count * width * most_lines > 2 * pairs + _LEAST_SAVED_TOKENS:
                stacks.append([])
                width, most_lines, tokens, pairs = node.width, len(node.lines), node.width, node.width * len(node.lines)
            stacks[-1].append(node)
        yield from (sorted(each, key=lambda x: x.lines.start) for each in stacks)


def _stack(alike: Sequence[_Node], first: int, lines: int) -> NodeStack:
    nodes, starts, counts = np.zeros((3, lines), dtype=np.int64)
    for i, node in enumerate(alike):
        nodes[node.lines], starts[node.lines], counts[node.lines] = i, node.start, (node.stops - node.start).clip(0)
    return NodeStack(first, int(counts.max()), np.where(counts > 0, nodes, -1), starts, counts)
