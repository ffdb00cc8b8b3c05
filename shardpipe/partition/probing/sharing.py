"""The trials of going on from earlier tokens: through the state that they left, and in a pack."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardpipe.partition.model.in_place import InPlace, takes_in_place
from shardpipe.partition.model.masks import takes_masks
from shardpipe.partition.model.stage_cache import Entry, Held, StageCache, State, least_width
from shardpipe.partition.probing.bench import COMMON, HALF_TOLERANCE, LONG, PAD, SHORT, Bench
from shardpipe.partition.probing.own_code import is_stock
from shardpipe.partition.probing.top_k import TopK

_GRADIENT_MARGIN = 10  # Gradients round worse than logits. One that a state drops is off by far more.
_FAR = 2**14  # Tokens: more than any sparse attention picks.


def try_sharing(bench: Bench, expected: Sequence[Tensor], entries: list[list[Entry]]) -> str | None:
    """Three tokens once, then more in two steps for two rows. `entries` is told what each stage's layers leave."""
    logits, states = _shared(bench)
    entries[:] = map(list, states)
    held = {entry.held for state in states for entry in state}
    agree = bench.agree(logits, expected[0])
    if least_width(held) == 1:  # Models have special code for one token.
        short = bench.staged(bench.ids(SHORT[COMMON:]), [StageCache(COMMON, [state]) for state in states])
        agree = agree and bench.agree(short[0], expected[1][COMMON:])
    if not agree:
        return "it gives other logits when given the state of earlier tokens"
    if Held.RECURRENT in held and not _reads_recurrent_state(bench, states):
        return "its recurrent layers start afresh, whatever state they are given"
    if all(each.is_by_token for each in held) or _passes_gradients(bench):
        return None
    return "it gives other gradients when given the state of earlier tokens"


def try_in_place(bench: Bench) -> str | None:
    """As `try_sharing`, with lazy keys and masks. They must all reach the kernel."""
    if not takes_in_place(bench.anatomy):
        return "this model's attention is not `sdpa`"
    use = InPlace()
    logits, _ = _shared(bench, in_place=use)
    if not use.has_worked:
        return "this model changes its keys or mask before attention, or no flash kernel takes their dtype and size"
    # On the CPU, the tests vouch for the backward of a library's code and of the kernel.
    is_known = all(map(is_stock, bench.anatomy.model.modules())) and not logits.is_cuda
    if not bench.agree(logits, bench.alone(LONG)[0]) or not (is_known or _passes_gradients(bench, use)):
        return "this model gives other results when it reads a prefix in place"
    return None


def _shared(bench: Bench, start: Tensor | None = None, in_place: InPlace | None = None) -> tuple[Tensor, list[State]]:
    """The long row's logits, and the state of its start on each stage. `start` replaces those tokens' embeddings."""
    new_cache = partial(StageCache, keep=True, in_place=in_place)
    caches = [new_cache() for _ in bench.placement.devices]
    first = bench.staged(bench.ids(LONG[:COMMON]), caches, embeds=start)[0]
    states, ids, stop = [each.take() for each in caches], bench.ids((*LONG[:COMMON:-1], *PAD), LONG[COMMON:]), 2
    caches = [new_cache(COMMON, [state], len(ids)) for state in states]
    middle = bench.staged(ids[:, :stop], caches)[-1]
    pairs = zip(states, caches, strict=True)
    caches = [new_cache(COMMON + stop, [state, each.take()], len(ids), keep=False) for state, each in pairs]
    return torch.cat([first, middle, bench.staged(ids[:, stop:], caches)[-1]]), states


def _reads_recurrent_state(bench: Bench, states: Sequence[State]) -> bool:
    """Mamba-1's scan does not. Where a few tokens leave little state, comparing logits would miss that."""
    spoilt = ({key: x * math.nan if key.held == Held.RECURRENT else x for key, x in each.items()} for each in states)
    return bool(bench.staged(bench.ids(LONG[COMMON:]), [StageCache(COMMON, [state]) for state in spoilt]).isnan().any())


def _passes_gradients(bench: Bench, in_place: InPlace | None = None) -> bool:
    """From later tokens to the start. A state that is written in place raises here."""
    ids = bench.ids(LONG)
    embeds = bench.embed(ids)
    start, target = embeds[:, :COMMON].clone().requires_grad_(), int(ids[0, 0])

    def gradient(run: Callable[[], Tensor]) -> Tensor:
        with torch.enable_grad():
            loss = run()[COMMON:].float().log_softmax(-1)[:, target].sum()
            return torch.autograd.grad(loss, start)[0].cpu().float()

    try:
        expected = gradient(lambda: bench.staged(ids, embeds=torch.cat([start, embeds[:, COMMON:]], 1))[0])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # The model has no backward of its own, as a call that needs one will say.
        return True
    error = (gradient(lambda: _shared(bench, start, in_place)[0]) - expected).norm()
    is_coarse = bench.anatomy.dtype in HALF_TOLERANCE  # Then the values are compared on a narrow model.
    return is_coarse or bool(error <= _GRADIENT_MARGIN * bench.tolerance * expected.norm())


def try_pack(bench: Bench, keys: int, expected: Sequence[Tensor] = ()) -> str | None:
    """The long row, and the short one from its fork. With `keys`, so many lie before the pack's end.

    Those that are added are hidden from it, and put its slots far from its positions: a model that counts in slots,
    for a window, say, then loses sight of the common tokens.
    """
    if not takes_masks(bench.anatomy):
        return "this model's attention takes no mask"
    start, ids = COMMON if keys else 0, LONG + SHORT[COMMON:]
    hidden = max(keys - len(ids), 0)
    caches = _far_caches(bench, hidden) if start else [StageCache() for _ in bench.placement.devices]
    counts = [COMMON, hidden, len(LONG) - COMMON, len(SHORT) - COMMON]
    positions = [*range(COMMON), *[COMMON] * hidden, *range(COMMON, len(LONG)), *range(COMMON, len(SHORT))]
    table = torch.from_numpy(np.stack([positions, np.repeat(np.cumsum(counts)[[3, 1, 2, 3]], counts)]))
    logits = bench.staged(bench.ids(ids[start:]), caches, pack_table=table)[0]
    long, short = expected or bench.alone(LONG, SHORT)  # For a later trial: the weights may have been trained since.
    agree = bench.agree(logits[: -counts[3]], long[start:]) and bench.agree(logits[-counts[3] :], short[COMMON:])
    return None if agree else "this model gives other logits for rows that are laid end to end"


def _far_caches(bench: Bench, added: int) -> list[StageCache]:
    """The common tokens, and then so many more whose keys and values are zero."""
    caches = [StageCache(keep=True) for _ in bench.placement.devices]
    bench.staged(bench.ids(LONG[:COMMON]), caches)
    padding = (0, 0, 0, added)
    states = (
        {entry: functional.pad(x, padding) if entry.held.is_by_token else x for entry, x in stage_cache.take().items()}
        for stage_cache in caches
    )
    return [StageCache(COMMON + added, [state]) for state in states]


def picked_tokens(bench: Bench, fixed_sizes: set[int]) -> int:
    """Up to this length of row, sparse attention picks every token. Top-ks among `fixed_sizes` pick no tokens."""
    caches = _far_caches(bench, _FAR - COMMON - 2)
    with TopK() as top:
        bench.staged(bench.ids(LONG[:2]), caches)
    return min((k * round(_FAR / size) for size, k in top.picks if size not in fixed_sizes), default=0)
