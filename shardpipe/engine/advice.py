"""Which of a call's declined fast paths cost enough to be worth a warning."""

from collections.abc import Iterator

import numpy as np

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.laying_out import tree_of
from shardpipe.engine.readouts.readout import Needs
from shardpipe.partition.decision import Decision
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.probing.probes import KEEPS_STATE
from shardpipe.partition.rules import HAS_IMAGES, SIZE_GIVEN, SWITCHED_OFF

_MUCH = 1.25  # Times the tokens that would have been computed.
_MANY_TOKENS = 64  # Fewer take no time worth a warning.
_LONG_ROW = 256
_MANY_LOGITS = 2**26


def costly_declines(rows: TokenRows, needs: Needs, forest: Forest, layout: Layout, decision: Decision) -> Iterator[str]:
    """The warnings. What the caller asked for is not warned of."""
    forced = {name: reason for name, reason in decision.reasons.items() if reason not in (SWITCHED_OFF, SIZE_GIVEN)}
    batch, tree, micro_batches, stages = rows.batch, forest.tree, layout.micro_batches, len(rows.assembly.devices)

    def tokens(*, prompt: bool = True, prefix: bool = True) -> int:
        """Of a tree without groups."""
        return tree_of(rows, forest.lengths, None, prompt=prompt, prefix=prefix).tree.tokens

    if "share_prompt" in forced and batch.splice.length > batch.splice.lead and (batch.splice.at == 0).sum() > 1:
        yield f"the prompt is computed for each row, because {forced['share_prompt']}."
    may_matter = "share_prefix" in forced and len(rows.lengths) > 1 and tree.tokens > _MANY_TOKENS
    if may_matter and _is_much_more(tokens(prefix=False), tokens()):
        yield f"what rows have in common is computed for each of them, because {forced['share_prefix']}."
    is_divided = rows.groups is not None and len(set(tree.groups)) > 1 and decision.allows("share_prefix")
    if (
        is_divided
        and batch.ids is not None
        and _is_much_more(tree.tokens, tokens(prompt=decision.allows("share_prompt")))
    ):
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
            "offloaded blocks are loaded several times in a call, because its micro-batches do not fit at once: "
            "plan for such calls with `step=`, or use fewer rows."
        )
    if "fused_head" in forced and needs.losses is not None:
        labels = min(int((needs.losses >= 0).sum()), max(each.slots for each in micro_batches))
        if labels * rows.assembly.anatomy.vocab_size > _MANY_LOGITS:
            yield f"the loss is computed from full logits, which takes more memory, because {forced['fused_head']}."


def _is_much_more(tokens: int, fewest: int) -> bool:
    return tokens > _MUCH * fewest and tokens - fewest >= _MANY_TOKENS
