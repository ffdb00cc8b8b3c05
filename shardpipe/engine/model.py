"""`ShardedModel`: the front. The work is done by a runner."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.device_mesh import DeviceMesh
from transformers.utils import ModelOutput

from shardpipe.engine import building, inspection
from shardpipe.engine.causal_lm.batch import as_tensors
from shardpipe.engine.causal_lm.decoding.step import Inputs
from shardpipe.engine.causal_lm.generation import generate
from shardpipe.engine.causal_lm.runner import LanguageRunner
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.identity import WrappedModel
from shardpipe.engine.outputs import LossFunction, LossOutput, Value
from shardpipe.engine.ranks.generation import generate_across
from shardpipe.engine.ranks.runner import RankRunner
from shardpipe.engine.ranks.weights import norms_across, save_stages
from shardpipe.engine.request import Options, check_micro_batch_size
from shardpipe.engine.runtime.clipping import clip_, gradient_norms
from shardpipe.engine.runtime.errors import letting_go
from shardpipe.engine.runtime.gradients import Replicas
from shardpipe.engine.runtime.profile import Profile
from shardpipe.engine.runtime.runner import Runner
from shardpipe.engine.runtime.taps import Capture, Intervention, TapFunction
from shardpipe.partition.checkpoints.saving import save_model
from shardpipe.partition.placement import Device, Stages, as_device
from shardpipe.partition.planning.plan import MaxMemory, Plan, StepFields

if TYPE_CHECKING:
    from peft import PeftConfig

_Entry = TypeVar("_Entry")


class ShardedModel(WrappedModel):
    """A model whose blocks run as stages on several devices, with the unsplit model's result for every row.

    `model` is a transformers causal LM or a PEFT model over one, and is moved in place. `stages` is a list of
    devices, of (device, blocks) pairs, or a `Plan`; without `model`, of (device, module) pairs. `step`
    tells the planner of the calls to come, with `make_plan`'s keywords: {"batch_size": 32, "labels_per_row": 1}.
    """

    _OWN = ("recompute", "fast_paths", "micro_batch_size", "output_device", "return_logits")

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        stages: Stages | Plan | None = None,
        max_memory: MaxMemory | None = None,
        step: StepFields | Mapping[str, int] | None = None,
        micro_batch_size: int | None = None,
        recompute: bool = False,
        output_device: Device | None = None,
        return_logits: bool = True,
        fast_paths: FastPaths = FastPaths(),  # noqa: B008 (it is frozen)
    ) -> None:
        planning = building.planning(stages, max_memory, step, micro_batch_size, recompute, output_device)
        runner = building.wrap(model.module if isinstance(model, ShardedModel) else model, planning, fast_paths)
        self._adopt(runner, micro_batch_size, recompute, output_device, return_logits)

    def _adopt(
        self,
        runner: Runner,
        micro_batch_size: int | None,
        recompute: bool,
        output_device: Device | None,
        return_logits: bool,
    ) -> None:
        super().__init__(runner.model)
        object.__setattr__(self, "_runner", runner)
        plan = self.plan
        self.micro_batch_size = micro_batch_size or (plan.micro_batch_size if plan else None)
        self.recompute |= recompute or bool(plan and plan.recompute)
        self.output_device, self.return_logits = output_device, return_logits

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        trainable: bool | str | Iterable[str] = False,
        peft_config: "PeftConfig | None" = None,
        mesh: DeviceMesh | None = None,
        stages: Stages | Plan | None = None,
        max_memory: MaxMemory | None = None,
        step: StepFields | Mapping[str, int] | None = None,
        micro_batch_size: int | None = None,
        recompute: bool = False,
        output_device: Device | None = None,
        return_logits: bool = True,
        fast_paths: FastPaths = FastPaths(),  # noqa: B008
        **hf_kwargs: object,
    ) -> "ShardedModel":
        """Load each weight straight onto its stage. The model is in eval mode, and frozen but for `trainable`.

        `peft_config` adds a new adapter. With a `mesh` of ("dp", "pp") or ("pp",), each rank is one stage,
        and loads only that stage's weights.
        """
        planning = building.planning(stages, max_memory, step, micro_batch_size, recompute, output_device)
        loading = {"trainable": trainable, "peft_config": peft_config, **hf_kwargs}
        runner = building.load(name_or_path, mesh, planning, loading, fast_paths)
        sharded = cls.__new__(cls)
        sharded._adopt(runner, micro_batch_size, recompute, output_device, return_logits)
        return sharded

    # Running

    def forward(
        self,
        input_ids: Value | None = None,
        *,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        prompt_embeds: Tensor | nn.Module | None = None,
        prompt_at: int | Tensor = 0,
        logits_to_keep: int | Tensor = 0,
        return_logits: bool | None = None,
        num_items_in_batch: float | Tensor | None = None,
        micro_batch_size: int | None = None,
        row_seeds: Tensor | None = None,
        **hf_kwargs: object,
    ) -> ModelOutput | Value:
        """Logits, and with `labels` also `loss` and `row_losses`, as one connected autograd graph."""
        as_tuple = hf_kwargs.pop("return_dict", None) is False
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "inputs_embeds": inputs_embeds,
            "position_ids": position_ids,
            "labels": labels,
            "prompt_embeds": prompt_embeds,
            "prompt_at": prompt_at,
            "logits_to_keep": logits_to_keep,
        }
        options = self._options(micro_batch_size, return_logits, num_items_in_batch, row_seeds)
        with letting_go():
            output = self._runner.run(lambda: self._runner.forward(inputs | hf_kwargs, options))
        return output.to_tuple() if as_tuple else output

    def forward_backward(
        self,
        input_ids: Value | None = None,
        *,
        loss_fn: LossFunction | None = None,
        grad_scaler: GradScaler | None = None,
        **arguments: Any,  # noqa: ANN401
    ) -> LossOutput:
        """Forward and backward in bounded memory, adding to `.grad`. If it raises, no `.grad` has changed.

        Takes the arguments of `forward`. `loss_fn(out, rows)` gives one loss a row. With a `torch.amp.GradScaler`
        the gradients are scaled, as by `grad_scaler.scale(loss).backward()`.
        """
        return self._losses(input_ids, loss_fn, grad_scaler, True, **arguments)

    def score(
        self,
        input_ids: Value | None = None,
        *,
        loss_fn: LossFunction | None = None,
        **arguments: Any,  # noqa: ANN401
    ) -> LossOutput:
        """`forward_backward` without gradients. Leading tokens common to all rows are computed once."""
        return self._losses(input_ids, loss_fn, None, False, **arguments)

    def generate(
        self,
        input_ids: Tensor | None = None,
        *,
        prompt_embeds: Tensor | nn.Module | None = None,
        prompt_at: int | Tensor = 0,
        **hf_generate_kwargs: object,
    ) -> Tensor | ModelOutput:
        """transformers' `generate`. The ids returned are the input's and the new ones, without the prompt.

        `prompt_embeds` is a soft prompt, and `prompt_at` says how many of each row's own tokens come before it.
        """
        given = hf_generate_kwargs.pop("inputs", input_ids)
        options: Inputs = as_tensors(hf_generate_kwargs | {"input_ids": given})
        arguments = (options.pop("input_ids"), prompt_embeds, prompt_at, self._output_device, options)
        if isinstance(self._runner, RankRunner):
            return generate_across(self._runner, *arguments)
        return generate(self._language, *arguments)

    def _losses(
        self,
        input_ids: Value | None,
        loss_fn: LossFunction | None,
        grad_scaler: GradScaler | None,
        backward: bool,
        /,
        *,
        micro_batch_size: int | None = None,
        return_logits: bool | None = None,
        num_items_in_batch: float | Tensor | None = None,
        row_seeds: Tensor | None = None,
        groups: Tensor | None = None,
        return_dict: bool | None = None,
        **inputs: object,
    ) -> LossOutput:
        options = self._options(micro_batch_size, return_logits, num_items_in_batch, row_seeds)
        options = replace(options, loss_fn=loss_fn, grad_scaler=grad_scaler, groups=groups)
        with letting_go():
            losses = partial(self._runner.losses, options=options, backward=backward)
            return self._runner.run(lambda: losses({"input_ids": input_ids, **inputs}))

    def _options(
        self,
        micro_batch_size: int | None,
        return_logits: bool | None,
        items: float | Tensor | None,
        seeds: Tensor | None,
    ) -> Options:
        size = self.micro_batch_size if micro_batch_size is None else micro_batch_size
        check_micro_batch_size(size)
        return Options(
            micro_batch_size=size,
            sets_micro_batch_size=micro_batch_size is not None,
            output_device=self._output_device,
            return_logits=self.return_logits if return_logits is None else return_logits,
            num_items_in_batch=items,
            row_seeds=seeds,
        )

    @property
    def _output_device(self) -> torch.device | None:
        return None if self.output_device is None else as_device(self.output_device)

    @property
    def _language(self) -> LanguageRunner:
        if not isinstance(self._runner, LanguageRunner):
            raise TypeError("this needs a transformers causal LM, and these stages are hand-built.")
        return self._runner

    # Looking inside

    def capture(
        self, *patterns: str, fn: TapFunction | None = None, grad: bool = False, device: Device | None = None
    ) -> AbstractContextManager[Capture]:
        """Keep the outputs of the matching modules, or `fn(x, rows)` of them, for each call in the `with` block."""
        names = inspection.watchable(self._runner, patterns)
        return _listed(self._runner.watchers, Capture(names, fn, grad, None if device is None else as_device(device)))

    def intervene(self, pattern: str | Iterable[str], fn: TapFunction) -> AbstractContextManager[Intervention]:
        """Replace the output of the matching modules by `fn(x, rows)`, for each call in the `with` block."""
        return _listed(self._runner.watchers, Intervention(inspection.watchable(self._runner, pattern), fn))

    def embed(self, ids: Tensor) -> Tensor:
        """What `inputs_embeds` would be for `ids`, of any shape."""
        embed = partial(inspection.embed, self._language, ids, self._output_device)
        return (
            self._runner.embedded(embed, ids, self._output_device) if isinstance(self._runner, RankRunner) else embed()
        )

    def unembed(self, hidden: Tensor, norm: bool = True) -> Tensor:
        """Logits for a hidden state `[..., hidden]`: the final norm if `norm`, the head, and any scale or soft-cap."""
        if self._runner.local_stages[-1] != len(self._runner.devices) - 1:
            raise RuntimeError("the head is on another rank: call `unembed` on the last stage's rank only.")
        return inspection.unembed(self._language, hidden, norm, self._output_device)

    def device_of(self, name: str) -> torch.device:
        """The device of the modules that match `name`."""
        return inspection.device_of(self._runner, name)

    def replicate(self, tensor: Tensor) -> Replicas:
        """`tensor` by device, for functions that run on the stages. Its gradient is gathered and sent once."""
        return self._runner.replicate(tensor)

    def profile(self) -> AbstractContextManager[Profile]:
        """Record when each stage works, for the calls in the `with` block."""
        return _listed(self._runner.profiles, Profile(self._runner.devices))

    def memory_stats(self) -> dict[str, dict[str, int]]:
        """`current_bytes` and `peak_bytes` by device. For the CPU they are the whole process's."""
        return {str(device): inspection.memory_of(device) for device in self._runner.devices}

    # The model and its parts

    @property
    def plan(self) -> Plan | None:
        """None for hand-built stages."""
        return self._runner.plan if isinstance(self._runner, LanguageRunner) else None

    @property
    def stages(self) -> list[nn.Module]:
        return list(self._runner.stages.values())

    @property
    def block_names(self) -> list[str]:
        return inspection.full_names(self._language, self._language.assembly.anatomy.blocks)

    @property
    def device(self) -> torch.device:
        return self._runner.devices[0]

    @property
    def hf_device_map(self) -> dict[str, Device]:
        return self._language.assembly.device_map

    @property
    def fast_paths(self) -> FastPaths:
        return self._runner.fast_paths

    @fast_paths.setter
    def fast_paths(self, value: FastPaths) -> None:
        self._runner.fast_paths = value

    @property
    def recompute(self) -> bool:
        return self._runner.recompute

    @recompute.setter
    def recompute(self, value: bool) -> None:
        self._runner.recompute = value

    # transformers' checkpointing drops the cache and does nothing in eval mode, so ours takes its place.

    def gradient_checkpointing_enable(self, *_args: object, **_kwargs: object) -> None:
        self.recompute = True

    def gradient_checkpointing_disable(self) -> None:
        self.recompute = False

    activation_checkpointing_enable = gradient_checkpointing_enable
    activation_checkpointing_disable = gradient_checkpointing_disable
    is_gradient_checkpointing = is_activation_checkpointing = property(lambda self: self.recompute)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` on the model's weights. Returns the norm before clipping."""
        norms_of = partial(gradient_norms, order=norm_type, device=self.device)
        norms = (
            norms_across(self._runner, norms_of)
            if isinstance(self._runner, RankRunner)
            else norms_of(self.parameters())
        )
        return clip_(self.parameters(), norms, max_norm, norm_type, self.device)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **hf_kwargs: Any) -> None:  # noqa: ANN401
        """Write safetensors that transformers, or PEFT, loads. If it fails, the earlier files are whole."""
        if isinstance(self._runner, RankRunner):
            save_stages(self._runner, save_directory, **hf_kwargs)
        else:
            save_model(self._language.model, save_directory, **hf_kwargs)

    def close(self) -> None:
        """End the stages' threads now. A later call starts new ones."""
        with self._runner.turn():
            self._runner.workers.close()

    def __repr__(self) -> str:
        return f"ShardedModel({self.module!r})" + ("" if self.plan is None else f"\n{self.plan}")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., object], tuple[object, ...]]:
        """A copy is sharded anew from a copy of the wrapped model."""
        if isinstance(self._runner, RankRunner):
            raise TypeError("a model that spans ranks cannot be copied or pickled: use `save_pretrained`.")
        stages = self.plan or list(zip(self._runner.devices, self.stages, strict=True))
        options = {name: getattr(self, name) for name in self._OWN}
        return _rebuilt, (None if self.plan is None else self.module, stages, options)


def _rebuilt(model: nn.Module | None, stages: Stages | Plan | None, options: dict[str, Any]) -> ShardedModel:
    return ShardedModel(model, stages=stages, **options)


@contextmanager
def _listed(entries: list[_Entry], entry: _Entry) -> Iterator[_Entry]:
    entries.append(entry)
    try:
        yield entry
    finally:
        entries[:] = [other for other in entries if other is not entry]
