"""The most memory that a stage holds during a call."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from shardpipe.kernels.cross_entropy import ALIGNMENT, scratch_bytes
from shardpipe.kernels.softmax_loss import piece_tokens
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS, Layout
from shardpipe.partition.layout.schedule import Kind, Program
from shardpipe.partition.planning.costs import Costs, HeadTraits, Options, Workload
from shardpipe.partition.planning.meter import TERMS

PINNED_BYTES = 2**27  # The most host memory that a stage pins to load offloaded weights through.
_MARGIN = 1.02  # On activations, for the engine's small tensors and for sizes that a trace reads slightly wrong.
_BYTES_PER_POSITION = 64  # Ids, labels, positions and losses.
_CUDA_WORKSPACE_BYTES = 64 * 2**20  # cuBLAS takes up to 32 MiB for each thread and stream that it is called on.
_SIGNS = {Kind.FORWARD: 1, Kind.BACKWARD: -1, Kind.LENT_HEAD: 0}  # What an action does to the activations held.


class Peaks(NamedTuple):
    """In bytes, for each option or for each stage."""

    device: np.ndarray
    host: np.ndarray  # Parked activations and pinned buffers.


class Memory:
    """Each public result has an entry for each option. With `prefetches`, two blocks are loaded at a time."""

    def __init__(self, options: Options, prefetches: bool = True) -> None:
        self._options = options
        costs, trace, mode, graph = options.costs, options.trace, options.mode, options.in_graph
        weights, trained = costs.weights @ options.owns
        tied, tied_trained = costs.tied[:, None] * options.is_last
        weights += tied * (options.device != options.devices[0])  # A replica.
        offloaded = options.offloaded.sum(0)
        self.weight_bytes, self.trained_bytes = options.total(weights - offloaded), options.total(trained)
        self._gradient_bytes = options.total(trained + tied_trained * ~options.is_first)
        self._loaded_bytes = np.sort(options.split(offloaded), 0)[-1 - prefetches :].sum(0)

        saved, (size, buffers, unsaved) = trace.saved.copy(), trace.keys_values
        if mode.autocast:  # Each product saves a half-size copy of its weight.
            saved[1:-1, ::TERMS] += costs.weights[0, 1:-1, None] / 2
        if mode.recompute:
            saved[1:-1] = trace.passed
        self._saved = saved
        # Every virtual stage has an input, and its own masks and rotary tables. [term, column]
        self._held = saved[0, :, None] + saved[1:].T @ graph[1:]
        is_output_saved = graph[1:-1].any(0) & (options.is_last | mode.recompute | trace.saves_output)
        self._held += trace.passed[:, None] * ~is_output_saved
        kept = (size + (buffers if mode.recompute else unsaved)).T @ graph + buffers.T @ (options.owns - graph)
        # [factor, column]: what is held for each of a micro-batch's `factors` in `_activation_bytes`.
        self._all_held = np.vstack([self._held, kept, options.is_first, options.is_last])
        is_plain = mode.graph_from <= costs.blocks and not mode.recompute
        self._moments = trace.running if is_plain else trace.recomputing
        self._casts = costs.weights[0, 1:-1].max() / 2 * mode.autocast
        has_blocks, is_last = ~options.is_lent_head, options.is_last
        self._roles = np.array([has_blocks & ~is_last, is_last, options.is_lent_head], dtype=float)  # [role, column]
        # Each later virtual stage has its own copy of tables such as the rotary one, and so has a head for logits.
        self._tables, self._heads = options.total(has_blocks & ~options.is_first), options.total(is_last)

    def peaks(self, workload: Workload, program: Program, layout: Layout, copies: int, rows: float) -> Peaks:
        """The highest levels along the stage's `program`, which has no loads: their room is set aside throughout.

        Args:
            workload, layout: The call.
            program: What this stage does in it.
            copies: Of each trained weight, there before the call: an earlier gradient, and the optimizer's state.
            rows: How many have their ids and labels on the device at once.
        """
        options, demand = self._options, workload.demand
        virtual_stages, actions = zip(*program, strict=True)
        kinds, micro_batches = zip(*actions, strict=True)
        order, first = np.array(micro_batches), kinds.index(Kind.BACKWARD)
        own = np.searchsorted(sorted(set(virtual_stages)), virtual_stages)  # Counted among the stage's own.
        signs = np.array([_SIGNS[kind] for kind in kinds], dtype=float)[:, None]
        held, running, parked = map(options.split, self._activation_bytes(workload, layout))
        changes = held[order, own] * signs  # [action, option]
        after = changes.cumsum(0)
        levels = running[order, own]
        levels += after
        levels -= np.minimum(changes, 0, out=changes)  # A backward frees its activations only as it goes.
        levels *= _MARGIN

        levels[: first + 1] -= demand.input_gradient_bytes * options.is_first_stage
        if demand.backward and self.trained_bytes.any():
            before, meanwhile = self._gradients_to_come(workload, order[first])
            levels[:first] -= options.total(before)
            if not layout.is_host_bound:  # Otherwise a backward frees nothing until it ends.
                levels[first] -= options.split(meanwhile)[own[first]]
        peak = levels.max(0)
        if options.is_first_stage and options.mode.graph_from == 0:  # A trained embedding's gradient is as large as it.
            embedding = (workload.terms @ options.trace.embedding.T).max(1)
            peak = np.maximum(peak, (after + embedding[order, None])[(signs[:, 0] < 0) & (own == 0)].max(0) * _MARGIN)

        host = np.minimum(PINNED_BYTES, 2 * self._loaded_bytes) * (options.device.type != "cpu")
        if layout.parks:
            host += (parked[order, own] * signs).cumsum(0).max(0) * _MARGIN
        return Peaks(self._state_bytes(workload, copies) + peak + self._fixed_bytes(demand, rows), host)

    def resting_bytes(self, workload: Workload, copies: int, rows: float) -> np.ndarray:
        """What is there while no micro-batch is under way. The arguments are those of `peaks`."""
        return self._state_bytes(workload, copies) + self._fixed_bytes(workload.demand, rows)

    def _state_bytes(self, workload: Workload, copies: int) -> np.ndarray:
        """The resident and the loaded weights, their gradients, and `copies` of those that are trained."""
        options, demand, gradients = self._options, workload.demand, self._gradient_bytes
        if len(workload.terms) > MOST_HALF_PRECISION_TERMS and options.costs.dtype.itemsize < 4:
            # Gradients are then summed in fp32. Beside the sums are the new terms: those of one part at a time, or
            # of all weights if the call is one graph.
            largest = options.total((options.costs.weights[1, :, None] * options.owns).max(0))
            gradients = 2 * gradients + (gradients if demand.keeps_graph else largest)
        return self.weight_bytes + self._loaded_bytes + copies * self.trained_bytes + demand.backward * gradients

    def _fixed_bytes(self, demand: Demand, rows: float) -> np.ndarray:
        """What is there throughout the call, apart from weights."""
        options = self._options
        fixed = _BYTES_PER_POSITION * rows * max(demand.tree.lengths)
        fixed += (demand.input_bytes + demand.input_gradient_bytes) * options.is_first_stage
        head = options.costs.head
        makes_logits = demand.has_logits or demand.loss_fn_columns > 0 or not (head and head.is_fused)
        fixed += _CUDA_WORKSPACE_BYTES * (options.device.type == "cuda")
        return fixed + options.costs.table_bytes * (self._tables + self._heads * makes_logits)

    def _activation_bytes(self, workload: Workload, layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[micro-batch, column]: what is held from forward to backward, what more is needed while an action runs, and
        what is parked on the host meanwhile.
        """
        options, terms = self._options, workload.terms
        head_held = head_peak = np.zeros(len(terms))
        if (head := options.head_for(workload)) is not None:
            head_held, head_peak = self._head_bytes(head, workload)
            loss_fn_bytes = workload.loss_fn_tokens * head.vocab * (12 + options.costs.dtype.itemsize)
            head_peak = np.maximum(head_peak, head_held + loss_fn_bytes)
        head_held, last_peak = np.array([head_held, head_peak]) * (1 - workload.lent_head)
        lent = 2 * terms @ options.trace.passed * workload.lent_head  # A hidden state and its gradient.
        factors = np.column_stack([terms, terms * workload.is_read[:, None], workload.tower_bytes, head_held + lent])
        held = factors @ self._all_held
        moments = options.trace.recomputing if layout.is_host_bound else self._moments
        blocks = (terms @ moments.T).max(1) + self._casts
        # By role: a virtual stage of blocks alone, the last one, and the lent head.
        running = np.array([blocks, np.maximum(blocks, last_peak) - head_held, head_peak + lent]).T @ self._roles

        parked = np.zeros(held.shape)
        if options.has_many_virtual_stages or layout.parks:
            saved = (terms @ (self._held - options.trace.passed[:, None])).clip(0) * options.in_graph.any(0)
            # A stage with several virtual stages keeps neither their outputs, nor the inputs of those without a graph.
            dropped = (terms @ self._held - saved) * self._roles[0] * options.has_many_virtual_stages
            parked = saved * self._roles[0] * (layout.parks and options.device.type != "cpu")
            held -= dropped + parked
            running += dropped + 3 * parked  # Its own, and two on their way to the host.
        return held, running, parked

    def _gradients_to_come(self, workload: Workload, micro_batch: int) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the bytes of weights' gradients that do not exist before its first backward; and the least
        that is missing during it, as each part's gradients take the place of its activations.
        """
        options, terms = self._options, workload.terms[micro_batch]
        gradients = options.costs.weights[1, :-1, None] * options.in_graph[:-1]  # [part, column]
        gradients[0] *= not workload.lent_head.any()  # A lent head gives the embedding its gradient early.
        activations = (self._saved[:-1] @ terms)[:, None] * options.in_graph[:-1]
        activations[0] = 0  # The stage's input is held to the end, as is its output.
        absent = gradients.cumsum(0) - gradients + activations.sum(0) - activations.cumsum(0)  # At each part.
        # The embedding's own backward is counted apart.
        least = np.where(options.in_graph[1:-1] > 0, absent[1:], gradients.sum(0)).min(0)
        return gradients.sum(0), (least - terms @ options.trace.passed).clip(0)

    def _head_bytes(self, head: HeadTraits, workload: Workload) -> tuple[np.ndarray, np.ndarray]:
        """For each micro-batch, what the head and the loss hold until its backward, and their peak."""
        mode, dtype = self._options.mode, self._options.costs.dtype
        tokens, backward = workload.most_head_tokens, workload.demand.backward
        is_trained, is_early = head.is_trained and backward, (1 - workload.late_head) * backward
        picked = tokens * head.width * dtype.itemsize
        gradient = (tokens > 0) * head.vocab * head.width * dtype.itemsize * is_trained
        if workload.demand.has_logits or not head.is_fused:
            logits = tokens * head.vocab  # Held as a softmax in fp32; at the peak, beside two gradients of that size.
            return (picked + 4 * logits) * is_early, picked + gradient + logits * (12 + dtype.itemsize)
        dtype, kind = torch.bfloat16 if mode.autocast else dtype, self._options.device.type
        scratch = {
            count: scratch_bytes(int(count), head.vocab, head.width, dtype, is_trained, kind, autocast=mode.autocast)
            for count in set(tokens.tolist())
        }
        peak = picked + np.array([scratch[count] for count in tokens.tolist()])
        # That allows for two fp32 copies of a piece of logits: for half precision or padded rows, and for a soft-cap.
        piece = piece_tokens(head.vocab, kind)
        copies = (dtype.itemsize < 4 or head.vocab % ALIGNMENT > 0) + head.is_capped
        peak -= (2 - copies) * np.minimum(tokens, piece) * head.vocab * 4 * ((tokens <= piece) | (copies == 0))
        return (2 * picked + gradient) * is_early, peak


def in_transit_bytes(costs: Costs, workload: Workload, first_program: Program) -> float:
    """The most that waits between virtual stages, where stages have several: a hidden state or its gradient for each
    micro-batch that is under way. All of them can be on any one stage.
    """
    passed = (workload.terms @ costs.any_trace.passed).tolist()
    ends = (action for virtual_stage, action in first_program if virtual_stage == 0)
    return max(accumulate(_SIGNS[kind] * passed[i] for kind, i in ends))
