"""Rows that hold several documents, whose `position_ids` start again with each. No document may see another."""

from dataclasses import replace

import numpy as np

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.inputs.batch import Batch, previous_real


def has_documents(positions: np.ndarray | None, real: np.ndarray) -> bool:
    """Positions that only jump ahead are those of one document."""
    if positions is None:
        return False
    before = previous_real(real)
    restarts = (positions < np.take_along_axis(positions, before.clip(0), 1)) | (positions == 0)
    return bool((restarts & real & (before >= 0)).any())


def documents_error(cause: str) -> ValueError:
    return ValueError(
        f"`position_ids` start again within a row, and {cause}: give each document a row of its own. "
        "In TRL, turn off `packing` and `padding_free`."
    )


def with_documents_apart(assembly: Assembly, batch: Batch) -> Batch:
    """The batch as the model must get it. transformers looks for documents only if it has no mask and no cache."""
    if not has_documents(batch.positions, batch.real):
        return batch
    if cause := _objection(assembly, batch):
        raise documents_error(cause)
    if batch.has_custom_mask:
        return batch
    assert batch.positions is not None
    # Padding repeats the row's first position, which makes each pad a document.
    first = np.take_along_axis(batch.positions, batch.first[:, None], 1)
    return replace(batch, mask=None, positions=np.where(batch.real, batch.positions, first))


def _objection(assembly: Assembly, batch: Batch) -> str | None:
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
