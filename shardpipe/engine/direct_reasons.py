"""Why a call cannot be pipelined, and must take the direct path. Every such rule is here."""

from collections.abc import Mapping

import numpy as np
from torch import nn

from shardpipe.compat.calls import has_forward_hooks
from shardpipe.compat.modes import active_checkpoint
from shardpipe.compat.transforms import active_transform
from shardpipe.compat.vision import PIXELS
from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Options
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.images import image_keywords
from shardpipe.engine.interop.adapters import adapter_loss_objection, forward_objection
from shardpipe.partition.model.anatomy import keywords_of
from shardpipe.partition.model.state import ModelState
from shardpipe.partition.probing.probes import Randomness


def own_loss_reason(model: nn.Module, assembly: Assembly, batch: Batch, options: Options) -> str | None:
    """Why this call's loss must come from the model's forward."""
    if batch.labels is None or options.loss_fn is not None:
        return None
    if has_forward_hooks(model) or has_forward_hooks(assembly.anatomy.model):
        return "the whole model, which spans the stages, has a hook that may change it"
    return assembly.loss_objection or adapter_loss_objection(model)


def direct_reason(
    model: nn.Module,
    assembly: Assembly,
    state: ModelState,
    stages: Mapping[int, nn.Module],
    batch: Batch,
    options: Options,
    randomness: Randomness,
) -> str | None:
    base = assembly.anatomy.model
    if objection := assembly.probes.stage_objection or forward_objection(model):
        return f"{type(base).__name__} cannot run as stages: {objection}"
    if base.training and assembly.probes.training_objection:
        return assembly.probes.training_objection
    if transform := active_transform() or active_checkpoint():
        return f"{transform} is active, which holds only in the caller's thread"
    if objection := own_loss_reason(model, assembly, batch, options):
        return (
            f"only the model's forward gives its `loss`: {objection}. The losses by row and "
            "token are still plain cross-entropies; a `loss_fn` replaces both and keeps the overlap"
        )
    if len(assembly.odd_ids) and batch.ids is not None and batch.prompt is None and PIXELS not in batch.keywords:
        for odd in np.intersect1d(batch.ids[batch.real], assembly.odd_ids):
            return f"a row holds the id {odd} outside its padding, and this model treats that id specially"
    if assembly.probes.wiring.needs_ids and batch.ids is None:
        return "this model needs each token's id, and is given `inputs_embeds`"
    if state.has_row_hooks:
        return "PEFT chooses an adapter for each row"
    if randomness.other:
        return "the model draws random numbers other than dropout masks in train mode"
    if state.row_statistic:
        return f"{state.row_statistic} must get each row alone"
    if state.library_hook:
        return f"a module has the hook `{state.library_hook}`, which is not known to treat each token alone"
    hooked = state.plain_hooked
    if hooked and not options.sets_micro_batch_size:
        return (
            "a module has a plain hook, which must see the whole batch at once; use `capture` or `intervene`, "
            "or pass `micro_batch_size` to the call to let hooks fire for each micro-batch"
        )
    if hooked and not hooked <= {module for stage in stages.values() for module in stage.modules()}:
        return "a module that spans the stages has a hook"
    if batch.uses_cache:
        return "a cache is used"
    takes_images = options.backbone is None or PIXELS in keywords_of(assembly.anatomy.module(options.backbone))
    return batch.irregularity([*image_keywords(assembly, batch) * takes_images, *recorded_keywords(batch, options)])


def recorded_keywords(batch: Batch, options: Options) -> dict[str, object]:
    """Those that ask for outputs which stages can collect. The model makes a loss of its routers' logits."""
    names = ["output_hidden_states"] * options.returns_output + ["output_router_logits"] * bool(options.backbone)
    return {name: batch.keywords[name] for name in names if name in batch.keywords}
