"""Reaching single parts of a sharded model: by name, and the embedding and head on their own."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from shardpipe.engine.causal_lm.runner import LanguageRunner
from shardpipe.engine.chain import ChainRunner
from shardpipe.engine.runtime.columns import not_by_token
from shardpipe.engine.runtime.frames import Call, Frame, current_frame
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.patterns import matching_modules

AnyRunner = LanguageRunner | ChainRunner


def full_names(runner: LanguageRunner, names: Sequence[str]) -> list[str]:
    """Names under the transformers model, as they are under a PEFT wrapper."""
    base = runner.assembly.anatomy.model
    prefix = next(name for name, module in runner.model.named_modules() if module is base)
    return [f"{prefix}.{name}" if prefix else name for name in names]


def watchable(runner: AnyRunner, patterns: str | Iterable[str]) -> list[str]:
    names = matching_modules(runner.model, patterns)
    if not names:
        raise ValueError('name at least one module, by a pattern such as "mlp" or "layers.5".')
    if isinstance(runner, LanguageRunner):
        by_token = set(full_names(runner, list(runner.current().probes.structure.token_shaped)))
        if others := [name for name in names if name not in by_token]:
            raise ValueError(not_by_token(others[0]))
    return names


def device_of(runner: AnyRunner, pattern: str) -> torch.device:
    names = matching_modules(runner.model, pattern)
    stages = [runner.stage_of(name) for name in names]
    devices = {None if stage is None else runner.devices[stage] for stage in stages}
    device = devices.pop()
    if devices or device is None:
        raise ValueError(f"{pattern!r} is not on one device: name one block, or a module inside one.")
    return device


def embed(runner: LanguageRunner, ids: Tensor, output_device: torch.device | None) -> Tensor:
    anatomy = runner.current().anatomy
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        raise TypeError("`embed` takes a tensor of token ids.")
    if ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < anatomy.vocab_size:
        raise ValueError(
            f"an id is outside the vocabulary (0 to {anatomy.vocab_size - 1}): use this model's tokenizer."
        )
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
    x = x.reshape(-1, 1, x.shape[-1])
    with nullcontext() if outer else Frame(Call(assembly.ties, {last: assembly.ties.weights_of(last)}), last).entered():
        normed = assembly.shell_after_blocks()(x) if norm else x
        logits = assembly.shell_after_blocks(after_head=True)(
            assembly.anatomy.module(assembly.anatomy.head or "")(normed)
        )
    return arrive(logits.view(*hidden.shape[:-1], -1), device)


def memory_of(device: torch.device) -> dict[str, int]:
    if device.type != "cpu":
        current, peak = torch.accelerator.memory_allocated(device), torch.accelerator.max_memory_allocated(device)
        return {"current_bytes": current, "peak_bytes": peak}
    import resource  # Not on Windows.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pages = Path("/proc/self/statm")
    current = int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if pages.exists() else peak
    return {"current_bytes": current, "peak_bytes": max(peak, current)}
