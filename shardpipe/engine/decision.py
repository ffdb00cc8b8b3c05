"""Which fast paths a call may not take, and why. Every such rule is here.

Two tokens are one node of the tree only if all that decides their values is the same, and so is all that the caller
can read from them or send back through them.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Options
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.rows import Tokens
from shardpipe.engine.readouts.readout import Readout
from shardpipe.partition.probing.probes import Randomness

Declines = dict[str, str]  # The reason, by the name of the field of `FastPaths`.
SWITCHED_OFF, SIZE_GIVEN = "it is switched off", "`micro_batch_size` is set"
HAS_IMAGES = "the call has images"


class Watching(NamedTuple):
    """What looks into the model during a call."""

    hooks: bool = False  # Plain ones, which see each micro-batch as it is.
    captures: bool = False
    gradients: bool = False  # A capture of gradients, in a call that has them.
    interventions: bool = False
    head: bool = False  # Any of these on the head, or a mode that may change its operations.


def find_declines(
    assembly: Assembly,
    tokens: Tokens,
    options: Options,
    readout: Readout,
    watching: Watching,
    randomness: Randomness,
    paths: FastPaths,
) -> Declines:
    declines = {name: SWITCHED_OFF for name, is_on in vars(paths).items() if not is_on}
    for names, reason in _rules(assembly, tokens, options, readout, watching, randomness):
        declines = dict.fromkeys(names.split(), reason) | declines
    return {name: declines[name] for name in vars(paths) if name in declines}


def padding_objection(assembly: Assembly, batch: Batch) -> str | None:
    probes, longest = assembly.probes, batch.longest
    if not probes.may_pad:
        return "this model's results change with padding"
    if longest + probes.least_width - 1 > (assembly.anatomy.rope_limit or sys.maxsize):
        return "a row is so long that its rotary tables depend on its length"
    if longest > probes.pick_limit:
        return (
            f"a row has more than the {probes.pick_limit} tokens that sparse attention picks, and which it picks among "
            "equals depends on the row's length"
        )
    return None


def may_pad(assembly: Assembly, batch: Batch) -> bool:
    return padding_objection(assembly, batch) is None


def _rules(
    assembly: Assembly, tokens: Tokens, options: Options, readout: Readout, watching: Watching, randomness: Randomness
) -> Iterator[tuple[str, str]]:
    """The fast paths that each fact rules out. The first reason for each is the one that is told."""
    batch, probes, has_gradients = tokens.batch, assembly.probes, torch.is_grad_enabled()
    through_the_past = "share_prompt share_prefix token_chunks"
    if objection := padding_objection(assembly, batch):
        yield f"trim pack {through_the_past}", objection
    if probes.sharing_objection is not None:
        yield f"pack {through_the_past}", f"this model cannot share it: {probes.sharing_objection}"
    if probes.pack_objection is not None:
        yield "pack", probes.pack_objection
    if tokens.images is not None:
        yield "pack token_chunks replay", HAS_IMAGES
        if objection := tokens.images.found.sharing_objection:
            yield through_the_past, f"with images, this model cannot share it: {objection}"
    if randomness.dropout:
        yield f"{through_the_past} replay", "dropout is active, which gives each row its own masks"
    if not randomness.fits_packs:
        yield "pack", "a dropout mask of this model cannot be told apart by token"
    if watching.hooks:
        yield "share_prefix pack token_chunks replay", "a plain hook must see whole rows"
    if watching.interventions:
        yield "share_prefix token_chunks", "`intervene` must be given whole rows, and may change each differently"
    if watching.gradients:
        yield "share_prefix", "`capture(grad=True)` needs each row's own gradient"
    if watching.captures or watching.interventions:
        yield "replay", "modules are captured or changed"
    embeds_need_gradient = has_gradients and batch.embeds is not None and batch.embeds.requires_grad
    if embeds_need_gradient:
        yield "share_prefix", "`inputs_embeds` need a gradient for each row"
    has_row_gradients = embeds_need_gradient or watching.gradients or (has_gradients and watching.interventions)
    if has_row_gradients and options.returns_output:
        yield "pack", "a NaN in your backward could spread from one row's gradient to the others in its pack"
    if options.is_repeat:
        yield "pack", "a row is not finite"
    if options.micro_batch_size is not None:
        yield "pack token_chunks lend_head", SIZE_GIVEN
    if assembly.placement.visiting:
        yield "replay lend_head", "blocks are offloaded"
    if not probes.may_replay:
        yield "replay", "this model's code does more than chain its blocks"
    if watching.head:
        yield "fused_head lend_head", "the head is watched, or a torch mode may change it"
    if probes.head_form is None:
        yield "fused_head lend_head", "the head is not a plain linear layer"
    if not assembly.anatomy.is_head_the_embedding:
        yield "lend_head", "the head is not tied to the embedding"
    if readout.logits or readout.loss_fn is not None or (has_gradients and readout.loss_gradient is None):
        yield "lend_head", "the last stage must keep the head's results"
