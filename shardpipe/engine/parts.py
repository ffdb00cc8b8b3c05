"""The members of `ShardedModel` that concern its parts, its settings and its weights."""

import os
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor, nn

from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.interop.identity import WrappedModel
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.ranks.mesh_group import MeshGroup
from shardpipe.engine.ranks.weights import save_stages
from shardpipe.engine.runners import of_language_model
from shardpipe.engine.runtime.clipping import clip_
from shardpipe.partition.model.placement import Device, as_device
from shardpipe.partition.planning.plan import Plan
from shardpipe.partition.weights.saving import SaveOptions, save_model


class PlacedModel(WrappedModel):
    output_device: Device | None

    @property
    def plan(self) -> Plan | None:
        """The plan that placed the blocks, or None for hand-built stages."""
        return self._runner.plan if isinstance(self._runner, LanguageRunner) else None

    @property
    def stages(self) -> list[nn.Module]:
        """A module for each stage."""
        return list(self._runner.stages.values())

    @property
    def block_names(self) -> list[str]:
        """The blocks' full names, in order."""
        assembly = of_language_model(self._runner).assembly
        return [assembly.prefix + name for name in assembly.anatomy.blocks]

    @property
    def device(self) -> torch.device:
        """The first stage's device."""
        return self._runner.devices[0]

    @property
    def hf_device_map(self) -> dict[str, Device]:
        """The device of each block, and of each part before and after them."""
        return of_language_model(self._runner).assembly.device_map

    @property
    def _output_device(self) -> torch.device | None:
        return None if self.output_device is None else as_device(self.output_device)

    @property
    def fast_paths(self) -> FastPaths:
        """The switches for later calls."""
        return self._runner.fast_paths

    @fast_paths.setter
    def fast_paths(self, value: FastPaths) -> None:
        self._runner.fast_paths = value

    @property
    def recompute(self) -> bool:
        """Whether only each block's input is kept, and the block runs again in backward."""
        return self._runner.controls.recompute

    @recompute.setter
    def recompute(self, value: bool) -> None:
        self._runner.controls.recompute = value

    def gradient_checkpointing_enable(self, *_args: object, **_kwargs: object) -> None:
        """Set `recompute`. transformers' own checkpointing would drop the cache, and do nothing in eval mode.

        Args:
            *_args: Ignored.
            **_kwargs: Ignored.
        """
        self.recompute = True

    def gradient_checkpointing_disable(self) -> None:
        """Clear `recompute`."""
        self.recompute = False

    activation_checkpointing_enable = gradient_checkpointing_enable
    activation_checkpointing_disable = gradient_checkpointing_disable
    is_gradient_checkpointing = is_activation_checkpointing = property(lambda self: self.recompute, doc="`recompute`.")

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` on the model's weights. Returns the norm before clipping.

        Args:
            max_norm: The most that the one norm over all stages may be afterwards.
            norm_type: The norm's order, which may be `math.inf`.
        """
        runner = self._runner
        with runner.turn() if runner.group.spans_processes else nullcontext():
            norms = runner.group.gradient_norms(runner.model, norm_type, self.device)
        return clip_(self.parameters(), norms, max_norm, norm_type, self.device)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **hf_kwargs: object) -> None:
        """Write safetensors that transformers, or PEFT, loads. If it fails, the earlier files are whole.

        Args:
            save_directory: The folder. Across ranks, every rank makes the call and must see this folder.
            **hf_kwargs: For the wrapped model's `save_pretrained`. Across ranks, only `max_shard_size`.
        """
        runner, options = of_language_model(self._runner), cast(SaveOptions, hf_kwargs)
        if isinstance(runner.group, MeshGroup):
            save_stages(runner, runner.group.communicator, save_directory, **options)
        else:
            save_model(runner.model, save_directory, **options)

    def close(self) -> None:
        """End the stages' threads now. A later call starts new ones."""
        with self._runner.turn():
            self._runner.workers.close()
