"""An ordinary padded batch of contexts and their completions. Nothing in it says which rows share a context."""

from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence


def completion_batch(rows):
    """`rows` are pairs of lists of ids. Only the completions are labelled."""
    pad = partial(pad_sequence, batch_first=True)
    ids = [torch.tensor(context + completion) for context, completion in rows]
    labels = [torch.tensor([-100] * len(context) + completion) for context, completion in rows]
    mask = list(map(torch.ones_like, ids))
    return {"input_ids": pad(ids), "attention_mask": pad(mask), "labels": pad(labels, padding_value=-100)}
