"""What the engine knows of a call, as facts for the table of rules."""

from dataclasses import replace

import numpy as np
import torch

from shardpipe.compat.modes import active_checkpoint, has_changing_mode
from shardpipe.compat.transforms import active_transform
from shardpipe.compat.vision import PIXELS
from shardpipe.engine.inputs.documents import document_keywords
from shardpipe.engine.inputs.images import Unsplittable, image_keywords
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.interop.adapters import forward_objection
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.observers.intervention import Intervention
from shardpipe.engine.observers.marks import is_by_row, keeps_to_where
from shardpipe.engine.readouts.own_loss import own_loss_reason
from shardpipe.engine.readouts.readout import Needs
from shardpipe.engine.runtime.runtime import Runtime
from shardpipe.partition.facts import Facts, Watching
from shardpipe.partition.model.anatomy import keywords_of


def facts_of_call(runtime: Runtime, rows: Rows, transform: str | None) -> Facts:
    """Those that every kind of model has."""
    call = rows.call
    return Facts(
        state=runtime.state,
        switched_off=[name for name, is_on in vars(runtime.fast_paths).items() if not is_on],
        is_nested=call.is_nested,
        is_rerun=call.is_rerun,
        has_nan=call.has_nan,
        switches_model=call.switches_model,
        transform=transform,
        is_inference=torch.is_inference_mode_enabled(),
        micro_batch_size=call.micro_batch_size,
        sets_micro_batch_size=call.sets_micro_batch_size,
        row_count=rows.count,
    )


def facts_of_language_model(runtime: Runtime, rows: TokenRows, needs: Needs) -> Facts:
    assembly, batch, has_gradients = rows.assembly, rows.batch, torch.is_grad_enabled()
    probes, hooked = assembly.probes, runtime.state.plain_hooked
    return replace(
        facts_of_call(runtime, rows, active_transform() or active_checkpoint()),
        anatomy=assembly.anatomy,
        probes=probes,
        train_mode=assembly.train_mode(runtime.state.training),
        sharing_objection=probes.sharing_objection,
        pack_objection=probes.pack_objection,
        in_place_objection=probes.in_place_objection,
        least_width=probes.least_width,
        adapter_objection=forward_objection(runtime.model),
        has_spanning_hook=bool(hooked)
        and not hooked <= {x for each in runtime.stages.values() for x in each.modules()},
        is_offloaded=bool(assembly.placement.offloaded),
        watching=_watching(runtime, rows),
        own_loss=own_loss_reason(runtime.model, rows),
        backward_is_callers=rows.call.keeps_graph and has_gradients,
        may_lend=needs.may_lend,
        keeps_state=needs.keeps_state,
        generates=rows.call.method == "generate",
        loop_option=rows.call.loop_option,
        spans_processes=runtime.group.spans_processes,
        longest=batch.longest,
        keywords=_model_keywords(rows),
        odd_id=_odd_id(rows),
        is_recorded=needs.every_position or rows.call.stops,
        has_marks=bool(rows.marks),
        has_past=batch.past is not None,
        has_embeds=batch.ids is None,
        embeds_need_gradient=has_gradients and batch.embeds is not None and batch.embeds.requires_grad,
        uses_cache=batch.uses_cache,
        has_custom_mask=batch.has_custom_mask,
        has_holes=batch.has_holes,
        has_documents=batch.has_documents,
        positions_skip=batch.positions_skip,
        has_positions_and_prompt=batch.positions is not None and batch.prompt is not None,
    )


def with_trials(facts: Facts, rows: TokenRows) -> Facts:
    """With what probes find of this call's outputs and images."""
    if isinstance(rows.output_sites, str):
        return replace(facts, trial_objection=rows.output_sites)
    try:
        images = rows.images
    except Unsplittable as objection:
        return replace(facts, trial_objection=str(objection))
    if images is None:
        return facts
    return replace(facts, has_images=True, image_sharing_objection=images.found.sharing_objection)


def _watching(runtime: Runtime, rows: TokenRows) -> Watching:
    anatomy, observers = rows.assembly.anatomy, rows.call.observers
    watched = runtime.state.hooked | {x for each in observers for x in each.modules(runtime.model).values()}
    by_row = [each for each in observers if is_by_row(each, rows.call, torch.is_grad_enabled())]
    anywhere = [each for each in by_row if rows.batch.has_documents or not keeps_to_where(each, rows.assembly)]
    return Watching(
        hooks=bool(runtime.state.plain_hooked),
        captures=bool(captures_in(observers)),
        changes=any(isinstance(each, Intervention) for each in observers),
        gradients=bool(captures_in(anywhere)),
        interventions=any(isinstance(each, Intervention) for each in anywhere),
        parts_rows=len(anywhere) < len(by_row),
        head=not watched.isdisjoint(anatomy.head_module.modules()) or has_changing_mode(),
    )


def _model_keywords(rows: TokenRows) -> dict[str, object]:
    """The call's keywords that only the model's own forward can take."""
    assembly, batch, backbone = rows.assembly, rows.batch, rows.call.backbone
    taken = [*rows.recorded_keywords, *document_keywords(batch)]
    if backbone is None or PIXELS in keywords_of(assembly.anatomy.module(backbone)):
        taken += image_keywords(assembly, batch)
    return {name: value for name, value in batch.keywords.items() if name not in taken}


def _odd_id(rows: TokenRows) -> int | None:
    """Stages embed ids themselves, so one that the model treats specially would act as its embedding does."""
    odd_ids, batch = rows.assembly.odd_ids, rows.batch
    if not len(odd_ids) or batch.ids is None or batch.prompt is not None or PIXELS in batch.keywords:
        return None
    return next(iter(np.intersect1d(batch.ids[batch.real], odd_ids).tolist()), None)
