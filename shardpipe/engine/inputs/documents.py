"""Packed rows, whose `position_ids` start again with each document. No document may see another.

Stages get each document as a row. What is here is for the model's own forward, and for keywords that describe them.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.inputs.batch import Batch

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


def documents_error(cause: str) -> ValueError:
    return ValueError(
        f"`position_ids` start again within a row, and {cause}: give each document a row of its own. "
        "In TRL, turn off `packing` and `padding_free`."
    )


def document_keywords(batch: Batch) -> list[str]:
    """Those of a flattening collator's keywords that say only what `position_ids` do."""
    given = {name: x.cpu().numpy() for name, x in batch.keywords.items() if name in _BOUNDS and isinstance(x, Tensor)}
    if not given or not batch.real.all():
        return []
    ends = np.append(0, batch.documents[2].cumsum())
    for name, x in given.items():
        if name == "seq_idx":
            is_same = x.shape == batch.shape and np.array_equal(np.diff(x) != 0, batch.restarts[:, 1:])
        else:
            is_same = np.array_equal(np.unique(x), ends)  # TRL adds empty sequences, to meet few lengths.
        if not is_same:
            return []
    return [*given, "max_length_q", "max_length_k"]


def as_transformers_packs(batch: Batch) -> Batch:
    """transformers looks for documents only if it has no mask and no cache."""
    if batch.has_custom_mask:
        return batch
    assert batch.positions is not None
    # Padding repeats the row's first position, which makes each pad a document.
    first = np.take_along_axis(batch.positions, batch.first[:, None], 1)
    return replace(batch, mask=None, positions=np.where(batch.real, batch.positions, first))


def leak_between_documents(assembly: Assembly, batch: Batch) -> str | None:
    """Why the model's own forward cannot be given these packed rows."""
    anatomy, keeps_apart = assembly.anatomy, assembly.probes.keeps_documents_apart
    leaks = "this model would let a document see the one before it, through its attention or a recurrent state"
    if batch.has_custom_mask:  # It rules the attention, and nothing else.
        return None if keeps_apart(1, by_mask=True) or keeps_apart(1) else leaks
    if batch.uses_cache:
        return "with a cache a document would see the one before it"
    if batch.has_holes:
        return "the attention mask has holes"
    if batch.keywords.get("output_router_logits") and not batch.real.all():
        return "the experts' balancing loss would count the padding"
    if batch.longest > (anatomy.rope_limit or batch.longest):
        return "the longest document would choose this model's rotary table for all"
    if batch.shape[1] >= (getattr(anatomy.model.config.get_text_config(), "floor_scale", 0) or np.inf):
        return "this model scales its attention by a token's column in so long a row"  # Llama 4.
    return None if keeps_apart(min(batch.shape[0], 2)) else leaks  # Flash attention looks for them only in one row.
