"""The one table of rules that decide the fast paths: for the engine, the planner and the manual.

Two tokens are one node of the tree only if all that decides their values is the same, and so is all that the caller
can read from them or send back through them. Most rules follow from that.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

from shardpipe.partition.facts import Facts

# What a rule can rule out, beside the fields of `FastPaths`.
PIPELINE = "pipeline"  # The call takes the direct path.
PADDING = "padding"  # Only rows of equal length run together.
SHARING = "share_prompt share_prefix token_chunks skip_backward"  # All of these go on from a stage cache.

SWITCHED_OFF, SIZE_GIVEN, HAS_IMAGES = "it is switched off", "`micro_batch_size` is set", "the call has images"


class Rule(NamedTuple):
    rules_out: str  # Names, with spaces between them.
    holds: Callable[[Facts], object]  # Something true if the rule applies, and None if that is unknown.
    reason: str  # Follows "because" in a warning. What `holds` gave takes the place of `{}`.
    when: str = ""  # For the manual, where the reason will not do. Rules with the same words share a row there.
    remedy: str = ""  # For the manual.


def _cannot_run_as_stages(f: Facts) -> str | None:
    objection = (f.probes and f.probes.stage_objection) or f.adapter_objection
    return f"{type(f.anatomy.model).__name__} cannot run as stages: {objection}" if f.anatomy and objection else None


def row_statistic(f: Facts) -> str | None:
    """What makes a row's result depend on other rows or on its padding, in a language model."""
    if f.anatomy is None or f.state is None:
        return None
    return f.state.row_statistic or ("the model in train mode" if f.train_mode and f.train_mode.mixes_rows else None)


def _changes_rotary_tables(f: Facts) -> bool | None:
    if f.anatomy is None or f.longest is None:
        return None
    return f.longest + f.least_width - 1 > (f.anatomy.rope_limit or sys.maxsize)


def _has_gradients_by_row(f: Facts) -> bool:
    return any((f.embeds_need_gradient, f.watching.gradients, f.watching.interventions, f.watching.parts_rows))


def _is_plain_chain(f: Facts) -> bool:
    return f.probes is None or (f.probes.may_replay and not any(f.probes.wiring.carried.values()))


_NO_PADDING = f"{PADDING} trim pack {SHARING}"
_INNER_CALL = "The call uses a cache, or is made inside another. There is no warning"
_NO_PACKS = "The model fails in a pack, keeps a recurrent state, or has attention other than `sdpa` or `eager`"
_ODD_MASK, _PAD_AT_ENDS = "The attention mask has holes, or is not 2-D", "Put each row's padding at its ends"
_ODD_POSITIONS = "`position_ids` skip, or differ from the default beside a prompt"
_LONG_ROW = "A row is so long that `dynamic` or `longrope` rotary tables change, or that sparse attention drops tokens"
_HEAD = "The head is not tied to the embedding, or the call returns logits or a graph, or has a `loss_fn`"
_CAPTURE = "`capture` or `intervene`"

# Each fast path is declined for the first reason that holds.
RULES = (
    Rule(PIPELINE, lambda f: f.is_nested, "it is made inside another call", _INNER_CALL),
    Rule(PIPELINE, lambda f: f.is_rerun, "the call runs again", _INNER_CALL),
    Rule(
        PIPELINE,
        lambda f: f.loop_option,
        "{} needs the model's own forward",
        "`generate` is given [an option that needs the model's own forward](generating.md#the-direct-path)",
    ),
    Rule(PIPELINE, _cannot_run_as_stages, "{}", "The architecture or its adapter cannot run as stages"),
    Rule(
        PIPELINE,
        lambda f: f.probes and f.anatomy and f.anatomy.model.training and f.probes.training_objection,
        "{}",
        "A forward of your own gives other logits in train mode",
    ),
    Rule(
        PIPELINE,
        lambda f: f.transform,
        "{} is active, which holds only in the caller's thread",
        "A `torch.func` transform, forward-mode AD or non-reentrant `checkpoint` is around the call",
        "`torch.autograd.grad`, or `recompute=True`",
    ),
    Rule(
        PIPELINE,
        lambda f: f.own_loss,
        "only the model's forward gives its `loss`: {}. The losses by row and token are still plain cross-entropies; "
        "a `loss_fn` replaces both and keeps the overlap",
        "The call has labels, and the model a loss of its own",
        "Pass a `loss_fn`",
    ),
    Rule(
        PIPELINE,
        lambda f: f.odd_id is not None and str(f.odd_id),
        "a row holds the id {} outside its padding, and this model treats that id specially",
        "A row holds an id that the model treats specially, as RoBERTa does its pad id",
        "Mask that id",
    ),
    Rule(
        PIPELINE,
        lambda f: f.has_embeds and f.probes and f.probes.wiring.needs_ids,
        "this model needs each token's id, and is given `inputs_embeds`",
        remedy="Pass `input_ids` and a soft prompt",
    ),
    Rule(
        PIPELINE,
        lambda f: f.state and f.state.has_row_hooks,
        "PEFT chooses an adapter for each row",
        remedy="Make a call for each adapter",
    ),
    Rule(
        PIPELINE,
        lambda f: f.train_mode and f.train_mode.draws_more,
        "the model draws random numbers other than dropout masks in train mode",
        remedy="`model.eval()`, or set LayerDrop and the router's jitter to 0",
    ),
    Rule(
        PIPELINE,
        row_statistic,
        "{} must get each row alone",
        "A module takes a statistic over tokens, as batch norm in train mode does. Each row runs alone",
    ),
    Rule(
        PIPELINE,
        lambda f: f.train_mode and f.train_mode.writes_buffers,
        "each forward in train mode changes the model's buffers, as spectral norm does",
    ),
    Rule(
        PIPELINE,
        lambda f: (
            not (f.anatomy or f.sets_micro_batch_size) and f.state and (f.state.row_statistic or f.state.stateful)
        ),
        "{} must see the whole batch at once",
        "Hand-built stages have batch norm that takes statistics, or spectral norm in train mode",
        "Pass `micro_batch_size` to the call",
    ),
    Rule(
        PIPELINE,
        lambda f: f.state and f.state.library_hook,
        "a module has the hook `{}`, which is not known to treat each token alone",
        "A library's hook, such as NEFTune's, is not known to treat each token alone",
    ),
    Rule(
        PIPELINE,
        lambda f: not f.sets_micro_batch_size and f.state and f.state.plain_hooked,
        "a module has a plain hook, which must see the whole batch at once; use `capture` or `intervene`, "
        "or pass `micro_batch_size` to the call to let hooks fire for each micro-batch",
        "A module has a plain hook",
        f"{_CAPTURE}, or pass `micro_batch_size` to the call",
    ),
    Rule(PIPELINE, lambda f: f.has_spanning_hook, "a module that spans the stages has a hook", remedy="Hook a block"),
    Rule(PIPELINE, lambda f: f.uses_cache, "a cache is used", _INNER_CALL),
    Rule(PIPELINE, lambda f: f.has_custom_mask, "the attention mask is not [rows, tokens]", _ODD_MASK, _PAD_AT_ENDS),
    Rule(PIPELINE, lambda f: f.has_holes, "the attention mask has holes", _ODD_MASK, _PAD_AT_ENDS),
    Rule(PIPELINE, lambda f: f.positions_skip, "`position_ids` skip", _ODD_POSITIONS),
    Rule(
        PIPELINE,
        lambda f: f.has_positions_and_prompt,
        "`position_ids` are given together with a prompt",
        _ODD_POSITIONS,
    ),
    Rule(
        PIPELINE,
        lambda f: f.has_documents and f.watching.interventions,
        "`intervene` must be given packed rows whole",
        remedy="Give each document a row",
    ),
    Rule(
        PIPELINE,
        lambda f: next(iter(f.keywords), None),
        "`{}` is set",
        "The call or the config sets a keyword such as `output_attentions`. Stages collect `output_hidden_states` for "
        "`model(...)` and a backbone, and `output_router_logits` for a backbone",
    ),
    Rule(PIPELINE, lambda f: f.trial_objection, "{}", "The call's images or hidden states fail their probe"),
    Rule(
        _NO_PADDING,
        lambda f: f.probes and not f.probes.may_pad,
        "this model's results change with padding",
        remedy="Batch rows of equal length",
    ),
    Rule(
        _NO_PADDING, _changes_rotary_tables, "a row is so long that its rotary tables depend on its length", _LONG_ROW
    ),
    Rule(
        _NO_PADDING,
        lambda f: f.probes and f.longest and f.longest > (limit := f.probes.pick_limit) and str(limit),
        "a row has more than the {} tokens that sparse attention picks, and which it picks among equals depends on "
        "the row's length",
        _LONG_ROW,
    ),
    Rule(
        f"pack {SHARING}",
        lambda f: f.sharing_objection,
        "this model cannot share it: {}",
        "The model cannot go on from the state of earlier tokens, as Mamba-1 cannot",
    ),
    Rule(
        PADDING,
        lambda f: f.keeps_state and f.probes and not all(each.is_by_token for each in f.probes.held),
        "`generate` needs the recurrent state at each row's last token",
    ),
    Rule(
        "tree_cache",
        lambda f: f.generates and f.probes and f.probes.decoding.objection,
        "this model cannot generate on the tree: {}",
        "The model cannot go on from earlier tokens one at a time, or its `generate` adds inputs of its own",
    ),
    Rule(
        "tree_cache",
        lambda f: f.generates and f.train_mode and f.train_mode.dropout and not f.spans_processes,
        "dropout is active in `generate`",
        remedy="`model.eval()`",
    ),
    Rule("pack", lambda f: f.pack_objection, "{}", _NO_PACKS),
    Rule("pack", lambda f: f.failed_pack, "this model gives other logits in a pack of {} tokens", _NO_PACKS),
    Rule(
        "in_place",
        lambda f: f.in_place_objection,
        "{}",
        "Attention is not `sdpa`, has latent keys, or has no flash kernel, as in fp32 on CUDA",
    ),
    Rule("in_place", lambda f: f.state and f.state.has_compiled, "a module is compiled"),
    Rule("pack token_chunks skip_backward in_place replay", lambda f: f.has_images, HAS_IMAGES),
    Rule(
        SHARING,
        lambda f: f.image_sharing_objection,
        "with images, this model cannot share it: {}",
        "The model cannot go on from a prefix that holds an image",
    ),
    Rule(
        f"{SHARING} in_place replay",
        lambda f: f.train_mode and f.train_mode.dropout,
        "dropout is active, which gives each row its own masks",
        remedy="`model.eval()`, or rates of 0, `lora_dropout` included",
    ),
    Rule(
        "pack",
        lambda f: f.train_mode and (not f.train_mode.fits_packs or (f.train_mode.dropout and f.has_past)),
        "a dropout mask of this model cannot be told apart by token",
    ),
    Rule(
        "share_prefix pack token_chunks skip_backward in_place replay",
        lambda f: f.watching.hooks,
        "a plain hook must see whole rows",
        "A module has a plain hook, and the call passes `micro_batch_size`",
        _CAPTURE,
    ),
    Rule(
        "share_prefix token_chunks skip_backward",
        lambda f: f.watching.interventions,
        "`intervene` must be given whole rows, and may change each differently",
        "`intervene` has neither `where` nor `by_row=False`, or `where` is at the head or a module that runs twice",
        "Pass one of them",
    ),
    Rule(
        "share_prefix",
        lambda f: f.watching.gradients,
        "`capture(grad=True)` needs each row's own gradient",
        remedy="Pass `where`",
    ),
    Rule(
        "share_blocks",
        lambda f: f.has_marks and not _is_plain_chain(f),
        "this model's code does more than chain its blocks",
    ),
    Rule(
        "share_blocks",
        lambda f: f.has_marks and (f.has_images or f.is_recorded or f.keeps_state),
        "the call has images, collects hidden states, stops early or is `generate`",
    ),
    Rule(
        "replay",
        lambda f: f.watching.captures or f.watching.changes,
        "modules are captured or changed",
        "Modules are captured or changed. Tokens after a row's last label are then computed too",
    ),
    Rule(
        "share_prefix",
        lambda f: f.embeds_need_gradient,
        "`inputs_embeds` need a gradient for each row",
        remedy="Pass the common part as `prompt_embeds`",
    ),
    Rule(
        "pack",
        lambda f: f.backward_is_callers and _has_gradients_by_row(f),
        "a NaN in your backward could spread from one row's gradient to the others in its pack",
        "`model(...)` gives gradients by row: to `inputs_embeds`, a capture or an intervention",
        "`forward_backward`",
    ),
    Rule("pack", lambda f: f.has_nan, "a row is not finite"),
    Rule(
        "overlap",
        lambda f: f.switches_model,
        "a function switches the model's mode or adapter during the call",
        remedy="Compute that part before the call",
    ),
    Rule("pack token_chunks lend_head", lambda f: f.micro_batch_size, SIZE_GIVEN),
    Rule("replay lend_head", lambda f: f.is_offloaded, "blocks are offloaded"),
    Rule("replay", lambda f: f.probes and not f.probes.may_replay, "this model's code does more than chain its blocks"),
    Rule("replay", lambda f: f.state and f.state.hooked, "a module has a hook"),
    Rule("replay", lambda f: f.is_inference, "tensors keep no count of their changes in `inference_mode`"),
    Rule("fused_head lend_head", lambda f: f.watching.head, "the head is watched, or a torch mode may change it"),
    Rule(
        "fused_head lend_head",
        lambda f: f.probes and f.probes.head_form is None,
        "the head is not a plain linear layer",
        "The head is more than a linear layer with a fixed scale or soft-cap",
    ),
    Rule(
        "lend_head",
        lambda f: f.anatomy and not f.anatomy.is_head_the_embedding,
        "the head is not tied to the embedding",
        _HEAD,
    ),
    Rule("lend_head", lambda f: f.may_lend is False, "the last stage must keep the head's results", _HEAD),
    Rule("lend_head", lambda f: f.first_stage_lacks_head, "the first stage does not hold the head", _HEAD),
)
