"""A model's costs by part, and the forms in which the memory model and the simulator are asked about them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.compat.quantizers import memory_of, own_tensors, size_of
from shardpipe.partition.layout.demand import Demand, loss_fn_tokens
from shardpipe.partition.layout.micro_batch import MicroBatch
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.in_place import window_in
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.planning.attention import Kernels
from shardpipe.partition.planning.machine import Machine
from shardpipe.partition.planning.tracing import IN_PLACE, MASKED, PLAIN, TRACED_WIDTH, Trace, trace
from shardpipe.partition.weights.offloaded import offloadable_tensors

_SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class HeadTraits(NamedTuple):
    vocab: int
    width: int
    is_trained: bool
    is_fused: bool
    is_capped: bool


class Costs:
    """The traces, and the weights of each part. A weight that several parts hold counts with the first."""

    def __init__(self, anatomy: Anatomy, devices: Sequence[torch.device], machine: Machine | None = None) -> None:
        """Without `machine`, the devices are those of this process."""
        self.machine = machine or Machine.here(devices)
        self._trace = cache(partial(trace, anatomy))
        self.any_trace = self.trace_on(devices[0])
        self.blocks, self.dtype = len(anatomy.blocks), anatomy.dtype
        self._anatomy = anatomy
        seen: set[Hashable] = set()
        sizes = []
        for names in (anatomy.prelude, *([name] for name in anatomy.blocks), anatomy.epilogue):
            parts = (part for name in names for part in anatomy.module(name).modules())
            tensors = {memory_of(x): x for part in parts for x in reversed(own_tensors(part))}
            sizes.append(_sizes([x for key, x in tensors.items() if key not in seen]))
            tied = [x for key, x in tensors.items() if key in seen]
            seen.update(tensors)
        self.weights = np.array(sizes, dtype=float).T  # [all or trained, part]
        self.tied = np.array(_sizes(tied), dtype=float)  # Those that the last part borrows.
        outer = [anatomy.module(name) for name in (*anatomy.prelude, *anatomy.epilogue)]
        self.table_bytes = sum(x.nbytes for part in outer if not list(part.parameters()) for x in part.buffers())
        self.first_trained = next((part for part, (_, trained) in enumerate(sizes) if trained), self.blocks + 2)
        config = anatomy.model.config.get_text_config()
        self._window = window_in(anatomy)
        self.head = None
        if anatomy.head is not None:
            module = anatomy.module(anatomy.head)
            table = max(module.parameters(), key=torch.numel)
            is_capped = any(getattr(config, name, None) for name in _SOFT_CAPS)
            flags = table.requires_grad, type(module) is nn.Linear, is_capped
            self.head = HeadTraits(len(table), table.shape[-1], *flags)

    @cached_property
    def offloadable_bytes(self) -> np.ndarray:
        """For each block, what need not be resident."""
        return np.array(list(map(size_of, offloadable_tensors(self._anatomy))))

    def trace_on(self, device: torch.device, autocast_dtype: torch.dtype | None = None) -> Trace:
        gpu = self.machine.gpu(device)
        return self._trace(Kernels(gpu.capability, autocast_dtype) if gpu and device.type == "cuda" else Kernels())

    def terms(
        self, demand: Demand, rows: np.ndarray, width: np.ndarray, keys: np.ndarray, is_pack: np.ndarray
    ) -> np.ndarray:
        """[micro-batch, term], for each form of attention in turn. Those of all forms but one are 0."""
        scan = self.any_trace.scan_tokens
        plain = np.stack([np.ones_like(rows), rows, width, rows * width], axis=1)
        terms = np.concatenate([plain, plain * keys[:, None]], axis=1)
        terms[:, 1] *= 1.1 * np.ceil(width / scan) - 0.1  # Only the first part of a scan was traced; it saves least.
        # A window that the plain trace did not reach needs a mask, as a stage cache does.
        is_plain = (keys == width) & ((keys < self._window) | (self._window <= TRACED_WIDTH))
        forms = np.where(is_pack > 0, MASKED, np.where(is_plain, PLAIN, IN_PLACE if demand.in_place else MASKED))
        return np.concatenate([terms * (forms == form)[:, None] for form in (PLAIN, MASKED, IN_PLACE)], axis=1)


def _sizes(tensors: list[Tensor]) -> tuple[int, int]:
    return sum(x.nbytes for x in tensors), sum(x.nbytes for x in tensors if x.requires_grad)


class Mode(NamedTuple):
    """How a call runs, whatever its shape."""

    graph_from: int  # The first part that saves activations and runs a backward.
    recompute: bool
    autocast: bool
    autocast_dtype: torch.dtype | None = None  # On CUDA.

    @classmethod
    def of(cls, costs: Costs, demand: Demand, recompute: bool, autocast: bool = False) -> "Mode":
        first = 0 if demand.inputs_need_gradient else costs.first_trained
        dtype = torch.get_autocast_dtype("cuda") if autocast else None
        return cls(first if demand.backward else costs.blocks + 2, recompute, autocast, dtype)


class Options:
    """The blocks that one stage might be given: thousands of options for the planner, and one once it is placed.

    An option is a range of blocks for each of the stage's virtual stages, and all options have equally many. The first
    stage gets one more, without blocks: the lent head. Arrays have a *column* for each virtual stage of each option.
    """

    def __init__(
        self,
        costs: Costs,
        mode: Mode,
        devices: Sequence[torch.device],
        stage: int,
        options: Sequence[Sequence[range]],
        offloaded_blocks: Collection[int] = (),
    ) -> None:
        self.costs, self.mode, self.devices, self.device = costs, mode, devices, devices[stage]
        self.trace = costs.trace_on(self.device, mode.autocast_dtype)
        self.is_first_stage, self.has_many_virtual_stages = options[0][0].start == 0, len(options[0]) > 1
        ranges = [blocks for virtual_stage in zip(*options, strict=True) for blocks in virtual_stage]
        ranges += [range(costs.blocks, costs.blocks)] * len(options) * self.is_first_stage
        self._shape = len(ranges) // len(options), len(options)
        starts, stops = np.array([(blocks.start, blocks.stop) for blocks in ranges]).T
        self.is_lent_head = starts == stops
        self.is_first, self.is_last = starts == 0, (stops == costs.blocks) & ~self.is_lent_head
        parts = np.arange(costs.blocks + 2)[:, None]
        self.owns = ((starts < parts) & (parts <= stops)).astype(float)  # [part, column]
        self.owns[0], self.owns[-1] = self.is_first, self.is_last
        self.in_graph = self.owns * (parts >= mode.graph_from)
        self.offloaded = np.zeros_like(self.owns)  # In bytes.
        for block in offloaded_blocks:
            self.offloaded[1 + block] = costs.offloadable_bytes[block] * self.owns[1 + block]
        self._is_last_stage = options[0][-1].stop == costs.blocks

    @classmethod
    def placed(cls, costs: Costs, mode: Mode, placement: Placement, stage: int) -> "Options":
        own = [each.blocks for each in placement.virtual_stages if each.stage == stage]
        return cls(costs, mode, placement.devices, stage, [own], placement.offloaded)

    def split(self, by_column: np.ndarray) -> np.ndarray:
        """[..., column] as [..., virtual stage, option]."""
        return by_column.reshape(*by_column.shape[:-1], *self._shape)

    def total(self, by_column: np.ndarray) -> np.ndarray:
        """[..., option]: the sum over the virtual stages."""
        return self.split(by_column).sum(-2)

    def head_for(self, workload: "Workload") -> HeadTraits | None:
        """The model's head, if the stage runs it in this call."""
        return self.costs.head if self._is_last_stage or (self.is_first_stage and workload.lent_head.any()) else None

    def runs_head(self, workload: "Workload") -> np.ndarray:
        """[micro-batch, column]: whether its head runs there."""
        return np.where(workload.lent_head[:, None], self.is_lent_head, self.is_last)


@dataclass(frozen=True)
class Workload:
    """Micro-batches as arrays, with an entry for each."""

    demand: Demand
    terms: np.ndarray
    head_tokens: np.ndarray  # Expected: a demand says only how many labels a leaf has, and where they start.
    most_head_tokens: np.ndarray
    loss_fn_tokens: np.ndarray  # The most logits that `loss_fn` may read at once.
    reads: np.ndarray  # How many earlier micro-batches hold the positions before its own.
    is_read: np.ndarray
    late_head: np.ndarray
    lent_head: np.ndarray
    tower_bytes: np.ndarray  # Held on the first stage until its backward.

    @classmethod
    def of(cls, costs: Costs, demand: Demand, micro_batches: Sequence[MicroBatch]) -> "Workload":
        table = [
            (*each.shape, each.keys, each.is_pack, len(each.leaves), each.is_read, each.late_head, each.lent_head)
            for each in micro_batches
        ]
        lines, width, keys, is_pack, leaves, is_read, late_head, lent_head = np.array(table, dtype=float).T
        expected, most = (lines * width,) * 2 if demand.has_logits else _labels_in(demand, micro_batches)
        logits = leaves * demand.loss_fn_columns * (1 - is_read)
        if not demand.label_counts:  # Then a `loss_fn` has only the logits to read.
            expected = np.maximum(expected, np.minimum(logits, leaves * keys))
        logits = np.minimum(logits, [loss_fn_tokens(each.slots) for each in micro_batches])
        logits = np.maximum(logits, demand.loss_fn_rows * demand.loss_fn_columns)
        terms, towers = (
            costs.terms(demand, lines, width, keys + demand.past, is_pack),
            _tower_bytes(demand, micro_batches),
        )
        reads = np.array([len(each.reads) for each in micro_batches], dtype=float)
        return cls(demand, terms, expected, most, logits, reads, is_read, late_head, lent_head, towers)

    @classmethod
    def of_shapes(cls, costs: Costs, demand: Demand, shapes: Sequence[Sequence[float]]) -> "Workload":
        """For times alone, from (lines, width, keys, the share of its slots that need the head) for each."""
        lines, width, keys, share = np.array(shapes, dtype=float).T
        heads, none = lines * width * share, np.zeros_like(lines)
        return cls(
            demand,
            costs.terms(demand, lines, width, keys + demand.past, none),
            heads,
            heads,
            none,
            none,
            none,
            none,
            none,
            none,
        )


def _labels_in(demand: Demand, micro_batches: Sequence[MicroBatch]) -> tuple[np.ndarray, np.ndarray]:
    """How many pairs of a slot and a label each micro-batch is expected to have, and can have."""
    if not demand.label_counts:
        return np.zeros(len(micro_batches)), np.zeros(len(micro_batches))
    sizes = np.array([len(each.leaves) for each in micro_batches])
    leaves = np.fromiter(chain.from_iterable(each.leaves for each in micro_batches), int)
    forks = np.fromiter(chain.from_iterable(_forks(demand.tree, each) for each in micro_batches), int)
    starts, stops = np.repeat([(each.start, each.stop) for each in micro_batches], sizes, axis=0).T
    lengths, counts, firsts = np.array([demand.tree.lengths, demand.label_counts, demand.label_starts])[:, leaves]
    # The position before a fork is shared, but predicts a token of each leaf.
    spans = (np.minimum(stops, lengths) - np.maximum(np.maximum(forks - 1, starts), firsts)).clip(0)
    by_leaf = spans * counts / (lengths - firsts).clip(1), np.minimum(spans, counts)
    expected, most = np.add.reduceat(by_leaf, sizes.cumsum() - sizes, axis=1)
    return expected, most


def _tower_bytes(demand: Demand, micro_batches: Sequence[MicroBatch]) -> np.ndarray:
    by_leaf, result = defaultdict(list), np.zeros(len(micro_batches))
    for leaf, position, size in demand.tower_bytes:
        by_leaf[leaf].append((position, size))
    for i, each in enumerate(micro_batches) if by_leaf else ():
        images = (image for leaf in each.leaves[: each.shape[0]] for image in by_leaf[leaf])
        result[i] = sum(size for position, size in images if each.start <= position < each.stop)
    return result


def _forks(tree: Tree, micro_batch: MicroBatch) -> Sequence[int]:
    """For each leaf, the first position whose token no earlier leaf of the micro-batch has.

    After a shared prefix, leaves that go on with the same token have the same label, for which the head runs once.
    """
    if micro_batch.is_shared_prefix:
        return [micro_batch.start, *(tree.forks[leaf] for leaf in micro_batch.leaves[1:])]
    return micro_batch.forks or [micro_batch.start] * len(micro_batch.leaves)
