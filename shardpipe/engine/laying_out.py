"""From a language model's rows to their tree, and from the tree to micro-batches."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from shardpipe.compat.vision import PIXELS
from shardpipe.engine.inputs.images import PlacedImages
from shardpipe.engine.inputs.keys import confirmed_forks, marked, token_keys
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.observers.intervention import Intervention
from shardpipe.engine.observers.marks import is_by_row
from shardpipe.engine.readouts.head import head_runs_whole
from shardpipe.engine.readouts.readout import Needs
from shardpipe.partition.decision import Decision, decide
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Forest, Tree, grow
from shardpipe.partition.planning.sizing import Sizer
from shardpipe.partition.rules import PADDING

_LEAST_PROBED_KEYS = 16
_MOST_THAWED = 0.1  # The share of a call's packed tokens that may run a backward without need.


def grow_tree(rows: TokenRows, needs: Needs, decision: Decision) -> Forest:
    lengths = _needed_lengths(rows, needs, decision)
    prompt, prefix = decision.allows("share_prompt"), decision.allows("share_prefix")
    nests = decision.allows(PADDING) and not rows.call.has_nan
    return tree_of(rows, lengths, _groups(rows, decision), prompt=prompt, prefix=prefix, nests=nests)


def tree_of(
    rows: TokenRows, lengths: np.ndarray, groups: np.ndarray | None, *, prompt: bool, prefix: bool, nests: bool = True
) -> Forest:
    """In which rows share the soft `prompt`, or any `prefix`, or neither."""
    keys = token_keys(rows, prompt=prompt, prefix=prefix and len(lengths) > 1)
    return grow(marked(keys, rows.marks), lengths, groups, partial(confirmed_forks, rows), nests=nests)


def lay_out(
    sizer: Sizer, rows: TokenRows, needs: Needs, tree: Forest, decision: Decision, *, recompute: bool
) -> tuple[Layout, Decision]:
    """Packs are probed only once they are chosen, and at about their size, which may rule them out after all."""
    demand, failed = _demand(rows, needs, tree, decision), None
    while True:
        layout = sizer.layout(demand, micro_batch_size=rows.call.micro_batch_size, recompute=recompute)
        keys = max((demand.past + each.keys for each in layout.micro_batches if each.is_pack), default=0)
        if not keys:
            return layout, decision if failed is None else decide(replace(decision.facts, failed_pack=failed))
        size = max(1 << (keys - 1).bit_length(), _LEAST_PROBED_KEYS)
        if rows.assembly.probes.may_pack(size):
            return layout, decision
        demand, failed = (
            replace(demand, pack_limit=max(size // 2 - demand.past, 0) if size > _LEAST_PROBED_KEYS else 0),
            size,
        )


def _groups(rows: TokenRows, decision: Decision) -> np.ndarray | None:
    """Rows that are read together, as are the documents of a packed row that a `loss_fn` or a capture is given."""
    if rows.groups is not None:
        return rows.groups[rows.owners]
    is_read_whole = rows.call.loss_fn is not None or decision.facts.watching.captures
    return rows.owners if rows.batch.has_documents and is_read_whole else None


def _needed_lengths(rows: TokenRows, needs: Needs, decision: Decision) -> np.ndarray:
    """[rows]: the positions up to the last that the caller can see."""
    if not decision.allows(PADDING):
        return rows.lengths.clip(1)
    if not decision.allows("trim"):
        return np.full_like(rows.lengths, rows.lengths.max())
    if any(decision.facts.watching) or needs.every_position:
        return rows.lengths.clip(1)
    lengths, counts = np.ones_like(rows.lengths), np.arange(1, rows.lengths.max() + 1)
    for places in (each for each in (needs.logits, needs.losses) if each is not None):
        lengths = np.maximum(lengths, np.where(places >= 0, counts, 0).max(1))
    prompt, at = rows.batch.prompt, rows.batch.splice.at + rows.batch.splice.lead
    if prompt is not None and prompt.requires_grad and torch.is_grad_enabled() and (lengths <= at).all():
        row = (at - lengths).argmin()  # One of the prompt's tokens runs, so that it gets its gradient of zero.
        lengths[row] = min(at[row] + 1, rows.lengths[row])
    return lengths if rows.images is None else np.maximum(lengths, rows.images.least_lengths(rows.lengths))


def _demand(rows: TokenRows, needs: Needs, tree: Forest, decision: Decision) -> Demand:
    assembly, batch, images = rows.assembly, rows.batch, rows.images
    given = batch.embeds if images is None else images.images.tensors[PIXELS]
    backward, pads = torch.is_grad_enabled(), decision.allows(PADDING)
    is_on_cpu = all(device.type == "cpu" for device in assembly.devices)
    counts, starts = _labels_by_leaf(tree, needs)
    # With labels, a `loss_fn` of groups is taken to read the token losses: the logits of a whole group rarely fit.
    loss_fn_rows = 1 if rows.groups is None or counts else int(np.bincount(rows.groups).max())
    kept = 0 if needs.logits is None or needs.loss_fn_columns else (needs.logits >= 0).sum()
    needs_gradient = any(x is not None and x.requires_grad for x in (batch.prompt, given))
    needs_gradient |= batch.past is not None and batch.past.needs_gradient
    frozen = _frozen_starts(rows, tree) if backward and decision.allows("skip_backward") else ()
    return Demand(
        tree=tree.tree,
        label_counts=counts,
        label_starts=starts,
        has_logits=needs.head and (head_runs_whole(assembly, decision) or bool(2 * kept > batch.counts.sum())),
        loss_fn_columns=needs.loss_fn_columns,
        loss_fn_rows=loss_fn_rows,
        has_prompt=batch.splice.length > batch.splice.lead and not batch.splice.at.any(),
        backward=backward,
        keeps_graph=backward and rows.call.keeps_graph,
        inputs_need_gradient=needs_gradient or any(decision.facts.watching),
        input_bytes=given.nbytes if given is not None and given.device != assembly.devices[0] else 0,
        input_gradient_bytes=given.nbytes if given is not None and given.requires_grad and backward else 0,
        tower_bytes=() if images is None else _tower_bytes(rows, tree, images),
        past=batch.past_length,
        frozen=frozen,
        may_chunk=decision.allows("token_chunks"),
        whole_lines=decision.facts.watching.parts_rows and decision.facts.watching.changes,
        in_place=decision.allows("in_place"),
        may_lend=decision.allows("lend_head") and decision.allows("fused_head"),
        may_pad=pads,
        least_width=assembly.probes.least_width,
        pack_limit=sys.maxsize if decision.allows("pack") and not _packs_would_thaw(tree.tree, frozen) else 0,
        round_up_to=assembly.anatomy.padding_limit - batch.past_length if pads and not is_on_cpu else 0,
    )


def _frozen_starts(rows: TokenRows, tree: Forest) -> tuple[int, ...]:
    """For each leaf, the positions before the first that a trained prompt or an observer gives a gradient."""
    batch, weights = rows.batch, rows.assembly.anatomy.model.parameters()
    if not rows.call.observers and not batch.splice.at.any():
        return ()
    is_all_trained = batch.embeds is not None and batch.embeds.requires_grad
    if (
        is_all_trained
        or (batch.past is not None and batch.past.needs_gradient)
        or any(x.requires_grad for x in weights)
    ):
        return ()
    is_trained = (rows.sources < -batch.splice.lead) & (batch.prompt is not None and batch.prompt.requires_grad)
    for each in rows.call.observers:
        if isinstance(each, Intervention) or is_by_row(each, rows.call, has_gradients=True):
            is_trained |= rows.columns >= 0 if each.where is None else rows.selected(each.where)
    starts = np.where(is_trained.any(1), is_trained.argmax(1), tree.lengths.max())
    starts = starts[tree.longest_rows(np.arange(len(tree.tree)))]
    return tuple(starts.tolist()) if is_trained.any() and starts.any() else ()


def _packs_would_thaw(tree: Tree, frozen: tuple[int, ...]) -> bool:
    """A pack's backward covers all its tokens, and only a start that all rows have is kept out of packs."""
    if not frozen:
        return False
    own = np.minimum(frozen, tree.lengths) - np.maximum(tree.forks, min(tree.forks[1:], default=0))
    return bool(own.clip(0).sum() > _MOST_THAWED * (tree.tokens - min(tree.forks[1:], default=0)))


def _tower_bytes(rows: TokenRows, tree: Forest, images: PlacedImages) -> tuple[tuple[int, int, int], ...]:
    anatomy = rows.assembly.anatomy
    weights = (weight for name in anatomy.towers for weight in anatomy.module(name).parameters())
    if not images.need_gradient and not (torch.is_grad_enabled() and any(x.requires_grad for x in weights)):
        return ()
    return tuple(dict.fromkeys((int(tree.leaves[x.row]), x.start, x.saved_bytes) for x in images.spans))


def _labels_by_leaf(tree: Forest, needs: Needs) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if needs.losses is None:
        return (), ()
    is_labelled, leaves = needs.losses[tree.leaves >= 0] >= 0, tree.leaves[tree.leaves >= 0]
    counts, starts = np.zeros(len(tree.tree), int), np.array(tree.tree.lengths)
    np.add.at(counts, leaves, is_labelled.sum(1))
    np.minimum.at(starts, leaves, np.where(is_labelled.any(1), is_labelled.argmax(1), is_labelled.shape[1]))
    return tuple(np.minimum(counts, np.array(tree.tree.lengths) - starts).tolist()), tuple(starts.tolist())
