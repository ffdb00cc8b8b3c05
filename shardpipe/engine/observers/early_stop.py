"""`capture(stop=True)`: where the call can end, and the calls that cannot."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Call
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.observers.observer import Act, Observer
from shardpipe.engine.runtime.frames import Frame, Stop, Stopped
from shardpipe.partition.model.anatomy import EXTRA_OUTPUTS
from shardpipe.partition.model.placement import VirtualStage
from shardpipe.partition.model.sites import Site


def whole_model_for(call: Call, batch: Batch) -> str | None:
    if call.inputs.get("labels") is not None or not call.keeps_graph:
        return "a loss"
    if batch.uses_cache:
        return "a cache"
    return next((f"`{name}`" for name in EXTRA_OUTPUTS if batch.keywords.get(name, False) is not False), None)


def find_stop(assembly: Assembly, call: Call) -> Stop | None:
    """None if the whole model is needed."""
    if not call.stops:
        return None
    anatomy, moments = assembly.anatomy, assembly.probes.structure.token_shaped
    captured = (assembly.own_site(site) for each in captures_in(call.observers) for site in each.sites)
    site = max(captured, key=lambda site: moments[site].order)
    if anatomy.head is None or f"{site.module}.".startswith(f"{anatomy.head}."):
        return None
    blocks = moments[site].blocks if assembly.probes.stage_objection is None else len(anatomy.blocks)
    return Stop(blocks, (*anatomy.blocks, anatomy.head)[blocks], site if moments[site].is_only else None)


def virtual_stages_until(assembly: Assembly, stop: Stop | None) -> Sequence[VirtualStage]:
    every = assembly.placement.virtual_stages
    return every if stop is None else [each for each in every if each.blocks.start < max(stop.blocks, 1)]


class EarlyStop(Observer):
    """Ends the forward at `Stop.after`. Without such a site, the wrapper of the next block does."""

    def __init__(self, assembly: Assembly, stop: Stop | None) -> None:
        self._anatomy, self.sites = assembly.anatomy, [stop.after] if stop and stop.after else []

    def modules(self, model: nn.Module) -> Mapping[Site, nn.Module]:
        return super().modules(self._anatomy.model)

    def begin(self, rows: int, output_device: torch.device) -> Act:
        return _end_forward


def _end_forward(frame: Frame, site: Site, x: object) -> None:
    is_checkpointed = frame.execution.recompute and torch.is_grad_enabled()  # That cannot be left by an exception.
    if frame.stop is not None and frame.stop.after == site and not is_checkpointed:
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
