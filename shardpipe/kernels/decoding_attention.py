"""Attention for one new token a line, over the line's own keys and over shared ones, which are read where they are.

As in `prefix_attention.py`, the softmax is split and merged by log-sum-exps. One call serves a whole stack of shared
nodes: the queries of all lines that read a node, and of all heads that read one head of keys, are joined as its tokens.
The twin is any attention over a copy of each line's keys. There is no backward.

Queries are [lines, heads, 1, features], and keys and values [lines or nodes, fewer heads, tokens, features].
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shardpipe.compat.attention import attention_with_lse


class Reading(NamedTuple):
    """How lines read one stack. Each node has the same number of *seats*, one for each line that may read it."""

    slots: slice
    nodes: int
    bias: Tensor | None  # [nodes, 1, 1 or seats * heads to a key's, tokens]
    # These are None if the seats are just the lines, in order.
    seated: Tensor | None = None  # [nodes * seats]: the line in each. A spare seat has any.
    lines: Tensor | None = None  # Those that read a node.
    seats: Tensor | None = None  # The seat of each of those.


def as_bias(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, so that a line which sees nothing of a node gets a weight of 0 there, and not NaN."""
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min / 4)


def decoding_attention(
    query: Tensor,
    own: tuple[Tensor, Tensor],
    own_bias: Tensor | None,
    shared: tuple[Tensor, Tensor],
    readings: Iterable[Reading],
    scale: float,
) -> Tensor:
    """`own` and `shared` are keys and values. The shared ones are [heads, slots, features]."""
    lines, key_heads = own[0].shape[:2]
    grouped = query.reshape(lines, key_heads, -1, query.shape[3])
    total, total_lse = attention_with_lse(grouped, *own, own_bias, scale)
    for reading in readings:
        key, value = (x[:, reading.slots].unflatten(1, (reading.nodes, -1)).transpose(0, 1) for x in shared)
        seated = grouped if reading.seated is None else grouped.index_select(0, reading.seated)
        joined = seated.unflatten(0, (reading.nodes, -1)).transpose(1, 2).flatten(2, 3)
        out, lse = (
            x.unflatten(2, (-1, grouped.shape[2])).transpose(1, 2).flatten(0, 1)
            for x in attention_with_lse(joined, key.to(query.dtype), value.to(query.dtype), reading.bias, scale)
        )
        if reading.lines is None:
            total, total_lse = _merged(total, total_lse, out, lse)
        else:
            earlier = total[reading.lines], total_lse[reading.lines]
            total[reading.lines], total_lse[reading.lines] = _merged(*earlier, out[reading.seats], lse[reading.seats])
    return total.reshape(*query.shape[:3], -1)


def _merged(one: Tensor, one_lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    return one.lerp(other, (other_lse - one_lse).sigmoid().to(one.dtype)[..., None]), one_lse.logaddexp(other_lse)
