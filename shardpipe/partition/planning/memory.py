"""The most memory that a stage holds during a call."""

from collections.abc import Sequence

import numpy as np
import torch

from shardpipe.kernels.cross_entropy import ALIGNMENT, scratch_bytes
from shardpipe.kernels.softmax_loss import piece_tokens
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS
from shardpipe.partition.layout.schedule import Action
from shardpipe.partition.planning.costs import Load, Options
from shardpipe.partition.planning.meter import TERMS

MARGIN = 1.02  # On activations, for the engine's small tensors and for sizes that a trace reads slightly wrong.
_BYTES_PER_POSITION = 64  # Ids, labels, positions and losses.
_CUDA_WORKSPACE_BYTES = 64 * 2**20  # cuBLAS takes up to 32 MiB for each thread and stream that it is called on.


class Memory:
    """Each result has an entry for each option."""

    def __init__(self, options: Options) -> None:
        self._options = options
        costs, trace, mode, graph = options.costs, options.trace, options.mode, options.in_graph
        self.weight_bytes, self.trained_bytes = costs.weights @ options.owns
        tied, tied_trained = costs.tied * options.is_last
        self.weight_bytes += tied * (options.device != options.devices[0])  # A replica.
        self._gradient_bytes = self.trained_bytes + tied_trained * (not options.is_first)

        saved, (size, buffers, unsaved) = trace.saved.copy(), trace.keys_values
        if mode.autocast:  # Each product saves a half-size copy of its weight.
            saved[1:-1, [0, TERMS]] += costs.weights[0, 1:-1, None] / 2
        if mode.recompute:
            saved[1:-1] = trace.passed
        self._saved = saved
        # Every stage has an input, and its own masks and rotary tables. [term, option]
        self._held = saved[0, :, None] + saved[1:].T @ graph[1:]
        is_output_saved = graph[1:-1].any(0) * (mode.recompute or trace.saves_output or options.is_last)
        self._held += trace.passed[:, None] * ~is_output_saved
        self._kept = (size + (buffers if mode.recompute else unsaved)).T @ graph + buffers.T @ (options.owns - graph)
        is_plain = mode.graph_from <= costs.blocks and not mode.recompute
        self._moments = trace.running if is_plain else trace.recomputing
        self._casts = costs.weights[0, 1:-1].max() / 2 * mode.autocast

    def peak_bytes(self, load: Load, actions: Sequence[Action], copies: int, frees_late: bool = False) -> np.ndarray:
        """`copies` of each trained weight are there before the call: an earlier gradient, and the optimizer's state.

        With `frees_late`, a backward frees nothing that was saved for it until it ends.
        """
        options, demand = self._options, load.demand
        order = np.array([action.micro_batch for action in actions])
        kinds = np.array([[action.kind.value] for action in actions])
        is_backward, first = kinds == "B", int((kinds == "B").argmax())
        held, running, borrowing = self._micro_batch_bytes(load, frees_late)
        after = (held[order] * (kinds == "F") - held[order] * is_backward).cumsum(0)  # [action, option]
        during = np.where(kinds == "H", borrowing[order, None], running[order, None])
        levels = (after + held[order] * is_backward + during) * MARGIN
        levels[: first + 1] -= demand.input_gradient_bytes * options.is_first
        if demand.backward and self.trained_bytes.any():
            before, meanwhile = self._gradients_to_come(load, order[first])
            levels[:first] -= before
            levels[first] -= meanwhile * (not frees_late)
        peak = levels.max(0)
        if options.is_first and options.mode.graph_from == 0:  # A trained embedding's gradient is as large as it is.
            embedding = (load.terms @ options.trace.embedding.T).max(1)
            peak = np.maximum(peak, (after + embedding[order, None])[is_backward[:, 0]].max(0) * MARGIN)
        state = self.state_bytes(load, copies)
        return state + peak + self.fixed_bytes(demand, len(demand.tree) + demand.more_rows)

    def state_bytes(self, load: Load, copies: int) -> np.ndarray:
        """The weights, their gradients, and `copies` of those that are trained."""
        options, demand, gradients = self._options, load.demand, self._gradient_bytes
        if len(load.terms) > MOST_HALF_PRECISION_TERMS and options.costs.dtype.itemsize < 4:
            # Sums in fp32, and what is being added to them: on one graph all weights' terms, and otherwise a part's.
            largest = (options.costs.weights[1, :, None] * options.owns).max(0)
            gradients = 2 * gradients + (gradients if demand.keeps_graph else largest)
        return self.weight_bytes + copies * self.trained_bytes + demand.backward * gradients

    def fixed_bytes(self, demand: Demand, rows: float) -> float:
        """With so many rows under way."""
        options = self._options
        fixed = _BYTES_PER_POSITION * rows * max(demand.tree.lengths)
        fixed += (demand.input_bytes + demand.input_gradient_bytes) * options.is_first
        # Each later stage has its own copy of tables such as the rotary one, and so has a head that makes logits.
        makes_logits = demand.has_logits or demand.loss_fn_columns > 0 or not (options.head and options.head.is_fused)
        fixed += options.costs.table_bytes * ((not options.is_first) + (options.is_last and makes_logits))
        return fixed + _CUDA_WORKSPACE_BYTES * (options.device.type == "cuda")

    def virtual_stage_bytes(self, load: Load) -> np.ndarray:
        """[3, micro-batch], for one virtual stage: what is held until backward, how much of that can be parked, and what more
        is needed as it runs. A virtual stage does not hold its output, nor anything but its state if it has no backward.
        """
        options, (whole, running, _) = self._options, self._micro_batch_bytes(load, False)
        if options.is_last:
            return np.stack([whole[:, 0], 0 * running, running])
        in_graph = options.in_graph.any()
        blocks = (load.terms @ (self._held[:, 0] - options.trace.passed)).clip(0)
        held = whole[:, 0] - load.terms @ self._held[:, 0] + blocks * in_graph
        if options.is_first and options.mode.graph_from == 0:
            running = np.maximum(running, (load.terms @ options.trace.embedding.T).max(1))
        return np.stack([held, blocks * in_graph, whole[:, 0] - held + running])

    def _micro_batch_bytes(self, load: Load, frees_late: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What each holds from forward to backward, what more it needs as it runs, and what its lent head needs."""
        head_held, head_peak = self._head_bytes(load)
        if self._options.head is not None:
            itemsize = self._options.costs.dtype.itemsize
            head_peak = np.maximum(
                head_peak, head_held + load.loss_fn_tokens * self._options.head.vocab * (12 + itemsize)
            )
        head_held, head_peak = np.array([head_held, head_peak]) * self._options.runs_head(load)
        lent = 2 * load.terms @ self._options.trace.passed * load.lent_head  # A hidden state and its gradient.
        held = load.terms @ self._held + (load.terms * load.is_read[:, None]) @ self._kept
        held += load.tower_bytes[:, None] * self._options.is_first
        moments = self._options.trace.recomputing if frees_late else self._moments
        running = (load.terms @ moments.T).max(1) + self._casts
        if self._options.is_last:
            return held + (head_held + lent)[:, None], np.maximum(running, head_peak) - head_held, 0 * lent
        return held, running, head_peak + lent

    def _gradients_to_come(self, load: Load, micro_batch: int) -> tuple[np.ndarray, np.ndarray]:
        """What is not there before a stage's first backward, and during it, as gradients take activations' place."""
        options = self._options
        gradients = options.costs.weights[1, :-1, None] * options.in_graph[:-1]  # [part, option]
        gradients[0] *= not load.lent_head.any()  # A lent head gives the embedding its gradient early.
        activations = (self._saved[:-1] @ load.terms[micro_batch])[:, None] * options.in_graph[:-1]
        activations[0] = 0  # The stage's input is held to the end, as is its output.
        absent = gradients.cumsum(0) - gradients + activations.sum(0) - activations.cumsum(0)  # At each part.
        # The embedding's own backward is counted apart.
        least = np.where(options.in_graph[1:-1] > 0, absent[1:], gradients.sum(0)).min(0)
        return gradients.sum(0), (least - load.terms[micro_batch] @ options.trace.passed).clip(0)

    def _head_bytes(self, load: Load) -> tuple[np.ndarray, np.ndarray]:
        """For each micro-batch, what the head and the loss hold until its backward, and their peak."""
        head, mode, dtype = self._options.head, self._options.mode, self._options.costs.dtype
        tokens, backward = load.most_head_tokens, load.demand.backward
        if head is None:
            return np.zeros_like(tokens), np.zeros_like(tokens)
        is_trained, is_early = head.is_trained and backward, (1 - load.late_head) * backward
        picked = tokens * head.width * dtype.itemsize
        gradient = (tokens > 0) * head.vocab * head.width * dtype.itemsize * is_trained
        if load.demand.has_logits or not head.is_fused:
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
