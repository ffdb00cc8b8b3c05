"""How the model's own, unchanged code comes to read a prefix in place.

The stage cache and the mask builder hand it *lazy* tensors, which have a shape but no data. If they reach torch's
`scaled_dot_product_attention`, the prefix attention kernel answers. Any other operation first makes the real tensor.
So the result never depends on what a model does with them, and only the saving does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from shardpipe.compat.attention import LazyTensor, can_flash
from shardpipe.compat.mask_rules import window_of
from shardpipe.compat.pytrees import tree_map_only
from shardpipe.kernels.masked_attention import attention_off_cudnn, prefers_cudnn
from shardpipe.kernels.prefix_attention import joined, prefix_attention
from shardpipe.partition.model.anatomy import Anatomy

Kernel = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor], int | None, float], Tensor]
Join = Callable[[Sequence[Tensor]], Tensor]
_ALL = slice(None)


class _Parts(NamedTuple):
    tensors: Sequence[Tensor]  # The last is the lines' own.
    join: Join
    width: int


@dataclass
class InPlace:
    """One forward's use of the kernel."""

    kernel: Kernel = prefix_attention
    can_run: Callable[[Tensor, Tensor, Tensor], bool] = can_flash
    knows_padding: bool = False  # The kernel hides what the attention mask does.
    calls: int = 0
    copies: int = 0  # Of lazy tensors that had to be made after all.

    @property
    def has_worked(self) -> bool:
        return self.calls > 0 and not self.copies

    def mask(self, build: Callable[..., Tensor | None], arguments: Mapping[str, object]) -> Tensor | None:
        """In place of `build(**arguments)`, which is transformers' builder for sdpa."""
        rule, sizes = arguments["mask_function"], [arguments.get(name) for name in _MASK_SIZES]
        window = window_of(rule) if callable(rule) else None
        lines, width, keys, start, first_key = (size if type(size) is int else -1 for size in sizes)
        is_padded = arguments.get("attention_mask") is not None and not self.knows_padding
        if window is None or is_padded or (start + width, first_key) != (keys, 0):
            return build(**arguments)
        if not start and keys <= window and arguments.get("allow_is_causal_skip"):
            return None
        mask = _Mask.of((lines, 1, width, keys), torch.bool, torch.device(str(arguments["device"])), self)
        mask.window = int(window) if window < keys else None
        mask.make = partial(build, **{**arguments, "allow_is_causal_skip": False})
        return mask

    def keys(self, earlier: Sequence[Tensor], own: Tensor) -> Tensor:
        """In place of `joined(earlier, own)`."""
        if own.ndim != 4:
            return joined(earlier, own)
        tokens = own.shape[2] + sum(part.shape[2] for part in earlier)
        return self.lazy([*earlier, own], tokens, lambda parts: joined(parts[:-1], parts[-1]), width=own.shape[2])

    def lazy(self, parts: Sequence[Tensor], tokens: int, join: Join, *, width: int) -> Tensor:
        """In place of `join(parts)`, which has so many `tokens`. The last `width` of them are the queries' own."""
        return _Keys.with_heads(self, _Parts(parts, join, width), (parts[-1].shape[1],), tokens)


_MASK_SIZES = ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset")


def takes_in_place(anatomy: Anatomy) -> bool:
    return anatomy.model.config.get_text_config()._attn_implementation == "sdpa"


def window_in(anatomy: Anatomy) -> float:
    """From this many keys on, some of the model's layers need a mask even in a row that runs whole."""
    return getattr(anatomy.model.config.get_text_config(), "sliding_window", None) or math.inf


def gains_in_place(start: int, keys: int, window: float, device: torch.device) -> bool:
    """Whether a stack would otherwise need a mask, or go to cuDNN, which makes a plan for each new shape."""
    return start > 0 or keys >= window or prefers_cudnn(device)


class _Lazy(LazyTensor):
    use: InPlace
    make: Callable[[], Tensor | None]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, use: InPlace) -> Self:
        lazy = cls.without_data(shape, dtype, device)
        lazy.use = use
        return lazy

    @cached_property
    def made(self) -> Tensor:
        self.use.copies += 1
        real = self.make()
        assert real is not None
        return real

    @property
    def is_untouched(self) -> bool:
        """Once it has been made, the model may have changed it in place."""
        return "made" not in vars(self)

    def after(self, name: str, args: Sequence[object]) -> Tensor | None:
        """The result of a method, if it can stay lazy."""
        is_same = name == "contiguous" or (name == "to" and all(x in (self.dtype, self.device) for x in args))
        return self if is_same else None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func == Tensor.requires_grad.__get__ and isinstance(args[0], _Mask):  # type: ignore[attr-defined]
            return False
        if cls.reads_no_data(func):
            return cls.as_plain_tensor(func, args, kwargs or {})
        if func is functional.scaled_dot_product_attention:
            return _attention(*args, **(kwargs or {}))  # type: ignore[arg-type]
        if args and isinstance(lazy := args[0], _Lazy) and lazy.is_untouched and not kwargs:
            is_plain = not any(isinstance(x, Tensor) for x in args[1:])
            if is_plain and (result := lazy.after(getattr(func, "__name__", ""), args[1:])) is not None:
                return result
        args, kwargs = tree_map_only(_Lazy, with_data, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def with_data(x: Tensor) -> Tensor:
    """`x`, made if it is lazy."""
    return x.made if isinstance(x, _Lazy) else x


class _Mask(_Lazy):
    window: int | None


class _Keys(_Lazy):
    """Keys or values. It follows the three views by which transformers repeats a head for each of its queries'."""

    source: _Parts
    parts: Sequence[Tensor]

    @classmethod
    def with_heads(cls, use: InPlace, source: _Parts, heads: tuple[int, ...], tokens: int) -> "_Keys":
        own = source.tensors[-1]
        lazy = cls.of((len(own), *heads, tokens, own.shape[3]), own.dtype, own.device, use)
        lazy.source, lazy.parts, lazy.make = source, source.tensors, partial(_repeated, source, heads)
        return lazy

    def after(self, name: str, args: Sequence[object]) -> Tensor | None:
        (lines, *heads, tokens, size), own = self.shape, self.parts[-1].shape[1]
        repeats = args[2] if len(args) == 5 and isinstance(args[2], int) else 0
        new: tuple[int, ...]
        if name == "__getitem__" and heads == [own] and _is_new_axis(args[0]):
            new = own, 1
        elif name == "expand" and heads == [own, 1] and repeats > 0 and [*args] == [lines, own, repeats, tokens, size]:
            new = own, repeats
        elif name == "reshape" and len(heads) == 2 and [*args] == [lines, math.prod(heads), tokens, size]:
            new = (math.prod(heads),)
        else:
            return super().after(name, args)
        return self.with_heads(self.use, self.source, new, tokens)


def _is_new_axis(index: object) -> bool:
    """Whether it is `[:, :, None, :, :]`."""
    is_plain = isinstance(index, tuple) and all(x is None or isinstance(x, slice) for x in index)
    return is_plain and index == (_ALL, _ALL, None, _ALL, _ALL)


def _repeated(source: _Parts, heads: tuple[int, ...]) -> Tensor:
    x = source.join(source.tensors)
    if heads == (x.shape[1],):
        return x
    x = x[:, :, None].expand(-1, -1, math.prod(heads) // x.shape[1], -1, -1)
    return x if len(heads) == 2 else x.flatten(1, 2)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    # For one new token, transformers passes the heads that read one head of keys as if they were its tokens.
    is_folded = isinstance(attn_mask, _Mask) and query.ndim == 4 and attn_mask.shape[2] == 1 < query.shape[2]
    by_head = query.flatten(1, 2)[:, :, None] if is_folded else query
    is_ours = not dropout_p and _is_ours(by_head, key, value, attn_mask, is_causal, enable_gqa or is_folded)
    if is_ours and isinstance(key, _Keys) and isinstance(value, _Keys):
        own = [by_head, key.parts[-1], value.parts[-1]]
        if not query.is_meta and torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
            own = [x.to(torch.get_autocast_dtype(query.device.type)) for x in own]
        if key.use.can_run(*own):
            key.use.calls += 1
            window = attn_mask.window if isinstance(attn_mask, _Mask) else None
            scale = query.shape[3] ** -0.5 if scale is None else scale
            out = key.use.kernel(own[0], [*key.parts[:-1], own[1]], [*value.parts[:-1], own[2]], window, scale)
            return out.reshape(*query.shape[:3], -1) if is_folded else out
    attend = attention_off_cudnn if prefers_cudnn(query.device) else functional.scaled_dot_product_attention
    query, key, value = map(with_data, (query, key, value))
    mask = None if attn_mask is None else with_data(attn_mask)
    return attend(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _is_ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether this call of attention is exactly what the kernel computes."""
    if not isinstance(key, _Keys) or not isinstance(value, _Keys) or isinstance(query, _Lazy):
        return False
    if not (key.is_untouched and value.is_untouched) or query.ndim != 4 or key.ndim != 4:
        return False
    (lines, heads, width, _), (_, key_heads, keys, _) = query.shape, key.shape
    if [x.shape[:-1] for x in key.parts] != [x.shape[:-1] for x in value.parts] or key.shape[:3] != value.shape[:3]:
        return False
    if (len(key), key.source.width) != (lines, width) or (heads % key_heads if enable_gqa else heads != key_heads):
        return False
    if mask is None:
        return is_causal and keys == width
    return isinstance(mask, _Mask) and mask.is_untouched and not is_causal and mask.shape[2:] == (width, keys)
