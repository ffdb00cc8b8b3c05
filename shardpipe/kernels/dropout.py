"""Dropout whose mask is a hash of the row's seed, the module and the position, so no split can change it.

torch's own dropout is the plain twin: the two agree in distribution.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardpipe.compat.ops import multi_head_attention_in_modes, safe_softmax


def mix(h: Tensor) -> Tensor:
    """Scramble int32s in place, with the constants of Chris Wellons's lowbias32. Masks make the shifts unsigned."""
    h.bitwise_xor_((h >> 16).bitwise_and_(0xFFFF)).mul_(0x7FEB352D)
    h.bitwise_xor_((h >> 15).bitwise_and_(0x1FFFF)).mul_(0x846CA68B - 2**32)
    return h.bitwise_xor_((h >> 16).bitwise_and_(0xFFFF))


@dataclass
class DropoutKeys:
    """What the next mask depends on."""

    seeds: Tensor  # int64, one for each row; in a pack, one for each token.
    move: Callable[[Tensor, torch.device], Tensor]
    tokens: int | None = None  # In each row, if known.
    positions: Tensor | None = None  # [rows, tokens], where they differ from the columns.
    is_pack: bool = False  # One line holds the tokens of several rows.
    site: str = ""  # The name of the running block or other part.
    count: int = 0  # Dropout calls at this site so far.
    draws: int = 0  # Masks and numbers given out so far.
    are_by_token: bool = True  # Each mask so far was of a hidden state or of attention weights, as a pack needs.

    def copy(self) -> "DropoutKeys":
        return replace(self)

    def mask(self, x: Tensor, p: float) -> Tensor:
        """True where `x` is dropped."""
        self.draws += 1
        shape = self._by_row(x.shape)
        # Tokens lie along axis 1 of a hidden state, and along the last two of attention weights.
        token_axes = [axis for axis in ([1] if len(shape) == 3 else range(2, len(shape))) if shape[axis] == self.tokens]
        self.are_by_token &= token_axes == {3: [1], 4: [2, 3]}.get(len(shape))
        if self.is_pack and not self.are_by_token:
            raise RuntimeError(f"dropout on {tuple(x.shape)} cannot be tied to tokens: use FastPaths(pack=False).")

        def along(axis: int, values: Tensor, lines: int = 1) -> Tensor:
            return values.view([-1 if each == axis else lines if each == 0 else 1 for each in range(len(shape))])

        seeds = self.move(self.seeds, x.device)
        h = mix(mix(seeds.to(torch.int32) + 1) ^ (seeds >> 32).to(torch.int32))
        h = mix(h ^ (zlib.crc32(f"{self.site}#{self.count}".encode()) - 2**31))
        h = along(token_axes[0] if self.is_pack else 0, h)
        for axis, size in enumerate(shape[1:], 1):
            if self.positions is not None and axis in token_axes:
                index = along(axis, self.move(self.positions, x.device).to(torch.int32), shape[0])
            else:
                index = along(axis, torch.arange(size, dtype=torch.int32, device=x.device))
            h = mix(h ^ mix(index + axis * 0x01000193))
        return (h < int(p * 2**32) - 2**31).view(x.shape)

    def uniform(self) -> Tensor:
        """One number in [0, 1) for all the rows."""
        self.draws += 1
        generator = torch.Generator().manual_seed(zlib.crc32(f"{int(self.seeds[0])}#{self.draws}".encode()))
        return torch.rand((), generator=generator, device="cpu")

    def _by_row(self, shape: torch.Size) -> tuple[int, ...]:
        """`shape` with rows alone on axis 0: some models fold tokens or heads into it."""
        rows = 1 if self.is_pack else len(self.seeds)
        is_flat = len(shape) == 2 and self.tokens is not None
        if not shape or shape[0] % rows or (is_flat and shape[0] // rows != self.tokens):
            raise RuntimeError(
                f"dropout on a tensor of shape {tuple(shape)} cannot be tied to the {rows} rows, so its masks would "
                "depend on the split: set this dropout to 0, or put its module in eval mode."
            )
        return tuple(shape) if shape[0] == rows and not is_flat else (rows, shape[0] // rows, *shape[1:])


class KeyedDropout(TorchFunctionMode):
    """While entered, dropout in this thread takes its masks from `keys`."""

    def __init__(self, keys: DropoutKeys) -> None:
        super().__init__()
        self.keys = keys
        self.was_used = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is functional.dropout or func is torch.dropout:
            func = self._dropout
        elif func is functional.scaled_dot_product_attention:
            if kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):
                func = self._attention
        elif func is torch.rand and args == ([],) and not kwargs:
            # Models draw this for LayerDrop even at rate 0, which would move the generator that seeds later rows.
            return self.keys.uniform()
        elif func is functional.multi_head_attention_forward:
            with self:
                return multi_head_attention_in_modes()(*args, **kwargs)
        return func(*args, **kwargs)

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **kw: object
    ) -> Tensor:
        self.keys.count += 1
        if not kw.get("train", training) or p == 0:
            return input
        self.was_used = True
        dropped = input * 0 if p == 1 else (input * (1 / (1 - p))).masked_fill_(self.keys.mask(input, p), 0)
        return input.copy_(dropped) if inplace else dropped

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """The fused kernels draw their own masks, so attention is written out."""
        if enable_gqa:
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        weights = safe_softmax(scores, torch.promote_types(scores.dtype, torch.float32))
        return self._dropout(weights.to(value.dtype), dropout_p) @ value
