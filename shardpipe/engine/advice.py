"""Which of a call's declined fast paths cost enough to be worth a warning."""

from collections.abc import Iterator

import numpy as np

from shardpipe.engine.decision import HAS_IMAGES, SIZE_GIVEN, SWITCHED_OFF, Declines
from shardpipe.engine.demand import find_forest
from shardpipe.engine.readouts.readout import Reader
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.probing.probes import KEEPS_STATE

_MUCH = 1.25  # Times the tokens that would have been computed.
_MANY_TOKENS = 64  # Fewer take no time worth a warning.
_LONG_ROW = 256
_MANY_LOGITS = 2**26


def costly_declines(declines: Declines, reader: Reader, forest: Forest, layout: Layout, stages: int) -> Iterator[str]:
    """The warnings. What the caller asked for is not warned of."""
    forced = {name: reason for name, reason in declines.items() if reason not in (SWITCHED_OFF, SIZE_GIVEN)}
    tokens, tree, micro_batches = reader.tokens, forest.tree, layout.micro_batches
    batch = tokens.batch
    if "share_prompt" in forced and batch.prompt is not None and (batch.splice.at == 0).sum() > 1:
        yield f"the prompt is computed for each row, because {forced['share_prompt']}."
    if "share_prefix" in forced and batch.shape[0] > 1 and tree.tokens > _MANY_TOKENS:
        without = find_forest(tokens, forest.lengths, None, {"share_prefix": ""}).tree.tokens
        if _is_much_more(without, find_forest(tokens, forest.lengths, None, {}).tree.tokens):
            yield f"what rows have in common is computed for each of them, because {forced['share_prefix']}."
    is_divided = len(set(tree.groups)) > 1 and "share_prefix" not in declines and batch.ids is not None
    if is_divided and _is_much_more(tree.tokens, find_forest(tokens, forest.lengths, None, declines).tree.tokens):
        yield (
            "what rows of different `groups` have in common is computed for each group, because a group shares with "
            "others only a start that all its rows have: give rows that start alike one group."
        )
    if "trim" in forced and len(np.unique(tree.lengths)) > 2 * stages:
        yield f"only rows of equal length run together, because {forced['trim']}."
    is_avoidable = forced.get("pack") not in (None, HAS_IMAGES, KEEPS_STATE)  # For those, stacks are the fast path.
    if is_avoidable and _is_much_more(layout.slots, tree.tokens):
        yield f"rows are padded, and short common starts computed for each, because {forced['pack']}."
    if "token_chunks" in forced and len(micro_batches) < stages and max(tree.lengths) >= _LONG_ROW:
        yield f"stages wait for each other, as the few rows are not cut, because {forced['token_chunks']}."
    if layout.waves > 1:
        yield (
            "offloaded blocks visit several times in a call, because its micro-batches do not fit at once: "
            "plan for such calls with `step=`, or use fewer rows."
        )
    if "fused_head" in forced and reader.predicted is not None:
        labels = min(int((reader.predicted >= 0).sum()), max(each.slots for each in micro_batches))
        if labels * reader.head.vocab_size > _MANY_LOGITS:
            yield f"the loss is computed from full logits, which takes more memory, because {forced['fused_head']}."


def _is_much_more(tokens: int, fewest: int) -> bool:
    return tokens > _MUCH * fewest and tokens - fewest >= _MANY_TOKENS
