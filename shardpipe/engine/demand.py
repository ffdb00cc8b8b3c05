"""From a call to its tree, and to what a layout of that tree must do and may do."""

import sys

import numpy as np
import torch

from shardpipe.compat.vision import PIXELS
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.decision import Declines, Watching, may_pad
from shardpipe.engine.inputs.images import PlacedImages
from shardpipe.engine.inputs.rows import Tokens
from shardpipe.engine.readouts.readout import Reader, Readout
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.tree import Forest, grow


def needed_lengths(
    assembly: Assembly, reader: Reader, readout: Readout, watching: Watching, declines: Declines
) -> np.ndarray:
    """[rows]: the positions up to the last that the caller can see."""
    tokens = reader.tokens
    if not may_pad(assembly, tokens.batch):
        return tokens.lengths.clip(1)
    if "trim" in declines:
        return np.full_like(tokens.lengths, tokens.lengths.max())
    if any(watching) or readout.records:
        return tokens.lengths.clip(1)
    last = tokens.kept.max(1) if readout.logits or readout.loss_fn is not None else np.zeros_like(tokens.lengths)
    if reader.predicted is not None:
        last = np.maximum(last, np.where(reader.predicted >= 0, np.arange(reader.predicted.shape[1]), 0).max(1))
    lengths, prompt, at = last.clip(0) + 1, tokens.batch.prompt, tokens.batch.splice.at
    if prompt is not None and prompt.requires_grad and torch.is_grad_enabled() and (lengths <= at).all():
        row = (at - lengths).argmin()  # One of the prompt's tokens runs, so that it gets its gradient of zero.
        lengths[row] = at[row] + 1
    return lengths if tokens.images is None else np.maximum(lengths, tokens.images.least_lengths(tokens.lengths))


def find_forest(
    tokens: Tokens, lengths: np.ndarray, groups: np.ndarray | None, declines: Declines, *, nests: bool = True
) -> Forest:
    keys = tokens.keys(
        prompt="share_prompt" not in declines, prefix="share_prefix" not in declines and len(lengths) > 1
    )
    return grow(keys, lengths, groups, None if tokens.batch.embeds is None else tokens.confirmed, nests=nests)


def find_demand(
    assembly: Assembly, forest: Forest, reader: Reader, readout: Readout, watching: Watching, declines: Declines
) -> Demand:
    batch, embeds, images = reader.tokens.batch, reader.tokens.batch.embeds, reader.tokens.images
    given = embeds if images is None else images.images.tensors[PIXELS]
    backward, pads = torch.is_grad_enabled(), may_pad(assembly, batch)
    is_on_cpu = all(device.type == "cpu" for device in assembly.devices)
    counts, starts = _labels_by_leaf(forest, reader)
    # With labels, a `loss_fn` of groups is taken to read the token losses: the logits of a whole group rarely fit.
    loss_fn_rows = 1 if readout.groups is None or counts else int(np.bincount(readout.groups).max())
    has_most_logits = readout.logits and len(batch.kept) * 2 > batch.shape[1]
    return Demand(
        tree=forest.tree,
        label_counts=counts,
        label_starts=starts,
        has_logits=readout.needs_head and (reader.head.runs_whole or has_most_logits),
        loss_fn_columns=0 if readout.loss_fn is None else len(batch.kept),
        loss_fn_rows=loss_fn_rows,
        has_prompt=batch.prompt is not None and not batch.splice.at.any(),
        backward=backward,
        keeps_graph=backward and readout.loss_gradient is None,
        inputs_need_gradient=any(x is not None and x.requires_grad for x in (batch.prompt, given)) or any(watching),
        input_bytes=given.nbytes if given is not None and given.device != assembly.devices[0] else 0,
        input_gradient_bytes=given.nbytes if given is not None and given.requires_grad and backward else 0,
        tower_bytes=() if images is None else _tower_bytes(assembly, forest, images),
        may_chunk="token_chunks" not in declines,
        may_lend="lend_head" not in declines and reader.head.is_fused,
        may_pad=pads,
        least_width=assembly.probes.least_width,
        pack_limit=0 if "pack" in declines else sys.maxsize,
        round_up_to=assembly.anatomy.padding_limit if pads and not is_on_cpu else 0,
    )


def _tower_bytes(assembly: Assembly, forest: Forest, images: PlacedImages) -> tuple[tuple[int, int, int], ...]:
    weights = (weight for name in assembly.anatomy.towers for weight in assembly.anatomy.module(name).parameters())
    if not images.need_gradient and not (torch.is_grad_enabled() and any(x.requires_grad for x in weights)):
        return ()
    return tuple(dict.fromkeys((int(forest.leaves[x.row]), x.start, x.saved_bytes) for x in images.spans))


def _labels_by_leaf(forest: Forest, reader: Reader) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if reader.predicted is None:
        return (), ()
    is_labelled, leaves = reader.predicted[forest.leaves >= 0] >= 0, forest.leaves[forest.leaves >= 0]
    counts, starts = np.zeros(len(forest.tree), int), np.array(forest.tree.lengths)
    np.add.at(counts, leaves, is_labelled.sum(1))
    np.minimum.at(starts, leaves, np.where(is_labelled.any(1), is_labelled.argmax(1), is_labelled.shape[1]))
    return tuple(np.minimum(counts, np.array(forest.tree.lengths) - starts).tolist()), tuple(starts.tolist())
