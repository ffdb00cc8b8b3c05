"""The switches for the fast paths, and the warnings given when one cannot be taken."""

from dataclasses import dataclass


class SlowPathWarning(UserWarning):
    """The result is exact, but a fast path could not be used."""


class DirectPathWarning(SlowPathWarning):
    """A call runs the stages one after another, with the whole batch, where it could be expected to overlap."""


@dataclass(frozen=True, kw_only=True)
class FastPaths:
    """Switches, all on by default. They change only time, memory and rounding: turn one off to measure it.

    Attributes:
        trim: Leave out padding, and tokens after a row's last label.
        pack: Lay short rows, and branches of the token tree, end to end without padding.
        fused_head: Run the head only where it is needed, fused with the loss.
        triton: Use the GPU kernel for that loss.
        share_prompt: Compute `prompt_embeds` once for all rows.
        share_prefix: Compute once any start that rows have in common.
        share_blocks: Compute rows once up to the block at which an observer's `where` parts them.
        skip_backward: Run no backward before the first token that needs a gradient.
        token_chunks: Cut long rows when there are too few to fill the stages.
        in_place: Let attention read a shared prefix and earlier chunks where they are, without a mask.
        tree_cache: In `generate`, hold a context once for all rows that have it, and drop rows that have ended.
        lend_head: Let the first stage run part of a head that is tied to its embedding.
        replay: Reuse masks and rotary tables for a micro-batch shaped like the one before.
        overlap: Let stages work at the same time.
    """

    trim: bool = True
    pack: bool = True
    fused_head: bool = True
    triton: bool = True
    share_prompt: bool = True
    share_prefix: bool = True
    share_blocks: bool = True
    skip_backward: bool = True
    token_chunks: bool = True
    in_place: bool = True
    tree_cache: bool = True
    lend_head: bool = True
    replay: bool = True
    overlap: bool = True
