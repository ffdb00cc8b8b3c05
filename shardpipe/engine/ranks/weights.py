"""Planning, loading and saving weights that are spread over ranks."""

import os
import shutil
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Unpack

import torch
from torch import nn

from shardpipe.compat.peft_models import is_peft
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.ranks.agreement import check_same, fingerprint
from shardpipe.engine.ranks.communicator import Communicator
from shardpipe.engine.runtime.transfer import move_weight
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.placement import Placement, Stages
from shardpipe.partition.planning.budgets import check_host, default_budget
from shardpipe.partition.planning.machine import Gpu, read_gpu, weakest
from shardpipe.partition.planning.plan import Plan
from shardpipe.partition.planning.planner import Planning, offloaded_to_host, plan_for
from shardpipe.partition.planning.units import parse_bytes
from shardpipe.partition.weights.loading import Loading, load_model
from shardpipe.partition.weights.offloaded import HOST
from shardpipe.partition.weights.saving import SHARD_SIZE, finish_parts, save_part, staging_folder


def load_stage(
    communicator: Communicator, name: str | os.PathLike[str], loading: Loading, **planning: Unpack[Planning]
) -> tuple[nn.Module, Plan]:
    """This rank's weights, with all others on `meta`. In the plan, GPU `i` stands for that of pipeline rank `i`."""
    max_memory = planning["max_memory"]
    with communicator.together("from_pretrained") as budgets:
        if isinstance(max_memory, Mapping):
            raise ValueError("across ranks, `max_memory` is one size, for this rank's device.")
        budget = default_budget(communicator.device) if max_memory is None else parse_bytes(max_memory)
        budgets.mine = [budget, socket.gethostname()]
    hosts = [host for _, host in budgets.everyone]
    devices = [
        "cpu" if communicator.device.type == "cpu" else f"{communicator.device.type}:{i}"
        for i in range(communicator.stages)
    ]
    if communicator.device.type == "cpu":  # The planner knows one CPU, which gets each host's memory once.
        sizes = {host if max_memory is None else rank: size for rank, (size, host) in enumerate(budgets.everyone)}
        shares = {"cpu": sum(sizes.values()) // communicator.replicas}
    else:
        columns = zip(devices, zip(*communicator.grid, strict=True), strict=True)
        shares = {device: min(budgets.everyone[rank][0] for rank in peers) for device, peers in columns}
    with communicator.together("describing devices") as cards:
        cards.mine = read_gpu(communicator.device)
    gpus = _gpus_of_stages(devices, communicator.grid, cards.everyone)
    plans: list[Plan] = []

    def choose(anatomy: Anatomy) -> Placement:
        on_ranks = planning | {"stages": _on(devices, planning["stages"]), "max_memory": shares}
        if isinstance(given := planning["stages"], Plan):
            on_ranks["virtual_stages"] = planning.get("virtual_stages") or given.virtual_stages
        plans.append(plan_for(anatomy, is_local=False, gpus=gpus, **on_ranks))
        here = (
            stage
            for row in communicator.grid
            for stage, rank in enumerate(row)
            if hosts[rank] == hosts[communicator.rank]
        )
        check_host(offloaded_to_host(plans[0], here), default_budget(HOST))
        return replace(plans[0].placement, devices=(communicator.device,) * communicator.stages)

    with communicator.together("loading") as loaded:
        model = load_model(
            name, choose, move=move_weight, only_stage=communicator.stage, offload=planning.get("offload"), **loading
        )
        shapes = torch.tensor([weight.nbytes for weight in model.parameters()], device="cpu")
        loaded.mine = {"the model": fingerprint(shapes), "the cuts": fingerprint(plans[0].placement.virtual_stages)}
    check_same(loaded.everyone)
    return model, plans[0]


def _gpus_of_stages(devices: list[str], grid: list[list[int]], cards: list[list | None]) -> dict[torch.device, Gpu]:
    """From each rank's GPU, as JSON gave it back. A stage's replicas share their cuts, so the weakest counts."""
    gpus = [Gpu(tuple(card[0]), *card[1:]) if card else None for card in cards]
    columns = ([gpu for rank in peers if (gpu := gpus[rank])] for peers in zip(*grid, strict=True))
    return {torch.device(device): weakest(column) for device, column in zip(devices, columns, strict=True) if column}


def _on(devices: list[str], stages: Stages | Plan | None) -> Stages:
    """Of `stages` only the cuts count: each rank has its own device."""
    if stages is None:
        return devices
    given = stages.cuts if isinstance(stages, Plan) else stages
    if isinstance(given, str) or len(given) != len(devices):
        raise ValueError(f'the mesh has {len(devices)} ranks along "pp": give that many `stages`, or none.')
    cuts = [stage[1] if isinstance(stage, tuple | list) and len(stage) == 2 else stage for stage in given]
    return [(device, cut) if isinstance(cut, range) else device for device, cut in zip(devices, cuts, strict=True)]


def save_stages(
    runner: LanguageRunner,
    communicator: Communicator,
    folder: str | os.PathLike[str],
    *,
    safe_serialization: bool = True,
    max_shard_size: int | str = SHARD_SIZE,
    **options: object,
) -> None:
    """One ordinary checkpoint: each stage writes its own shards, and rank 0 publishes them."""
    model = runner.model
    with runner.turn(), ExitStack() as on_error:
        with communicator.together("save_pretrained") as staging:
            if not safe_serialization or options:
                raise TypeError("across ranks `save_pretrained` writes safetensors, and takes only `max_shard_size`.")
            assembly = runner.refresh()
            if getattr(model, "hf_quantizer", None) and not is_peft(model):
                raise TypeError("across ranks only the adapter of a quantized model is saved: save it in one process.")
            if communicator.rank == 0:
                staging.mine = str(staging_folder(model, folder))
                on_error.callback(shutil.rmtree, staging.mine, ignore_errors=True)
        with communicator.together("writing shards") as written:
            if not os.path.isdir(staging.everyone[0]):
                raise FileNotFoundError(
                    f"rank {communicator.rank} cannot see {folder}: save to a folder that all hosts share."
                )
            names = [name for name, stage in assembly.stage_of_parts.items() if stage == communicator.stage]
            is_writer = communicator.replica == 0
            written.mine = (
                save_part(model, names, staging.everyone[0], f"stage{communicator.stage}", max_shard_size)
                if is_writer
                else {}
            )
        with communicator.together("publishing"):
            if communicator.rank == 0:
                finish_parts(model, written.everyone, staging.everyone[0], folder)
