"""What is known of a model and a call, for the table of rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.state import ModelState
from shardpipe.partition.probing.probes import Probes
from shardpipe.partition.probing.train_mode import TrainMode


class Watching(NamedTuple):
    """What looks into the model during a call."""

    hooks: bool = False  # Plain ones, which see each micro-batch as it is.
    captures: bool = False
    changes: bool = False  # Any intervention.
    # These two may make each row differ, at any token.
    gradients: bool = False  # A capture of gradients, in a call that has them.
    interventions: bool = False
    parts_rows: bool = False  # One of those two kinds that keeps to its `where`.
    head: bool = False  # Any of these on the head, or a mode that may change its operations.


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a model and a call. None means unknown: a plan has no probes, and a config has no call."""

    # The model. Hand-built stages have only a `state`.
    anatomy: Anatomy | None = None
    probes: Probes | None = None
    state: ModelState | None = None
    train_mode: TrainMode | None = None
    sharing_objection: str | None = None  # These four are from the probes, or in a plan from a trace.
    pack_objection: str | None = None
    in_place_objection: str | None = None
    least_width: int = 1
    adapter_objection: str | None = None
    has_spanning_hook: bool | None = None
    is_offloaded: bool | None = None
    first_stage_lacks_head: bool | None = None  # Across ranks, where it may have been replaced on one.
    # The call.
    switched_off: Collection[str] = ()
    is_nested: bool | None = None
    is_rerun: bool | None = None
    has_nan: bool | None = None  # These two were found by an earlier attempt at this call.
    switches_model: bool | None = None
    transform: str | None = None  # An active one, such as `vmap`.
    is_inference: bool | None = None
    micro_batch_size: int | None = None
    sets_micro_batch_size: bool | None = None  # The call does, and not only the model's attribute.
    watching: Watching = field(default_factory=Watching)
    own_loss: str | None = None  # Why the loss must come from the model's forward.
    backward_is_callers: bool | None = None  # It is `model(...)`, with gradients enabled.
    may_lend: bool | None = None  # Its readout can run on the first stage.
    keeps_state: bool | None = None  # Later tokens will go on from each row's last one, as in `generate`.
    is_recorded: bool | None = None  # Its hidden states are collected, or a capture stops it.
    generates: bool | None = None
    loop_option: str | None = None  # An option of `generate` that needs the model's own forward and cache.
    spans_processes: bool | None = None
    # The rows.
    row_count: int | None = None
    longest: int | None = None  # One more than the last position.
    keywords: Mapping[str, object] = field(default_factory=dict)  # For the model, other than those that stages take.
    odd_id: int | None = None
    has_marks: bool | None = None  # An observer's `where` makes them differ.
    has_past: bool | None = None
    has_embeds: bool | None = None
    embeds_need_gradient: bool | None = None
    uses_cache: bool | None = None
    has_custom_mask: bool | None = None
    has_holes: bool | None = None
    has_documents: bool | None = None
    positions_skip: bool | None = None
    has_positions_and_prompt: bool | None = None
    # From trials, which are made only for a call that no other rule sends to the direct path.
    trial_objection: str | None = None
    has_images: bool | None = None
    image_sharing_objection: str | None = None
    failed_pack: int | None = None  # Its size in tokens.
