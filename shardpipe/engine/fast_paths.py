"""The switches for the fast paths, and the warnings given when one cannot be taken."""

from dataclasses import dataclass


class SlowPathWarning(UserWarning):
    """The result is exact, but a fast path could not be used."""


class DirectPathWarning(SlowPathWarning):
    """A call runs the stages one after another, with the whole batch, where it could be expected to overlap."""


@dataclass(frozen=True, kw_only=True)
class FastPaths:
    """All on by default. Each changes only time, memory and rounding; benchmarks turn them off to show their share."""

    trim: bool = True  # Leave out padding, and tokens after a row's last label.
    pack: bool = True  # Lay short rows of different lengths end to end, so that no padding is left.
    fused_head: bool = True  # Run the head only where needed, fused with the loss.
    triton: bool = True  # Use the GPU kernel for that loss.
    share_prompt: bool = True  # Compute `prompt_embeds` once for all rows.
    share_prefix: bool = True  # In `score`, likewise the leading tokens common to all rows.
    token_chunks: bool = True  # Cut long rows when there are too few to fill the stages.
    lend_head: bool = True  # Let the first stage run part of a head that is tied to its embedding.
    replay: bool = True  # Reuse masks and rotary tables for a micro-batch shaped like the one before.
    overlap: bool = True  # Let stages work at the same time.
