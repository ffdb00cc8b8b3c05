"""From a constructor's arguments to a runner: for hand-built stages, a model in memory, or a checkpoint."""

import os
from collections.abc import Mapping
from typing import cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardpipe.compat.trl_forward import drop_copied_trl_forwards
from shardpipe.engine.call import check_micro_batch_size
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.hand_built import HandBuiltRunner, is_hand_built
from shardpipe.engine.interop.identity import WrappedModel
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.ranks.communicator import Communicator
from shardpipe.engine.ranks.group import RankGroup
from shardpipe.engine.ranks.mesh_group import MeshGroup
from shardpipe.engine.ranks.weights import load_stage
from shardpipe.engine.runners import AnyRunner
from shardpipe.engine.runtime.transfer import move_weight
from shardpipe.partition.model.anatomy import Anatomy, find_anatomy
from shardpipe.partition.model.placement import Device, Placement, Stages, as_device, check_present
from shardpipe.partition.planning.plan import MaxMemory, Plan, Step, StepFields
from shardpipe.partition.planning.planner import Planning, plan_for, read_offload
from shardpipe.partition.weights.loading import Loading, load_model
from shardpipe.partition.weights.offloaded import files_of, offloadable_tensors, send_away
from shardpipe.partition.weights.quantized_layers import check_adapters


def planning(
    stages: Stages | Plan | None,
    max_memory: MaxMemory | None,
    step: StepFields | Mapping[str, int] | None,
    micro_batch_size: int | None,
    recompute: bool,
    output_device: Device | None,
    offload: str | None,
    virtual_stages: int | None,
) -> Planning:
    """The keywords for `plan_for`, checked before any weight is read or moved."""
    check_micro_batch_size(micro_batch_size)
    check_present([] if output_device is None else [as_device(output_device)])
    return {
        "stages": stages,
        "max_memory": max_memory,
        "step": None if step is None else Step(**cast(StepFields, step)),
        "recompute": recompute,
        "micro_batch_size": micro_batch_size,
        "offload": read_offload(offload, stages),
        "virtual_stages": virtual_stages,
    }


def wrap(model: nn.Module | None, planning: Planning, fast_paths: FastPaths) -> AnyRunner:
    if model is None:
        stages = planning["stages"]
        if not is_hand_built(stages):
            raise ValueError("pass a `model`, or give `stages` as [(device, module), ...] to chain your own modules.")
        for name in (name for name in ("offload", "virtual_stages") if planning.get(name) not in (None, 1)):
            raise ValueError(
                f"`{name}` needs a language model's blocks, and these stages are hand-built: leave it out."
            )
        return HandBuiltRunner(stages, fast_paths)
    if isinstance(model, str | os.PathLike):
        raise TypeError(f"to load a model by name, call ShardedModel.from_pretrained({str(model)!r}).")
    if any(isinstance(module, WrappedModel) for module in model.modules()):
        raise ValueError(
            "this PEFT model's base is sharded already: call it as it is, or add the adapter to "
            "`model.module` and shard the result."
        )
    if planning.get("offload") == "disk" and not files_of(model):
        raise ValueError('this model is in memory: use `offload="cpu"`, or `ShardedModel.from_pretrained` for "disk".')
    check_adapters(model)
    drop_copied_trl_forwards(model)
    anatomy = find_anatomy(model)
    plan = plan_for(anatomy, **planning)
    if plan.offload is not None:
        by_block = offloadable_tensors(anatomy)
        for block in plan.placement.offloaded:
            send_away(by_block[block], plan.offload)
    return LanguageRunner(model, anatomy, plan, fast_paths, RankGroup())


def load(
    name: str | os.PathLike[str],
    mesh: DeviceMesh | None,
    planning: Planning,
    loading: Loading,
    fast_paths: FastPaths,
) -> LanguageRunner:
    if isinstance(planning["stages"], Plan) and "dtype" not in loading:
        loading = loading | {"dtype": planning["stages"].dtype}
    if mesh is not None:
        communicator = Communicator.of(mesh)
        model, plan = load_stage(communicator, name, loading, **planning)
        with communicator.together("probing"):
            return LanguageRunner(model, find_anatomy(model), plan, fast_paths, MeshGroup(communicator))
    plans: list[Plan] = []

    def choose(anatomy: Anatomy) -> Placement:
        plans.append(plan_for(anatomy, **planning))
        return plans[0].placement

    model = load_model(name, choose, move=move_weight, offload=planning.get("offload"), **loading)
    return LanguageRunner(model, find_anatomy(model), plans[0], fast_paths, RankGroup())
