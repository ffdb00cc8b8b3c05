"""The layouts worth trying for a call, simulated and put in order: the fastest first, then ever smaller ones."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product

import numpy as np

from shardpipe.partition.layout.arranging import Limits, arrange, find_shared_prefixes
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.planning.costs import Workload
from shardpipe.partition.planning.forecast import Forecast
from shardpipe.partition.planning.meter import FLOPS, SCORES, TERMS, TOKENS

MicroBatches = tuple[MicroBatch, ...]

_GAIN = 1.015  # What a layout must save to be preferred to one that is simpler or holds less.
_CHUNK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_LEAST_CHUNK_TOKENS = 16
# With `micro_batch_size`, shared prefixes are chosen as for micro-batches of at least this size.
_LEAST_FIXED_TOKENS = 256
_PACK_SHARES = (1, 3 / 4, 1 / 2, 3 / 8, 1 / 4, 1 / 8)  # Of the largest size.
_MOST_REPEATED = 1.15  # Stacks that compute the tree's tokens more often than this are dropped, if packs do better.
# Without packs, stacks are made finer until they compute so many times the tree's tokens, or would take so much longer.
_MOST_STACKED, _MOST_EXTRA_WORK, _SAVINGS = 1.25, 1.15, (256, 128, 64, 32, 24, 16, 12, 8, 4)
# Refinements are tried for about this share of the call's own time, at a nominal cost for a layout and an action.
_SEARCH_SHARE, _LAYOUT_SECONDS, _ACTION_SECONDS = 0.01, 3e-4, 5e-6


def fixed_layout(demand: Demand, rows: int) -> Layout:
    tokens = max(rows * demand.tree.tokens // len(demand.tree), _LEAST_FIXED_TOKENS)
    return Layout(arrange(demand, Limits(tokens, lines=rows)))


def best_layout(forecast: Forecast, demand: Demand) -> tuple[Layout, bool]:
    """The first layout that fits, or else the smallest; and whether it fits."""
    is_training = forecast.can_train()  # If training cannot fit, the model was probably just never frozen.
    for layout in layouts(forecast, demand):
        # One connected graph holds every activation, however the rows are grouped.
        if demand.keeps_graph or not forecast.excess_bytes(demand, layout, is_training):
            return layout, True
    return layout, False


def layouts(forecast: Forecast, demand: Demand) -> Iterator[Layout]:
    """The fastest layout, and then ones that hold less and less."""
    search = _Search(forecast, demand)
    fast = list(search.fast_layouts())
    if not forecast.can_look_ahead:
        fast = list(dict.fromkeys(Layout(each.micro_batches) for each in fast))
    yield from _fastest_first(forecast, demand, fast)
    yield from search.smaller_layouts()


class _Search:
    def __init__(self, forecast: Forecast, demand: Demand) -> None:
        self._forecast, self._demand, self._stages = forecast, demand, len(forecast.devices)
        tree = demand.tree
        branches = list(find_shared_prefixes(demand, Limits(forecast.most_tokens)).walk())
        # Each leaf's positions after its shared prefixes, and in them.
        rests = [(tree.lengths[leaf] - x.stop, x.stop) for x in branches for cluster in x.clusters for leaf in cluster]
        self._widths = sorted((width for width, _ in rests), reverse=True)
        self._prefix_length = sum(start for _, start in rests) / len(rests)  # The mean.
        shared_prefixes = [branch.stop - branch.start for branch in branches]
        self._repeats = sum(self._widths) + sum(shared_prefixes) > _MOST_REPEATED * tree.tokens
        self._has_many_forks = self._repeats or sum(map(bool, shared_prefixes)) > 1
        has_logits = demand.has_logits or (demand.loss_fn_columns and not demand.label_counts)
        self._head_share = 1.0 if has_logits else min(sum(demand.label_counts) / sum(self._widths), 1.0)
        self._tokens, self._seconds = self._stack_tokens()
        self._prefix_chunk = self._chunk_tokens(0, [max(shared_prefixes)], 0)[0] if max(shared_prefixes) else math.inf

    def fast_layouts(self) -> Iterator[Layout]:
        """Those that might be the fastest. The first is the simplest."""
        stages = self._stages
        plain, packs = self._arranged(Limits(self._tokens)), self._packs()
        first_packs = list(islice(packs, 1 + 2 * self._has_many_forks))
        may_stack = not (self._repeats and any(Layout(each).slots < Layout(plain).slots for each in first_packs))
        basic = []
        if not self._demand.pack_limit:
            plain = self._finer(plain)
        if may_stack:
            stacks = sum(not each.is_read for each in plain)
            basic = [Layout(plain, lookahead) for lookahead in self._lookaheads(stacks > stages > 1)]
            basic += self._chunked()
        basic += [
            Layout(micro_batches, lookahead)
            for micro_batches in first_packs
            for lookahead in self._lookaheads(len(micro_batches) > 1)
        ]
        yield from basic
        if self._forecast.can_overlap:
            others = chain(packs, self._other_stacks(plain) if may_stack else ())
            tried = (layout.micro_batches for layout in basic if layout.lookahead == 0)
            refined = chain(
                (each for micro_batches in tried for each in self._lending(micro_batches)),
                (each for micro_batches in others for each in self._orders(micro_batches)),
            )
            trial_seconds = _LAYOUT_SECONDS + _ACTION_SECONDS * stages * len(plain)
            yield from islice(refined, int(_SEARCH_SHARE * self._seconds / trial_seconds))

    def smaller_layouts(self) -> Iterator[Layout]:
        demand, tokens = self._demand, self._tokens
        packs = self._repeats and demand.pack_limit > 0
        while tokens >= (_LEAST_CHUNK_TOKENS if packs else 2 * self._widths[-1]):
            tokens = tokens * 3 // 4
            yield Layout(self._arranged(Limits(tokens, packs)))
        yield fixed_layout(demand, 1)
        chunk = max(demand.tree.lengths) // 2
        # Without a backward, only the keys and values of earlier chunks are held.
        while demand.may_chunk and not demand.whole_lines and not demand.backward and chunk >= _LEAST_CHUNK_TOKENS:
            yield Layout(self._arranged(Limits(self._tokens, lines=1), prefix_chunk=chunk, chunk=chunk))
            chunk //= 2

    def _arranged(
        self, limits: Limits, *, prefix_chunk: float | None = None, chunk: float = math.inf, tapered: bool = False
    ) -> MicroBatches:
        def starts(start: int, stop: int, is_shared_prefix: bool) -> list[int]:
            return self._chunk_starts(start, stop, (prefix_chunk or self._prefix_chunk) if is_shared_prefix else chunk)

        return arrange(self._demand, limits, starts, tapered=tapered)

    def _finer(self, plain: MicroBatches) -> MicroBatches:
        """For a model that takes no packs: more shared prefixes and smaller stacks, to repeat and pad fewer tokens."""
        best, seconds = plain, None
        for saving in _SAVINGS:
            if Layout(best).slots <= _MOST_STACKED * self._demand.tree.tokens:
                break
            finer = self._arranged(Limits(self._tokens, saving=saving))
            if finer == best:
                continue
            if self._demand.may_pad:  # Otherwise most rows run alone as it is.
                seconds = seconds or self._forecast.work_seconds(self._demand, plain)
                if self._forecast.work_seconds(self._demand, finer) > _MOST_EXTRA_WORK * seconds:
                    break
            best = finer
        return best

    def _lookaheads(self, may_gain: bool) -> range:
        """Earlier stages wait for a shared prefix's backward, unless they can run ahead into the next prefix."""
        return range(1 + may_gain * (1 + 2 * self._has_many_forks))

    def _packs(self) -> Iterator[MicroBatches]:
        """Layouts of packs: with the fewest that hold the tree, and then with more."""
        demand, tree = self._demand, self._demand.tree
        if not demand.pack_limit or (len(set(tree.lengths)) == 1 and not any(tree.forks)):
            return
        most = min(self._forecast.most_tokens, tree.tokens)
        first, *rest = (max(int(most * share), 1) for share in _PACK_SHARES)
        chunks = [None, most, math.inf] if self._has_many_forks and demand.may_chunk else [None]
        seen = set()
        for prefix_chunk, tokens in product(chunks, dict.fromkeys([first, self._tokens, *rest])):
            micro_batches = self._arranged(Limits(tokens, packs=True), prefix_chunk=prefix_chunk)
            if micro_batches not in seen and any(each.is_pack for each in micro_batches):
                seen.add(micro_batches)
                yield micro_batches

    def _other_stacks(self, plain: MicroBatches) -> Iterator[MicroBatches]:
        """Larger stacks read the weights less often. Small first and last ones keep the pipeline's bubble short."""
        most, seen = self._forecast.most_tokens, {plain}
        choices: list[tuple[int, float | None, bool]] = [
            (most, None, False),
            (most, None, True),
            (self._tokens, None, True),
        ]
        if self._has_many_forks and self._demand.may_chunk:
            chunks = (None, most // 2, math.inf)
            choices += [(tokens, chunk, False) for tokens in (most, most // 2, most // 4) for chunk in chunks]
        for tokens, prefix_chunk, tapered in choices:
            micro_batches = self._arranged(Limits(tokens), prefix_chunk=prefix_chunk, tapered=tapered)
            if micro_batches not in seen:
                seen.add(micro_batches)
                yield micro_batches

    def _orders(self, micro_batches: MicroBatches) -> Iterator[Layout]:
        yield from (Layout(micro_batches, lookahead) for lookahead in range(3 + self._has_many_forks))
        yield from self._lending(micro_batches)

    def _lending(self, micro_batches: MicroBatches) -> Iterator[Layout]:
        """Ways to lend the first stage enough heads, evenly spread, that it works as long as the last."""
        forecast, demand = self._forecast, self._demand
        if not (demand.may_lend and forecast.can_lend):
            return
        lent = [each._replace(lent_head=not each.is_shared_prefix, late_head=False) for each in micro_batches]
        times = forecast.by_stage(forecast.times(Workload.of(forecast.costs, demand, lent)).total)
        heads, blocks = times[2, :, 0], times[:2].sum((0, 1))
        if not heads.any() or (balancing := (blocks[-1] + heads.sum() - blocks[0]) / 2) <= 0:
            return
        choices = []
        for extra, phase in product((0, heads.max() / 2), (0.5, 0.8, 0.2)):  # The last stage also waits at both ends.
            marks = np.floor(heads.cumsum() * (balancing + extra) / heads.sum() / heads.max() + phase)
            choices.append(tuple((np.diff(marks, prepend=0) > 0).tolist()))
        for choice in filter(any, dict.fromkeys(choices)):
            marked = tuple(
                new if is_lent else old for old, new, is_lent in zip(micro_batches, lent, choice, strict=True)
            )
            yield from (Layout(marked, lookahead) for lookahead in range(2))

    def _stack_tokens(self) -> tuple[int, float]:
        """The best size of stack, and the call's estimated time with it.

        Small stacks fill the pipeline sooner and pad less, but each reads the weights and takes the host's time again.
        """
        widths = self._widths
        limits = [min(self._forecast.most_tokens, len(widths) * widths[0])]
        while limits[-1] >= 2 * widths[-1] and len(limits) < 16:
            limits.append(limits[-1] * 3 // 4)
        table = []
        for count, padded in (_count_stacks(widths, limit) for limit in limits):
            width = padded / len(widths)
            table.append((count, len(widths) / count, width, self._prefix_length + width, self._head_share))
        seconds = self._forecast.estimate(self._demand, table)
        return limits[seconds.argmin()], seconds.min()

    def _chunked(self) -> Iterator[Layout]:
        """Layouts that cut a few long rows into chunks.

        A row's chunks all go forward before any goes back, so the stages must balance in each direction. To that end
        some chunks run their head late, just before their backward.
        """
        demand, head, widths = self._demand, self._forecast.costs.head, self._widths
        if not demand.may_chunk or demand.whole_lines or len(widths) >= 3 * self._stages:
            return
        chunk, seconds = self._chunk_tokens(self._prefix_length, widths, self._head_share)
        if chunk >= widths[0] or seconds * _GAIN >= self._seconds:
            return
        chunks = self._arranged(Limits(self._tokens, lines=1), chunk=chunk)
        shares: Sequence[float] = (0, 0.25, 0.5, 0.75, 1)
        if head is None or demand.has_logits or demand.loss_fn_columns or demand.keeps_graph or not demand.backward:
            shares = (0,)
        elif head.is_trained:  # An early head would hold a gradient of its own size for each chunk.
            shares = (1,)
        longest = 1 + max(len(each.reads) for each in chunks)
        for share in shares:
            late = [
                not each.is_shared_prefix and int((i + 1) * share) > int(i * share) for i, each in enumerate(chunks)
            ]
            marked = tuple(each._replace(late_head=is_late) for each, is_late in zip(chunks, late, strict=True))
            yield from (Layout(marked, lookahead) for lookahead in ([0] if len(widths) == 1 else [0, longest - 1]))

    def _chunk_tokens(self, start: float, widths: Sequence[int], head_share: float) -> tuple[float, float]:
        """The best size of chunk for lines of these widths, and their time."""
        width = sum(widths) / len(widths)
        most = width / _LEAST_CHUNK_TOKENS if self._demand.may_chunk and self._forecast.can_overlap else 1
        counts = [n for n in _CHUNK_COUNTS if n == 1 or n <= most]
        table = [(n * len(widths), 1, width / n, start + width * (n + 1) / (2 * n), head_share) for n in counts]
        seconds = self._forecast.estimate(self._demand, table, is_chain=True)
        best = int((seconds <= seconds.min() * _GAIN).argmax())
        return width / counts[best], seconds[best]

    def _chunk_starts(self, start: int, stop: int, tokens: float) -> list[int]:
        """Chunks of equal work, of `tokens` on average. Later ones attend to more, so are shorter."""
        count = round((stop - start) / tokens)
        if count < 2 or not self._demand.may_chunk:
            return [start]
        flops = self._forecast.costs.any_trace.work[:, FLOPS, :, TERMS : 2 * TERMS].sum((0, 1))  # With a stage cache.
        horizon = flops[TOKENS] / max(flops[SCORES], 1)  # A token at position x costs in proportion to horizon + x.
        low, high = (horizon + start) ** 2, (horizon + stop) ** 2
        step = 8 if stop - start >= 32 * count else 1
        inner = {step * round((math.sqrt(low + (high - low) * i / count) - horizon) / step) for i in range(1, count)}
        return [start, *sorted(position for position in inner if start < position < stop)]


def _fastest_first(forecast: Forecast, demand: Demand, candidates: list[Layout]) -> Iterator[Layout]:
    """The first candidate is the simplest. Those that do not gain on it are left out."""
    if len(candidates) > 1:
        distinct = dict.fromkeys(each.micro_batches for each in candidates)
        times = {each: forecast.times(Workload.of(forecast.costs, demand, each)) for each in distinct}
        seconds = [forecast.outcome(demand, each, times[each.micro_batches]).seconds for each in candidates]
        order = sorted(range(1, len(candidates)), key=lambda i: seconds[i] * _GAIN ** (candidates[i].lookahead / 2))
        yield from (candidates[i] for i in order if seconds[i] * _GAIN < seconds[0])
    yield candidates[0]


def _count_stacks(widths: Sequence[int], tokens: int) -> tuple[int, int]:
    """How many stacks these falling widths would make, and their tokens with padding."""
    count = padded = row = 0
    while row < len(widths):
        rows = min(max(tokens // widths[row], 1), len(widths) - row)
        count, padded, row = count + 1, padded + rows * widths[row], row + rows
    return count, padded
