"""Which positions a call must compute, and which fast paths it may take."""

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.causal_lm.assembly import Assembly
from shardpipe.engine.causal_lm.batch import IGNORED, Batch
from shardpipe.engine.causal_lm.head import Head
from shardpipe.engine.causal_lm.pipelined import Goal
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.runtime.frames import Call
from shardpipe.partition.packing import packing_limit
from shardpipe.partition.planning.layout import Demand


def find_demand(
    assembly: Assembly,
    batch: Batch,
    call: Call,
    goal: Goal,
    fast_paths: FastPaths,
    *,
    is_watched: bool,
    head: Head,
) -> Demand:
    """`is_watched`: hooks or taps must see every token of every row."""
    anatomy, prompt, embeds = assembly.anatomy, batch.prompt_length, batch.embeds
    # Past its limit, RoPE depends on the length of the call, so a row must run at exactly its own.
    may_pad = assembly.probes.may_pad and batch.longest <= (anatomy.rope_limit or batch.longest)
    may_share = may_pad and assembly.probes.sharing_objection is None and call.seeds is None
    has_logits = goal.logits or goal.loss_fn is not None
    tokens = batch.counts
    if may_pad and not fast_paths.trim:
        tokens = np.full_like(tokens, tokens.max())
    elif may_pad and not is_watched and not has_logits and goal.labels is not None:
        tokens = (np.where(goal.labels != IGNORED, np.arange(batch.shape[1]), 0).max(1) - batch.first).clip(0)
    shared = prompt if may_share and fast_paths.share_prompt and len(tokens) > 1 else 0
    backward = torch.is_grad_enabled()
    if may_share and fast_paths.share_prefix and not backward and not is_watched and shared == prompt:
        shared += min(_common_tokens(batch), max(int(tokens.max()) - 1, 0))
    is_on_cpu = all(device.type == "cpu" for device in assembly.devices)
    given = [x for x in (batch.prompt, embeds) if x is not None]
    keeps_graph = backward and goal.loss_gradient is None
    is_loss_fused = head.is_fused and not has_logits
    may_pack = may_share and fast_paths.pack and shared >= prompt and batch.positions is None
    may_pack = may_pack and not is_watched and not has_logits and _stays_finite(assembly, embeds)
    return Demand(
        lengths=tuple(np.maximum(prompt + tokens, max(shared, prompt) + 1).tolist()),
        shared=shared,
        head_positions=0 if goal.labels is None else int((goal.labels != IGNORED).sum()),
        has_logits=head.runs_whole or (has_logits and len(batch.kept) * 2 > batch.shape[1]),
        backward=backward,
        keeps_graph=keeps_graph,
        inputs_need_gradient=any(x.requires_grad for x in given) or is_watched,
        input_bytes=embeds.nbytes if embeds is not None and embeds.device != assembly.devices[0] else 0,
        input_gradient_bytes=embeds.nbytes if embeds is not None and embeds.requires_grad and backward else 0,
        may_chunk=may_share and fast_paths.token_chunks and not is_watched,
        may_lend=fast_paths.lend_head and is_loss_fused and not keeps_graph and anatomy.is_head_the_embedding,
        may_pad=may_pad,
        pack_limit=packing_limit(anatomy) if may_pack else 0,
        round_up_to=anatomy.padding_limit if may_pad and not is_on_cpu else 0,
    )


def _stays_finite(assembly: Assembly, embeds: Tensor | None) -> bool:
    """As far as the host can tell without waiting. A mask does not keep one row's NaN from the others in its pack."""
    kinds = {device.type for device in assembly.devices}
    dtypes = {assembly.anatomy.dtype, *(torch.get_autocast_dtype(x) for x in kinds if torch.is_autocast_enabled(x))}
    return torch.float16 not in dtypes and (
        embeds is None or (embeds.is_cpu and bool(embeds.detach().sum().isfinite()))
    )


def _common_tokens(batch: Batch) -> int:
    """How many leading tokens all rows share, leaving each row one of its own."""
    length = int(batch.counts.min()) - 1
    if batch.shape[0] == 1 or length < 1 or batch.positions is not None:
        return 0
    rows, columns = np.arange(batch.shape[0])[:, None], batch.first[:, None] + np.arange(length)
    if batch.ids is not None:
        ids = batch.ids[rows, columns]
        is_common = (ids == ids[0]).all(0)
    else:
        assert batch.embeds is not None
        embeds = batch.embeds[torch.from_numpy(rows), torch.from_numpy(columns)]
        is_common = (embeds == embeds[0]).all(2).all(0).cpu().numpy()
    return int(is_common.cumprod().sum())
