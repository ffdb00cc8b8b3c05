"""The two ends of a language model, each run on its own: the embedding and the head."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.intervention import Intervention
from shardpipe.engine.ranks.agreement import check_same, fingerprint
from shardpipe.engine.ranks.mesh_group import MeshGroup
from shardpipe.engine.runtime.frames import Execution, Frame, current_frame
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.tasks import Task


def embed(runner: LanguageRunner, ids: Tensor, output_device: torch.device | None) -> Tensor:
    """Across ranks it is the first stage's result, on every rank."""
    if not isinstance(runner.group, MeshGroup):
        return _embed(runner, ids, output_device)
    communicator = runner.group.communicator
    with runner.turn(), communicator.together("embed") as notes:
        anatomy = runner.refresh().anatomy
        if torch.is_grad_enabled() and any(w.requires_grad for w in anatomy.module(anatomy.embedding).parameters()):
            raise RuntimeError(
                "across ranks `embed` gives no gradient to the embedding: pass `input_ids` to the call, "
                "or use `embed` under `torch.no_grad()`."
            )
        if communicator.stage == 0:
            embeds = _embed(runner, ids, communicator.device).detach().contiguous()
        else:
            embeds = torch.empty((*ids.shape, anatomy.width), dtype=anatomy.dtype, device=communicator.device)
        notes.mine = {"the ids": fingerprint(ids)}
    check_same(notes.everyone)
    communicator.broadcast_(embeds, communicator.pipeline[0], communicator.along_pp)
    return arrive(embeds, runner.output_device(output_device, ids))


def _embed(runner: LanguageRunner, ids: Tensor, output_device: torch.device | None) -> Tensor:
    assembly = runner.current()
    anatomy, ties = assembly.anatomy, assembly.ties
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise TypeError("`embed` takes a tensor of token ids.")
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < anatomy.vocab_size:
        raise ValueError(
            f"an id is outside the vocabulary (0 to {anatomy.vocab_size - 1}): use this model's tokenizer."
        )
    runner.controls.refuse_unwatched(anatomy.module(anatomy.embedding), Intervention)
    with _on_stage(ties, 0):
        embeds = anatomy.module(anatomy.embedding)(arrive(ids.reshape(1, ids.numel()), runner.devices[0]))
    return arrive(embeds.view(*ids.shape, anatomy.width), runner.output_device(output_device, ids))


def unembed(runner: LanguageRunner, hidden: Tensor, norm: bool, output_device: torch.device | None) -> Tensor:
    assembly = runner.current()
    if assembly.anatomy.task is Task.BACKBONE:
        raise TypeError("a backbone has no head, so it gives no logits: load the model with its head.")
    if assembly.probes.stage_objection is not None:
        raise ValueError(f"this model's head cannot be run on its own: {assembly.probes.stage_objection}.")
    for name in assembly.anatomy.epilogue if norm else [assembly.anatomy.head or ""]:
        runner.controls.refuse_unwatched(assembly.anatomy.module(name), Intervention)
    last, outer = assembly.last_stage, current_frame(assembly.ties)
    # On a stage, the result stays where the input is, and a tied head is that call's.
    device = hidden.device if outer is not None else runner.output_device(output_device, hidden)
    x = arrive(hidden, runner.devices[last]).to(assembly.anatomy.dtype)
    structure = assembly.probes.structure
    shape, axis = (structure.token_shape, structure.rows_axis) if norm else ((x.shape[-1],), 0)
    before, after = shape[:axis], shape[axis:]  # Several residual streams have an axis of their own.
    tokens = x.shape[axis : x.ndim - len(after)]
    if len(shape) > 1 and x.shape != (*before, *tokens, *after):
        wanted = ", ".join(map(str, (*before, "...", *after)))
        raise ValueError(
            f"this model joins several streams before its final norm, so `hidden` must be [{wanted}], as a block's "
            f"output is, and not {list(x.shape)}: pass that, or `norm=False`."
        )
    x = x.reshape(*before, -1, 1, *(after if len(shape) > 1 else x.shape[-1:]))
    with _on_stage(assembly.ties, last):
        normed = assembly.model_after_blocks()(x) if norm else x
        logits = assembly.model_after_blocks(after_head=True)(assembly.anatomy.head_module(normed))
    return arrive(logits.view(*tokens, -1), device)


def _on_stage(ties: Ties, stage: int) -> AbstractContextManager[None]:
    """Inside a call, that call's frame stays."""
    if current_frame(ties) is not None:
        return nullcontext()
    return Frame(Execution(ties, {stage: ties.weights_of(stage)}), stage).entered()
