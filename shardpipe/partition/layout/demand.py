"""What a call needs, and what its layout may do."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardpipe.partition.layout.tree import Tree

_LEAST_LOSS_FN_TOKENS = 256  # A head that runs on fewer spends much of its time reading its weights.


@dataclass(frozen=True)
class Demand:
    tree: Tree
    # For each leaf: the positions whose loss needs the head, and the first of them. Empty if there are no labels.
    label_counts: tuple[int, ...] = ()
    label_starts: tuple[int, ...] = ()
    has_logits: bool = False  # The head runs at every position, unfused.
    loss_fn_columns: int = 0  # Of the logits that a `loss_fn` may read for each row.
    loss_fn_rows: int = 1  # The most that it must be given at once.
    has_prompt: bool = False  # The start of all rows is a soft prompt, which is computed once however short it is.
    backward: bool = True
    keeps_graph: bool = False  # One connected graph, so no activation is freed before the call ends.
    inputs_need_gradient: bool = True  # Otherwise backward stops at the first trained weight.
    input_bytes: int = 0  # A copy of `inputs_embeds` or `pixel_values`, on the first stage throughout.
    input_gradient_bytes: int = 0  # Their gradient, there from the end of the first backward.
    tower_bytes: tuple[tuple[int, int, int], ...] = ()  # Of an image: its leaf, its position and what its tower saves.
    past: int = 0  # Tokens before every row, whose state is given. The tree and the limits below leave them out.
    frozen: tuple[int, ...] = ()  # For each leaf, how many of its first positions need no backward. Empty for none.
    may_chunk: bool = False
    whole_lines: bool = False  # Only shared prefixes and frozen starts may be cut, as an intervention reads whole rows.
    in_place: bool = False  # Stacks and chunks read earlier keys where they are.
    may_lend: bool = False  # The first stage has the head's weight too, as its embedding, and can run the head.
    may_pad: bool = True  # Otherwise only rows of equal length go together.
    least_width: int = 1  # Of a micro-batch that reads earlier ones.
    pack_limit: int = 0  # The most slots in a pack, with the keys that it reads. 0 forbids packs.
    more_rows: int = 0  # Rows like the tree's that are left out of it: a plan lays out only a part of a large batch.
    round_up_to: int = 0  # Widths are rounded up to a few sizes, but not past this.

    def least_width_from(self, start: int) -> int:
        return self.least_width if start or self.past else 1

    def frozen_stop(self, leaves: Iterable[int]) -> int:
        """The first position at which any of them needs a backward."""
        return min(self.frozen[leaf] for leaf in leaves) if self.frozen else 0


def loss_fn_tokens(slots: int) -> int:
    """The most logits, in rows times columns, that `loss_fn` gets at once from a micro-batch of so many slots.

    Padding and shared prefixes take no slots, but do take logits. One row, or one group, may still be more.
    """
    return max(slots, _LEAST_LOSS_FN_TOKENS)
