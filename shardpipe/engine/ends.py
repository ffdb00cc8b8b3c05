"""The two ends of a language model, each run on its own: the embedding and the head."""

from contextlib import nullcontext

import torch
from torch import Tensor

from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.runtime.frames import Call, Frame, current_frame
from shardpipe.engine.runtime.transfer import arrive


def embed(runner: LanguageRunner, ids: Tensor, output_device: torch.device | None) -> Tensor:
    assembly = runner.current()
    anatomy, ties = assembly.anatomy, assembly.ties
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise TypeError("`embed` takes a tensor of token ids.")
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < anatomy.vocab_size:
        raise ValueError(
            f"an id is outside the vocabulary (0 to {anatomy.vocab_size - 1}): use this model's tokenizer."
        )
    with nullcontext() if current_frame(ties) else Frame(Call(ties, {0: ties.weights_of(0)}), 0).entered():
        embeds = anatomy.module(anatomy.embedding)(arrive(ids.reshape(1, ids.numel()), runner.devices[0]))
    return arrive(embeds.view(*ids.shape, anatomy.width), runner.output_device(output_device, ids))


def unembed(runner: LanguageRunner, hidden: Tensor, norm: bool, output_device: torch.device | None) -> Tensor:
    assembly = runner.current()
    if assembly.probes.stage_objection is not None:
        raise ValueError(f"this model's head cannot be run on its own: {assembly.probes.stage_objection}.")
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
    with nullcontext() if outer else Frame(Call(assembly.ties, {last: assembly.ties.weights_of(last)}), last).entered():
        normed = assembly.model_after_blocks()(x) if norm else x
        logits = assembly.model_after_blocks(after_head=True)(
            assembly.anatomy.module(assembly.anatomy.head or "")(normed)
        )
    return arrive(logits.view(*tokens, -1), device)
