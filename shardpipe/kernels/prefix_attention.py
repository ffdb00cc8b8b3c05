"""Causal attention that reads the keys and values of earlier tokens where they are, with no mask and no copies.

The softmax is split, as in ring attention and Hydragen: one flash call for each line's own keys, and one for the prefix
with all lines' queries joined. Their results are merged by their log-sum-exps. Each call's backward is the stock one,
given the merged result. `plain_prefix_attention` is the twin.

Tensors are [lines, heads, tokens, features]. Keys and values may have fewer heads than queries.
"""

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from shardpipe.compat.attention import flash_backward, flash_forward
from shardpipe.compat.transforms import needs_plain_ops


def joined(earlier: Sequence[Tensor], own: Tensor) -> Tensor:
    """A copy for each line. An earlier part has one line, or as many as `own`."""
    return torch.cat([*(part.expand(len(own), *part.shape[1:]) for part in earlier), own], -2) if earlier else own


def plain_prefix_attention(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], window: int | None, scale: float
) -> Tensor:
    """The last of `keys` and `values` are the queries' own. A query sees `window` keys, its own last."""
    key, value = (joined(x[:-1], x[-1]).repeat_interleave(query.shape[1] // x[-1].shape[1], 1) for x in (keys, values))
    positions = torch.arange(key.shape[2], device=query.device)
    distances = positions[-query.shape[2] :, None] - positions
    is_hidden = (distances < 0) | (distances >= (window or math.inf))
    scores = (query @ key.to(query.dtype).mT * scale).masked_fill(is_hidden, -math.inf)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    return weights.to(query.dtype) @ value.to(query.dtype)


def prefix_attention(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], window: int | None, scale: float
) -> Tensor:
    """As the twin. Only its arguments, its result and a number for each query are kept for backward."""
    if len(keys) == 1 and query.shape[2] <= (window or math.inf):
        return flash_forward(query, keys[0], values[0], True, scale)[0]
    return _PrefixAttention.apply(window, scale, query, *keys, *values)


class _Form(Enum):
    FULL = auto()  # Each query sees all the keys.
    CAUSAL = auto()  # Query i sees keys 0 to i.
    EDGE = auto()  # Query i sees keys from i on, as at the far end of a window. Both reversed, that is causal.


class _Part(NamedTuple):
    """One flash call."""

    queries: slice  # Among the own tokens.
    first: int  # These two are positions of keys.
    stop: int
    form: _Form


def _parts(start: int, width: int, window: int | None) -> Iterator[list[_Part]]:
    """For each tile of queries, its calls. The first of them is the causal one, which covers all of the tile."""
    stop = start + width
    window = window or stop
    edges = [start, *range(window if start < window else start + window, stop, window), stop]
    for low, high in pairwise(edges):
        queries, seen_by_all = slice(low - start, high - start), max(high - window, 0)
        parts = [_Part(queries, low, high, _Form.CAUSAL), _Part(queries, seen_by_all, low, _Form.FULL)]
        if high > window:
            parts.append(_Part(slice(queries.start, queries.stop - 1), low - window + 1, seen_by_all, _Form.EDGE))
        yield [part for part in parts if part.first < part.stop]


class _Keys:
    """The keys or the values of all positions, and in backward their gradients."""

    def __init__(self, parts: Sequence[Tensor], dtype: torch.dtype) -> None:
        *earlier, self._own = parts
        self._sizes = [part.shape[2] for part in earlier]
        self.start = sum(self._sizes)
        # For a moment the prefix is one tensor, so that a deeper tree or a later chunk needs no more calls.
        lines = max(map(len, earlier), default=1)
        earlier = [part.expand(lines, -1, -1, -1) for part in earlier] if lines > 1 else earlier
        self._prefix = (earlier[0] if len(earlier) == 1 else torch.cat(earlier, 2)).to(dtype) if earlier else self._own
        self._grads: list[Tensor | None] = [None, None]

    def of(self, part: _Part) -> Tensor:
        """With one line, where all lines' queries can be joined."""
        spans = [_tokens(x, span) for _, x, span in self._spans(part)]
        x = joined(spans[:-1], spans[-1])
        return x.flip(2).expand(len(self._own), -1, -1, -1) if part.form is _Form.EDGE else x

    def add_gradient(self, part: _Part, grad: Tensor) -> None:
        spans = self._spans(part)
        grad = grad.flip(2) if part.form is _Form.EDGE else grad
        pieces = grad.split([span.stop - span.start for _, _, span in spans], 2) if len(spans) > 1 else [grad]
        for (which, x, span), piece in zip(spans, pieces, strict=True):
            piece = piece if len(piece) == len(x) else piece.sum(0, keepdim=True)
            self._grads[which] = _added(self._grads[which], piece, span, x)

    def gradients(self) -> list[Tensor | None]:
        """One for each of the parts. Autograd sums over the lines of any that has but one."""
        prefix, own = self._grads
        if prefix is None:
            return [*[None] * len(self._sizes), own]
        return [*(prefix.split(self._sizes, 2) if len(self._sizes) > 1 else [prefix]), own]

    def _spans(self, part: _Part) -> list[tuple[int, Tensor, slice]]:
        before = 0, self._prefix, slice(part.first, min(part.stop, self.start))
        after = 1, self._own, slice(max(part.first - self.start, 0), part.stop - self.start)
        return [each for each in (before, after) if each[2].start < each[2].stop]


def _tokens(x: Tensor, span: slice) -> Tensor:
    return x if span.stop - span.start == x.shape[2] else x[:, :, span]


def _added(total: Tensor | None, part: Tensor, span: slice, like: Tensor) -> Tensor:
    if total is None and part.shape == like.shape:
        return part
    total = torch.zeros_like(like) if total is None else total
    _tokens(total, span).add_(part)
    return total


def _for_call(x: Tensor, part: _Part, key: Tensor) -> Tensor:
    """Something that each query has, as the flash call for `part` takes it."""
    x = _tokens(x, part.queries)
    if part.form is _Form.EDGE:
        return x.flip(2)
    return x if len(x) == len(key) else x.transpose(0, 1).flatten(1, 2)[None]


def _from_call(x: Tensor, part: _Part, lines: int) -> Tensor:
    if part.form is _Form.EDGE:
        return x.flip(2)
    return x if len(x) == lines else x[0].unflatten(1, (lines, -1)).transpose(0, 1)


class _Context(FunctionCtx):
    window: int | None
    scale: float
    random_state: Sequence[Tensor]
    saved_tensors: tuple[Tensor, ...]


class _PrefixAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, window: int | None, scale: float, query: Tensor, *given: Tensor) -> Tensor:
        keys, values = _Keys(given[: len(given) // 2], query.dtype), _Keys(given[len(given) // 2 :], query.dtype)

        def attend(part: _Part) -> tuple[Tensor, Tensor]:
            key, is_causal = keys.of(part), part.form is not _Form.FULL
            out, lse, ctx.random_state = flash_forward(
                _for_call(query, part, key), key, values.of(part), is_causal, scale
            )
            return _from_call(out, part, len(query)), _from_call(lse, part, len(query))

        tiles = []
        for own, *others in _parts(keys.start, query.shape[2], window):
            tiles.append(attend(own))
            for part in others:
                (out, lse), span = attend(part), slice(0, part.queries.stop - part.queries.start)
                total, total_lse = (_tokens(x, span) for x in tiles[-1])
                total.lerp_(out, (lse - total_lse).sigmoid_().to(out.dtype)[..., None])
                torch.logaddexp(total_lse, lse, out=total_lse)
        out, lse = tiles[0]
        if len(tiles) > 1:  # Tokens before heads in memory, as the kernel leaves them and the model wants them.
            out, lse = (
                torch.cat([x.transpose(1, 2) for x in each], 1).transpose(1, 2) for each in zip(*tiles, strict=True)
            )
        out = out.detach()  # It may be a view, which the caller could then not change in place.
        ctx.window, ctx.scale = window, scale
        ctx.save_for_backward(query, out, lse, *given)
        return out

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, out, lse, *given = ctx.saved_tensors
        half = len(given) // 2
        if (again := torch.is_grad_enabled()) or needs_plain_ops(upstream):  # Flash has no second derivative or batch.
            with torch.enable_grad():
                inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in (query, *given)]
                query, *given = (x.view_as(x) for x in inputs)  # Or one's gradient would count paths through another.
                plain = plain_prefix_attention(query, given[:half], given[half:], ctx.window, ctx.scale)
            return None, None, *torch.autograd.grad(plain, [query, *given], upstream, create_graph=again)
        keys, values, to_query = _Keys(given[:half], query.dtype), _Keys(given[half:], query.dtype), None
        for part in (part for tile in _parts(keys.start, query.shape[2], ctx.window) for part in tile):
            key = keys.of(part)
            by_query = [_for_call(x, part, key) for x in (upstream, query, out, lse)]
            grads = flash_backward(
                by_query, key, values.of(part), part.form is not _Form.FULL, ctx.scale, ctx.random_state
            )
            to_query = _added(to_query, _from_call(grads[0], part, len(query)), part.queries, query)
            keys.add_gradient(part, grads[1])
            values.add_gradient(part, grads[2])
        return None, None, to_query, *keys.gradients(), *values.gradients()
