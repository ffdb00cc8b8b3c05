"""A linear head and its cross-entropy, fused in chunks of tokens so that [tokens, vocab] logits never exist.

A token's gradient to its hidden state is a fixed vector times that token's upstream gradient. So forward makes the
vector while it has the logits, and backward only scales it. Matrix products per call:

    no gradient            1   logits
    frozen head            2   + hidden gradient
    trained head, summed   3   + weight gradient, which one upstream number scales
    trained head           4   backward makes the logits again, to weigh each token's share of the weight gradient

Every product writes to a buffer of ours (`out=`), which also keeps autocast from changing its dtype.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from shardpipe.compat.transforms import needs_plain_ops
from shardpipe.kernels.self_check import Kernel, fastest_kernel
from shardpipe.kernels.sizes import rounded_size
from shardpipe.kernels.softmax_loss import piece_tokens, precise_dtype, softmax_loss_

# Forward cannot know a GradScaler's scale, and fp16 flushes small probabilities to zero. So they are lifted by what
# a scale of 65,536 gives a mean over 256 tokens. The product with the head stays finite for weights up to 128.
_FP16_LIFT = 256.0

ALIGNMENT = 16

# Each chunk reads the whole head again, and a trained one also reads and writes its gradient.
_CPU_CHUNK_TOKENS = 256
_GPU_CHUNK_TOKENS = 1024  # on an H100, twice as many are no faster, and half as many slow a trained head

# For fewer than 4 tokens, MKL on AMD adds the whole vocabulary into one running sum. With GPT-2's, that loses 60 times
# as much as its usual product does, and a sum of slices 3 times as much.
_FEW_TOKENS, _SLICE_WORDS = 4, 1024


def linear_cross_entropy(
    hidden: Tensor,  # [tokens, hidden]
    weight: Tensor,  # [vocab, hidden]
    targets: Tensor,  # [tokens]
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    use_triton: bool = True,
) -> Tensor:
    """Each token's loss, in fp32 or fp64, for logits `(hidden @ weight.T + bias) * scale`, soft-capped if asked."""
    recipe = _recipe(hidden, weight, targets, scale, softcap, use_triton, summed=False)
    return _LinearCrossEntropy.apply(hidden, weight, bias, targets, recipe)[0]


def summed_linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    use_triton: bool = True,
) -> tuple[Tensor, Tensor]:
    """The sum of `linear_cross_entropy` and its detached terms. Saves a trained head one product, except in fp16."""
    recipe = _recipe(hidden, weight, targets, scale, softcap, use_triton, summed=True)
    return _LinearCrossEntropy.apply(hidden, weight, bias, targets, recipe)


def prepare(device: torch.device | str, dtype: torch.dtype) -> bool:
    """Check the Triton kernel now, which syncs with the host, rather than on first use. Says whether it will run."""
    return fastest_kernel(torch.device(device), dtype) is not softmax_loss_


def scratch_bytes(
    tokens: int, vocab: int, hidden: int, dtype: torch.dtype, trained: bool, device_type: str, *, autocast: bool = False
) -> int:
    """The most that one call and its backward allocate, gradients included.

    `dtype` is that of the products. With `autocast`, the inputs are fp32 and are first copied to that dtype.
    """
    size, precise = dtype.itemsize, precise_dtype(dtype).itemsize
    stored = 4 if autocast else size
    head = vocab * (hidden + 1)
    rows, held = _buffer_tokens(tokens, vocab, device_type), rounded_size(tokens)

    kept = held * (hidden * size + 8 * precise) + 64
    if trained:
        kept += head * stored + 2 * vocab * precise
    piece = min(tokens, piece_tokens(vocab, device_type))
    chunk = (vocab + ALIGNMENT) * rows * size + 2 * vocab * piece * precise
    if autocast:
        chunk += (tokens * hidden + (2 if trained else 1) * head) * size
    # A CPU multiplies mixed dtypes by way of two copies.
    hidden_gradient = held * hidden * (stored + (2 * precise if device_type == "cpu" and size == 2 else 0))
    return kept + max(chunk, hidden_gradient)


def _buffer_tokens(tokens: int, vocab: int, device_type: str) -> int:
    """The height of the logits buffer: a power of two, because many sizes would fragment an allocator."""
    most = _GPU_CHUNK_TOKENS if device_type == "cuda" else _CPU_CHUNK_TOKENS
    while most * vocab < 2**22:
        most *= 2
    return min(most, 1 << max(tokens - 1, 0).bit_length())


def _empty_rows(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    tokens, width = hidden.shape
    return hidden.new_empty(rounded_size(tokens), width, dtype=dtype)[:tokens]


@dataclass(slots=True)
class _Recipe:
    scale: float
    softcap: float | None
    dtype: torch.dtype  # of the matrix products
    kernel: Kernel
    summed: bool
    grad_enabled: bool  # a Function's forward cannot see this for itself

    @property
    def lift(self) -> float:
        return _FP16_LIFT if self.dtype == torch.float16 else 1.0


def _recipe(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, softcap: float | None, use_triton: bool, summed: bool
) -> _Recipe:
    if hidden.dim() != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        raise ValueError(
            "expected hidden [tokens, hidden], weight [vocab, hidden] and targets [tokens], "
            f"but got {list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}."
        )
    dtype, device = weight.dtype, hidden.device
    if targets.dtype != torch.int64 or targets.device != device:  # Triton would read them regardless
        raise ValueError(f"expected int64 targets on {device}, but got {targets.dtype} on {targets.device}.")
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    kernel = fastest_kernel(device, dtype) if use_triton else softmax_loss_
    return _Recipe(scale, softcap, dtype, kernel, summed, torch.is_grad_enabled())


class _HeadGradients:
    """The gradients of weight and bias, summed over chunks."""

    def __init__(self, weight: Tensor | None, bias: Tensor | None) -> None:
        self.weight = None if weight is None else weight.new_empty(weight.shape)
        self.started = False  # the first chunk overwrites `weight`: zeroing it would cost a pass over the head
        self.bias = None if bias is None else torch.zeros_like(bias, dtype=precise_dtype(bias.dtype))

    def add(self, logits_gradient: Tensor, hidden: Tensor) -> None:
        if self.bias is not None:
            # On CUDA, sum(0) takes a workspace larger than the chunk.
            ones = hidden.new_ones(len(hidden))
            self.bias.add_(hidden.new_zeros(self.bias.shape).addmv_(logits_gradient.T, ones))
        if self.weight is None:
            return
        if self.weight.dtype == hidden.dtype:
            self.weight.addmm_(logits_gradient.T, hidden, beta=int(self.started))
        else:  # under autocast
            share = torch.mm(logits_gradient.T, hidden, out=hidden.new_empty(self.weight.shape))
            (self.weight.add_ if self.started else self.weight.copy_)(share)
        self.started = True

    def scale_(self, factor: Tensor) -> None:
        for gradient in (self.weight, self.bias):
            if gradient is not None:
                gradient.mul_(factor)


def _chunk_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's tokens and their logits, always in the same buffer."""
    tokens, vocab = hidden.shape[0], weight.shape[0]
    height = _buffer_tokens(tokens, vocab, hidden.device.type)
    # Matrix libraries are fastest on rows that start aligned, which those of GPT-2's 50,257 columns do not.
    buffer = hidden.new_empty(height, vocab + -vocab % ALIGNMENT)
    count = max(1, -(-tokens // height))  # with no tokens, one empty chunk zeroes the head's gradients
    for index in range(count):
        # Even chunks: a last one of a few tokens would read the whole head for almost no work.
        chunk = slice(index * tokens // count, (index + 1) * tokens // count)
        logits = buffer[: chunk.stop - chunk.start, :vocab]
        if bias is None:
            torch.mm(hidden[chunk], weight.T, out=logits)
        else:
            torch.addmm(bias, hidden[chunk], weight.T, out=logits)
        yield chunk, logits


def _sum_over_vocabulary(logits_gradient: Tensor, weight: Tensor, *, out: Tensor) -> None:
    if len(out) >= _FEW_TOKENS or not out.is_cpu or out.dtype != torch.float32:
        torch.mm(logits_gradient, weight, out=out)
        return
    out.zero_()
    share = torch.empty_like(out)  # Not `addmm_`, which would carry the one running sum on.
    for columns, rows in zip(logits_gradient.split(_SLICE_WORDS, 1), weight.split(_SLICE_WORDS), strict=True):
        out.add_(torch.mm(columns, rows, out=share))


def _sweep(
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor],
    recipe: _Recipe,
    factors: Tensor | None,  # [tokens]: what each token's gradient is multiplied by
    hidden_gradient: Tensor | None,
    head: _HeadGradients | None,
) -> Tensor:
    """Pass once over the chunks, fill the gradients that are given, and return the losses."""
    hidden, weight, bias, targets = inputs
    if not hidden.dtype == weight.dtype == recipe.dtype:
        hidden, weight = hidden.to(recipe.dtype), weight.to(recipe.dtype)
    bias = None if bias is None else bias.to(recipe.dtype)
    losses = hidden.new_empty(targets.shape, dtype=precise_dtype(recipe.dtype))
    for chunk, logits in _chunk_logits(hidden, weight, bias):
        chunk_factors = None if factors is None else factors[chunk]
        recipe.kernel(logits, targets[chunk], losses[chunk], chunk_factors, recipe.scale, recipe.softcap)
        if hidden_gradient is not None:
            _sum_over_vocabulary(logits, weight, out=hidden_gradient[chunk])
        if head is not None:
            head.add(logits, hidden[chunk])
    return losses


class _Context(FunctionCtx):
    save_for_backward: Callable[..., None]  # It takes None too.
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor | None]
    recipe: _Recipe
    head: _HeadGradients | None


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, recipe: _Recipe
    ) -> tuple[Tensor, ...]:
        for_hidden, for_weight, for_bias = (recipe.grad_enabled and need for need in ctx.needs_input_grad[:3])
        hidden_gradient = _empty_rows(hidden, recipe.dtype) if for_hidden else None
        factors = head = None
        # In fp16 no one lift suits a sum over tokens, so the head's gradients wait for the real upstream gradient.
        if (for_weight or for_bias) and recipe.summed and recipe.dtype != torch.float16:
            head = _HeadGradients(weight if for_weight else None, bias if for_bias else None)
        if for_hidden or head:
            factors = hidden.new_full(targets.shape, recipe.lift, dtype=precise_dtype(recipe.dtype))
        losses = _sweep((hidden, weight, bias, targets), recipe, factors, hidden_gradient, head)

        ctx.save_for_backward(hidden, weight, bias, targets, hidden_gradient)
        ctx.recipe, ctx.head = recipe, head
        if not recipe.summed:
            return (losses,)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, hidden_gradient = ctx.saved_tensors
        inputs, recipe = (hidden, weight, bias, targets), ctx.recipe
        _for_hidden, for_weight, for_bias = needs = ctx.needs_input_grad[:3]
        # The head's gradients are scaled in place and given away, so a second backward makes them again.
        head, ctx.head = ctx.head, None
        if torch.is_grad_enabled() or needs_plain_ops(upstream):
            return (*_differentiable_gradients(inputs, recipe, upstream, needs), None, None)

        factors = upstream if recipe.scale == 1 else upstream * recipe.scale
        if head is not None:
            head.scale_(factors)
        elif for_weight or for_bias:
            head = _HeadGradients(weight if for_weight else None, bias if for_bias else None)
            _sweep(inputs, recipe, factors.expand(targets.shape), None, head)
        if hidden_gradient is not None:
            factors = factors if recipe.lift == 1 else factors / recipe.lift
            hidden_gradient = torch.mul(hidden_gradient, factors.reshape(-1, 1), out=_empty_rows(hidden, hidden.dtype))
        return hidden_gradient, head.weight if head else None, head.bias if head else None, None, None


def _differentiable_gradients(
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor], recipe: _Recipe, upstream: Tensor, needs: tuple[bool, ...]
) -> list[Tensor | None]:
    """The gradients from ordinary ops on full logits, which `create_graph` has to keep in any case."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # Views, so that a tied weight's other use, upstream of `hidden`, is not counted here as well.
        hidden, weight, bias = (None if tensor is None else tensor.to(recipe.dtype)[...] for tensor in inputs[:3])
        assert hidden is not None and weight is not None
        logits = F.linear(hidden, weight, bias).to(upstream.dtype) * recipe.scale
        if recipe.softcap:
            logits = recipe.softcap * torch.tanh(logits / recipe.softcap)
        losses = F.cross_entropy(logits, inputs[3], reduction="none")
        wanted = [tensor for tensor, need in zip((hidden, weight, bias), needs, strict=True) if need]
        found = iter(torch.autograd.grad(losses, wanted, upstream.expand_as(losses), create_graph=keeps_graph))  # type: ignore[arg-type]
    return [next(found) if need else None for need in needs]
