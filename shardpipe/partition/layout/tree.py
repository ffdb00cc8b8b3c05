"""A call's rows as a prefix tree: a start that several rows have in common is one path.

Rows are sorted so that those with a common start are neighbours. The tree is then no more than each row's length and
its *fork*: the position at which it leaves the row before it. A row that another row starts with needs no token of its
own, and so the tree lists only the others, its *leaves*.

    the cat sat          length 3, fork 0
    the cat ran off      length 4, fork 2
    the dog              length 2, fork 1

A *position* counts a row's tokens, with the soft prompt put in and the padding taken out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

KEY_BITS = 40  # A key is below 2**40, which leaves the higher bits for its row's group.


@dataclass(frozen=True)
class Tree:
    """The shape alone, so that calls of equal shape get the same layout. Each tuple has an entry for each leaf."""

    lengths: tuple[int, ...]
    forks: tuple[int, ...]
    groups: tuple[int, ...] = ()  # If given: leaves of one group are neighbours, and are read out together.

    @classmethod
    def after(cls, shared: int, lengths: Sequence[int]) -> "Tree":
        """Rows that have their first `shared` positions in common, and no others."""
        return cls(tuple(lengths), (0, *[shared] * (len(lengths) - 1)))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def tokens(self) -> int:
        """Distinct ones: the fewest that a call must compute."""
        return sum(self.lengths) - sum(self.forks)


@dataclass(frozen=True)
class Forest:
    """A tree, and where the caller's rows are in it."""

    tree: Tree
    leaves: np.ndarray  # [rows]: the leaf on whose path each row lies, or -1 if another replica computes the row.
    lengths: np.ndarray  # [rows]: the positions that each row needs.

    @cached_property
    def _by_leaf(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows, sorted by leaf and then longest first; and where each leaf's rows start among them."""
        rows = np.lexsort((-self.lengths, self.leaves))
        return rows, np.searchsorted(self.leaves[rows], np.arange(len(self.tree) + 1))

    def longest_rows(self, leaves: np.ndarray) -> np.ndarray:
        """For each of `leaves`, a row that reaches its end."""
        rows, starts = self._by_leaf
        return rows[starts[leaves]]

    def rows_of(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All rows that lie on `leaves`, and for each the index of its leaf in `leaves`."""
        rows, starts = self._by_leaf
        counts = starts[leaves + 1] - starts[leaves]
        owners = np.repeat(np.arange(len(leaves)), counts)
        return rows[np.arange(len(owners)) + (starts[leaves] - counts.cumsum() + counts)[owners]], owners

    def part(self, index: int, count: int) -> "Forest | None":
        """One of `count` runs of leaves with about equal work, and no group divided. None if it is left empty."""
        tree = self.tree
        own = np.subtract(tree.lengths, tree.forks) + 1
        firsts = np.flatnonzero(np.diff(tree.groups or range(len(tree)), prepend=-1))
        sizes = np.add.reduceat(own, firsts)
        parts = (sizes.cumsum() - sizes / 2) * count // sizes.sum() if len(firsts) > count else np.arange(len(firsts))
        mine = np.flatnonzero(np.repeat(parts, np.diff(firsts, append=len(tree))) == index)
        if not len(mine):
            return None
        start, stop = int(mine[0]), int(mine[-1]) + 1
        part = Tree(tree.lengths[start:stop], (0, *tree.forks[start + 1 : stop]), tree.groups[start:stop])
        is_mine = (self.leaves >= start) & (self.leaves < stop)
        return Forest(part, np.where(is_mine, self.leaves - start, -1), self.lengths)


def grow(
    keys: np.ndarray,
    lengths: np.ndarray,
    groups: np.ndarray | None = None,
    confirm: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    *,
    nests: bool = True,
) -> Forest:
    """The tree of rows whose tokens have these `keys`.

    Args:
        keys: [rows, any width]. Two tokens may be one node if they, and all before them, have equal keys. From a
            row's first 0 on, and past the array's width, its tokens are its own.
        lengths: [rows], each at least 1.
        groups: [rows], counted from 0. Beyond the start that a whole group has in common, its rows share only with
            one another. That keeps them neighbours, so that no group is held while others run.
        confirm: For keys that are only hashes. Given the rows in order and the forks by key, it returns the true forks.
        nests: If False, a row that a longer one starts with is a leaf too.
    """
    keys = np.pad(keys, ((0, 0), (0, 1)))
    keys[np.arange(keys.shape[1]) >= lengths[:, None]] = 0
    limits = (keys == 0).argmax(1)
    keys[np.arange(keys.shape[1]) >= limits[:, None]] = 0
    if groups is not None:
        depths, leaders = np.full(groups.max() + 1, keys.shape[1]), np.unique(groups, return_index=True)[1]
        np.minimum.at(depths, groups, _common(keys, keys[leaders[groups]], limits))
        keys[np.arange(len(keys)), depths[groups]] |= (groups + 1) << KEY_BITS
    # As big-endian bytes a row is one string, which numpy sorts far faster than it does column by column.
    order = np.argsort(keys.astype(">u8").view(f"S{8 * keys.shape[1]}")[:, 0], kind="stable")
    keys, limits = keys[order], limits[order]
    forks = np.append(0, _common(keys[1:], keys[:-1], np.minimum(limits[1:], limits[:-1])))
    forks = forks if confirm is None else confirm(order, forks)

    is_leaf = np.append(forks[1:] < lengths[order[:-1]], True)
    if not nests:
        is_leaf[:-1] |= np.diff(lengths[order]) != 0
    if groups is not None:
        is_leaf[:-1] |= np.diff(groups[order]) != 0
    ends = np.flatnonzero(is_leaf)
    leaves = np.empty_like(order)
    leaves[order] = is_leaf.cumsum() - is_leaf
    tree = Tree(
        tuple(lengths[order[ends]].tolist()),
        tuple(np.minimum.reduceat(forks, np.append(0, ends[:-1] + 1)).tolist()),
        () if groups is None else tuple(groups[order[ends]].tolist()),
    )
    return Forest(tree, leaves, lengths)


def _common(one: np.ndarray, other: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Row by row, the length of the start that both have."""
    return ((one != other) | (np.arange(one.shape[1]) >= limits[:, None])).argmax(1)
