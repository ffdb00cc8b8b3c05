"""The trials of the model's own forward: what it does with padding, special ids, train mode and labels."""

import torch
from torch import Tensor

from shardpipe.partition.probing.bench import LONG, PAD, SHORT, Bench
from shardpipe.partition.probing.generating import generated_logits

_LABELS = (6, 13, -100, 12, 4, 9, 5)


def try_special_ids(bench: Bench, special: tuple[int, ...]) -> str | None:
    ids = bench.ids(SHORT[:1] + special + SHORT[1:])
    agree = bench.agree(bench.soft(ids, bench.embed(ids)), bench.whole(input_ids=ids))
    return None if agree else "they are more than their embeddings"


def try_training(bench: Bench, expected: Tensor) -> str | None:
    """Stages run what follows the head in eval mode."""
    bench.anatomy.model.training = True
    agree = bench.agree(bench.alone(LONG)[0], expected)
    return None if agree else "the model's forward gives other logits in train mode"


def labelled_row(bench: Bench, logits_device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and labels for the trials of the loss."""
    return bench.ids(LONG), torch.tensor([_LABELS], device=logits_device).clamp(max=bench.anatomy.vocab_size - 1)


def try_documents(bench: Bench, rows: int, by_mask: bool) -> str | None:
    """Two documents in each row, told apart by their positions and, if `by_mask`, a 4-D mask."""
    ids, dtype = bench.ids(*[LONG + SHORT[::-1]] * rows), bench.anatomy.dtype
    inputs = {"input_ids": ids, "position_ids": ids.new_tensor([[*range(len(LONG)), *range(len(SHORT))]] * rows)}
    if by_mask:
        is_seen = torch.block_diag(*(ids.new_ones(len(row), len(row)) for row in (LONG, SHORT))).tril()
        inputs["attention_mask"] = ((1 - is_seen.to(dtype)) * torch.finfo(dtype).min).expand(rows, 1, -1, -1)
    agree = bench.agree(bench.whole(**inputs)[-1, len(LONG) :], bench.alone(SHORT[::-1])[0])
    return None if agree else "the second document sees the first"


def try_padding(bench: Bench, padding: str) -> str | None:
    pads, model = PAD * (len(LONG) - len(SHORT)), bench.anatomy.model
    if padding == "generated":
        ids = bench.ids(pads + SHORT, LONG)
        mask = torch.ones_like(ids)
        mask[0, : len(pads)] = 0
        alone = generated_logits(model, ids[:1, len(pads) :], mask[:1, len(pads) :])
        return None if bench.agree(generated_logits(model, ids, mask)[0], alone[0]) else "rows differ"
    at = {"left": 0, "inner": len(SHORT) // 2}.get(padding, len(SHORT))
    real = [*range(at), *range(at + len(pads), len(LONG))]
    inputs = {"input_ids": bench.ids(SHORT[:at] + pads + SHORT[at:], LONG)}
    if padding != "no":
        mask = inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        mask[0] = 0
        mask[0, real] = 1
        if padding != "right" and "position_ids" in bench.anatomy.keywords:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    logits = bench.whole(**inputs)
    long, short = bench.alone(LONG, SHORT)
    agree = bench.agree(logits[1], long) and (padding == "no" or bench.agree(logits[0, real], short))
    return None if agree else "rows differ"
