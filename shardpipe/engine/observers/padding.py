"""Whether the zeros at padding can spoil the gradient of a tensor that an observer's function trains.

What the function makes of padding is dropped. But `gain * x / x.norm()` makes NaN there, and NaN times a gradient of 0
is NaN, which would reach `gain.grad`. A root is finite at 0, but its slope is not.
"""

import re
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node

# Autograd's names for operations. The backward of the first kind reads no value, and the second kind has a finite slope
# wherever its result is finite.
_READS_NOTHING = re.compile(
    "(Add|Sub|Neg|Sum|Mean|Cat|Stack|Clone|ToCopy|Copy(Slices|Backwards)|Expand|Repeat|(Unsafe)?View|Reshape|AsStrided"
    "|(Un)?[sS]queeze|T|Transpose|Permute|Slice|Select|Index(Put|Select)?|Embedding)(Backward.?)?"
)
_IS_SMOOTH = re.compile("(Mul|Mm|Mv|Bmm|Addmm|Relu|Gelu|Silu|Tanh|Sigmoid|Softmax|Abs|Topk|Scatter)Backward.")


def may_spoil_gradients(result: Tensor, entry: Node | None) -> bool:
    """`result` is the function's, and `entry` the autograd node of what it was given."""
    trains, reads, is_smooth = False, False, True
    pending, seen = [result.grad_fn], {None, entry}
    while pending and not (trains and not is_smooth):
        if (node := pending.pop()) in seen or node is None:
            continue
        seen.add(node)
        if hasattr(node, "variable") or hasattr(node, "replicated"):  # A leaf, or a tensor from `replicate`.
            trains = True
            continue
        if not _READS_NOTHING.fullmatch(type(node).__name__):
            reads, is_smooth = True, is_smooth and bool(_IS_SMOOTH.fullmatch(type(node).__name__))
        pending += [earlier for earlier, _ in node.next_functions]
    return trains and reads and not (is_smooth and bool(result.isfinite().all()))


def without_nan_from_padding(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)` for a capture. Entries that it makes NaN of the zeros at padding stay so, but off the graph."""
    entry = x.grad_fn
    is_padding, filled = (x == 0).reshape(*x.shape[:2], -1).all(2), x.clone()  # `function` may change `x` in place.
    result = function(x)
    if not may_spoil_gradients(result, entry) or result.isfinite().all() or is_padding.all():
        return result
    filled[is_padding] = filled.detach()[~is_padding][0]
    safe, is_finite = function(filled), result.isfinite()
    return safe.where(is_finite, result.detach()) if torch.allclose(safe[is_finite], result[is_finite]) else result
