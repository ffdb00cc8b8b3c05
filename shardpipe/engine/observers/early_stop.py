"""`capture(stop=True)`: where the call can end, and the calls that cannot."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Options
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.runtime.frames import Frame, Stop, Stopped
from shardpipe.partition.model.anatomy import EXTRA_OUTPUTS
from shardpipe.partition.model.placement import VirtualStage
from shardpipe.partition.model.sites import Site


def whole_model_for(batch: Batch, options: Options) -> str | None:
    if batch.labels is not None or not options.returns_output:
        return "a loss"
    if batch.uses_cache:
        return "a cache"
    return next((f"`{name}`" for name in EXTRA_OUTPUTS if batch.keywords.get(name, False) is not False), None)


def find_stop(assembly: Assembly, captured: Sequence[Site]) -> Stop | None:
    """None if the whole model is needed."""
    anatomy, moments = assembly.anatomy, assembly.probes.structure.token_shaped
    site = max(captured, key=lambda site: moments[site].order)
    if anatomy.head is None or f"{site.module}.".startswith(f"{anatomy.head}."):
        return None
    blocks = moments[site].blocks if assembly.probes.stage_objection is None else len(anatomy.blocks)
    return Stop(blocks, (*anatomy.blocks, anatomy.head)[blocks], site if moments[site].is_only else None)


def virtual_stages_until(assembly: Assembly, stop: Stop | None) -> Sequence[VirtualStage]:
    virtual_stages = assembly.placement.virtual_stages
    return (
        virtual_stages
        if stop is None
        else [virtual_stage for virtual_stage in virtual_stages if virtual_stage.blocks.start < max(stop.blocks, 1)]
    )


def end_forward(frame: Frame, site: Site, x: object) -> None:
    """The hook at `Stop.after`. torch's checkpoint cannot be left by an exception."""
    if frame.stop is not None and frame.stop.after == site and not (frame.call.recompute and torch.is_grad_enabled()):
        assert isinstance(x, Tensor)
        raise Stopped(x)


def idle_stages_advice(assembly: Assembly, stop: Stop) -> str | None:
    """Stages on the CPU need none, since they pass their cores on."""
    busy = {assembly.devices[virtual_stage.stage] for virtual_stage in virtual_stages_until(assembly, stop)}
    idle = sorted(str(device) for device in set(assembly.devices) - busy if device.type != "cpu")
    if not idle or stop.blocks <= len(busy):
        return None
    return (
        f"{', '.join(idle)} will have no work, because `capture` stops in block {stop.blocks - 1}: give `stages` "
        f"that spread blocks 0 to {stop.blocks - 1} over the devices, and name the devices again for the later blocks."
    )
