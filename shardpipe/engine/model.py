"""`ShardedModel`: making one, and its four calls. The work is done by a runner."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, SupportsIndex, TypedDict, cast

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.device_mesh import DeviceMesh
from transformers.utils import ModelOutput

from shardpipe.compat.peft_models import calling_wrapper
from shardpipe.compat.trl_forward import TRL_KEYWORD
from shardpipe.engine import building
from shardpipe.engine.call import Call, LossFunction, Value, check_micro_batch_size, take_settings
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.generation.generate import generate
from shardpipe.engine.generation.loop import generate_keywords
from shardpipe.engine.generation.start import Generation
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.inputs.reading import as_tensors
from shardpipe.engine.inspection import InspectableModel
from shardpipe.engine.interop.adapters import with_prefix_of
from shardpipe.engine.interop.backbones import Arguments
from shardpipe.engine.interop.inner_calls import serve_inner_call
from shardpipe.engine.interop.trl_calls import call_for_trl
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.prefilling import prefill
from shardpipe.engine.prefix import Prefix
from shardpipe.engine.readouts.losses import LossOutput
from shardpipe.engine.runners import (
    AnyRunner,
    check_copyable,
    of_causal_lm,
    of_language_model,
    run_for_losses,
    run_for_output,
    takes_prefix_of,
)
from shardpipe.partition.model.placement import Device, Stages
from shardpipe.partition.model.tasks import AutoClass
from shardpipe.partition.planning.plan import MaxMemory, Plan, StepFields
from shardpipe.partition.weights.loading import Loading

if TYPE_CHECKING:
    from peft import PeftConfig


class _Settings(TypedDict):
    """The attributes that are the wrapper's own, and that a copy takes over."""

    recompute: bool
    fast_paths: FastPaths
    micro_batch_size: int | None
    output_device: Device | None
    return_logits: bool


class ShardedModel(InspectableModel):
    """A model whose blocks run as stages on several devices, with the unsplit model's result for every row.

    The last five arguments are also attributes that you can set. An attribute that it lacks is the wrapped model's.

    Args:
        model: A causal LM, its sequence classifier or backbone, or a PEFT model over one. It is moved in place.
        stages: A list of devices, a list of (device, blocks) pairs, or a `Plan`. By default the planner chooses.
            Without `model`, a list of (device, module) pairs, which are chained.
        max_memory: The planner's budget: one size such as "24GiB", or a dict by device.
        step: The calls to plan for, in `make_plan`'s keywords: {"batch_size": 32, "labels_per_row": 1}.
        offload: With "cpu", frozen blocks that do not fit the budget wait in host memory, and are loaded when they run.
        virtual_stages: Deal the blocks out in so many rounds, and interleave them, so that the pipeline fills sooner.
            By default 1, but with a `step` and no `stages` the planner chooses.
        micro_batch_size: Rows in a micro-batch. By default it is chosen for each call.
        recompute: Keep only each block's input, and run the block again in backward.
        output_device: Where results go. By default the inputs' device if that is an accelerator, and otherwise the
            first stage's.
        return_logits: The default for calls of `model(...)`.
        fast_paths: Switches that change only time, memory and rounding.
    """

    _OWN = tuple(_Settings.__annotations__)

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        stages: Stages | Plan | None = None,
        max_memory: MaxMemory | None = None,
        step: StepFields | Mapping[str, int] | None = None,
        offload: str | None = None,
        virtual_stages: int | None = None,
        micro_batch_size: int | None = None,
        recompute: bool = False,
        output_device: Device | None = None,
        return_logits: bool = True,
        fast_paths: FastPaths = FastPaths(),  # noqa: B008 (it is frozen)
    ) -> None:
        planning = building.planning(
            stages, max_memory, step, micro_batch_size, recompute, output_device, offload, virtual_stages
        )
        runner = building.wrap(model.module if isinstance(model, ShardedModel) else model, planning, fast_paths)
        self._adopt(runner, micro_batch_size, recompute, output_device, return_logits)

    def _adopt(
        self,
        runner: AnyRunner,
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
        if isinstance(runner, LanguageRunner):
            runner.serve = weakref.WeakMethod(self._serve)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        trainable: bool | str | Iterable[str] = False,
        peft_config: "PeftConfig | None" = None,
        vision: bool = False,
        auto_class: AutoClass | None = None,
        mesh: DeviceMesh | None = None,
        stages: Stages | Plan | None = None,
        max_memory: MaxMemory | None = None,
        step: StepFields | Mapping[str, int] | None = None,
        offload: str | None = None,
        virtual_stages: int | None = None,
        micro_batch_size: int | None = None,
        recompute: bool = False,
        output_device: Device | None = None,
        return_logits: bool = True,
        fast_paths: FastPaths = FastPaths(),  # noqa: B008
        **hf_kwargs: object,
    ) -> "ShardedModel":
        """Load each weight straight onto its stage. The model is in eval mode.

        Args:
            name_or_path: The Hub name or folder of a model, or of a PEFT adapter.
            trainable: What is not frozen: True, or patterns of module names. With an adapter, True is its weights.
            peft_config: Add a new adapter, and train only that.
            vision: Load the vision tower also where transformers has a class for the text alone, as for Qwen3.5.
            auto_class: `AutoModelForCausalLM`, `AutoModelForSequenceClassification` or `AutoModel`. By default an
                adapter's `task_type` chooses, or else the class that was saved.
            mesh: A `DeviceMesh` named ("dp", "pp") or ("pp",). Each rank is one stage, and loads only its weights.
            offload: As for `ShardedModel`, or "disk": such blocks wait in the checkpoint's files.
            stages, max_memory, step, virtual_stages: As for `ShardedModel`.
            micro_batch_size, recompute, output_device, return_logits, fast_paths: As for `ShardedModel`.
            **hf_kwargs: For transformers' `from_pretrained`, such as `dtype`, `revision` or `quantization_config`.
        """
        planning = building.planning(
            stages, max_memory, step, micro_batch_size, recompute, output_device, offload, virtual_stages
        )
        own = {"trainable": trainable, "peft_config": peft_config, "vision": vision, "auto_class": auto_class}
        loading = cast(Loading, own | hf_kwargs)
        runner = building.load(name_or_path, mesh, planning, loading, fast_paths)
        sharded = cls.__new__(cls)
        sharded._adopt(runner, micro_batch_size, recompute, output_device, return_logits)
        return sharded

    def forward(
        self,
        input_ids: Value | None = None,
        attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        prompt_embeds: Tensor | nn.Module | None = None,
        prompt_at: int | Tensor | None = None,
        prompt_index: Tensor | None = None,
        prefix: Prefix | None = None,
        logits_to_keep: int | Tensor = 0,
        return_logits: bool | None = None,
        num_items_in_batch: float | Tensor | None = None,
        micro_batch_size: int | None = None,
        row_seeds: Tensor | None = None,
        **hf_kwargs: object,
    ) -> ModelOutput | Value:
        """`logits`, and with labels `loss`, `row_losses` and `token_losses`, on one connected autograd graph.

        Tensors may be on any device. Hand-built stages give the last one's output. A classifier's `logits` are
        `[rows, labels]`, and its `labels` are by row. A backbone gives `last_hidden_state`.

        Args:
            input_ids: `[rows, tokens]`. For hand-built stages, a tensor or a tuple of them, with rows on axis 0.
            attention_mask: 1 at tokens and 0 at padding, which may be on either side. Logits at padding are 0.
            inputs_embeds: `[rows, tokens, hidden]`, in place of `input_ids`.
            position_ids: By default they follow the mask.
            labels: Unshifted. Ignored where -100, under padding, and at a row's first token unless a prompt
                precedes it. Types such as BART's decoder take them shifted already, as they do unsplit;
                `labels_are_shifted=True` or `False` says which they are, on any model.
            prompt_embeds: A soft prompt for every row: a `SoftPrompt` or a `[length, hidden]` tensor.
            prompt_at: An int or a `[rows]` tensor: how many of the row's own tokens come before the prompt.
                By default 0. A `SoftPrompt` that was tuned at another place needs it.
            prompt_index: Integers, `[rows]`: each row's prompt, if `prompt_embeds` is `[prompts, length, hidden]`.
            prefix: What `prefill` returned. Every row goes on from it, and its first label counts.
            logits_to_keep: A count of last columns, a tensor of columns, or `[rows, k]` with each row's own.
                0 keeps all, and 1 each row's last token.
            return_logits: If False, a call with labels fuses the head with the loss, and `logits` is None.
            num_items_in_batch: The loss's divisor. By default the number of labelled tokens.
            micro_batch_size: For this call. It also lets plain hooks fire for each micro-batch.
            row_seeds: Integers, `[rows]`, that decide dropout's masks.
            **hf_kwargs: The model's own keywords, which the direct path passes on.
        """
        arguments: Arguments = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "inputs_embeds": inputs_embeds,
            "position_ids": position_ids,
            "labels": labels,
            "prompt_embeds": prompt_embeds,
            "num_items_in_batch": num_items_in_batch,
            "micro_batch_size": micro_batch_size,
            "row_seeds": row_seeds,
        }
        runner, trl = self._runner, self._forward_for_trl if TRL_KEYWORD in hf_kwargs else None
        if trl is not None and isinstance(runner, LanguageRunner) and hf_kwargs.pop(TRL_KEYWORD):
            return call_for_trl(trl, runner, arguments | {TRL_KEYWORD: True} | hf_kwargs, self._output_device)
        as_tuple = hf_kwargs.pop("return_dict", None) is False
        arguments |= {"prompt_at": prompt_at, "logits_to_keep": logits_to_keep, "return_logits": return_logits}
        arguments |= {"prompt_index": prompt_index, "prefix": prefix} | hf_kwargs
        if cache_in(arguments) is not None and (wrapper := calling_wrapper(self)) and takes_prefix_of(wrapper, runner):
            arguments = with_prefix_of(wrapper, arguments)
        output = run_for_output(runner, self._call(arguments))
        return output.to_tuple() if as_tuple and isinstance(output, ModelOutput) else output

    def forward_backward(
        self,
        input_ids: Value | None = None,
        *,
        loss_fn: LossFunction | None = None,
        groups: Tensor | None = None,
        grad_scaler: GradScaler | None = None,
        **arguments: object,
    ) -> LossOutput:
        """Forward and backward in bounded memory, adding to `.grad`. If it raises, no `.grad` has changed.

        Args:
            input_ids: As for `forward`.
            loss_fn: `loss_fn(out, rows)` gives one loss a row, in place of the cross-entropy of `labels`. `out` is
                the output for some whole rows, and `rows` holds their indices in the batch.
            groups: Integers, `[rows]`. Rows with the same value reach one call of `loss_fn` together.
            grad_scaler: Scales the gradients, as `grad_scaler.scale(loss).backward()` would.
            **arguments: The other keywords of `forward`, such as `attention_mask`, `labels` and `prompt_embeds`.
        """
        call = self._call({"input_ids": input_ids, **arguments}, "forward_backward")
        return run_for_losses(self._runner, replace(call, loss_fn=loss_fn, groups=groups, grad_scaler=grad_scaler))

    def score(
        self,
        input_ids: Value | None = None,
        *,
        loss_fn: LossFunction | None = None,
        groups: Tensor | None = None,
        **arguments: object,
    ) -> LossOutput:
        """`forward_backward` without gradients.

        Args:
            input_ids, loss_fn, groups, **arguments: As for `forward_backward`.
        """
        call = self._call({"input_ids": input_ids, **arguments}, "score")
        return run_for_losses(self._runner, replace(call, loss_fn=loss_fn, groups=groups))

    def generate(
        self,
        input_ids: Tensor | None = None,
        *hf_generate_args: object,
        prompt_embeds: Tensor | nn.Module | None = None,
        prompt_at: int | Tensor | None = None,
        prompt_index: Tensor | None = None,
        prefix: Prefix | None = None,
        row_seeds: Tensor | None = None,
        **hf_generate_kwargs: object,
    ) -> Tensor | ModelOutput:
        """transformers' `generate`. The ids returned are the input's and the new ones, without the prompt.

        Args:
            input_ids, prompt_embeds, prompt_at, prompt_index, prefix: As for `forward`.
            row_seeds: Integers, `[rows]`. A row's samples then depend on its seed, and not on the batch or the split.
            *hf_generate_args: For transformers' `generate`, which takes `generation_config` next.
            **hf_generate_kwargs: For transformers' `generate`, such as `attention_mask` and `max_new_tokens`.
        """
        keywords = as_tensors(generate_keywords(input_ids, hf_generate_args, hf_generate_kwargs))
        call = self._call({"prompt_at": prompt_at, "prompt_index": prompt_index, "prefix": prefix}, "generate")
        asked = Generation(keywords.pop("input_ids"), prompt_embeds, row_seeds, call, keywords)
        return generate(of_causal_lm(self._runner), asked)

    def prefill(self, input_ids: Tensor) -> Prefix:
        """Compute a context once, and keep its state on the stages, for `prefix=` in any number of later calls.

        Args:
            input_ids: `[tokens]` or `[1, tokens]`, without padding.
        """
        return prefill(of_language_model(self._runner), self._call({}, "score"), input_ids)

    def _call(self, arguments: Arguments, method: str = "forward") -> Call:
        inputs = {name: value for name, value in arguments.items() if name != "return_dict"}
        given = take_settings(inputs)
        size = self.micro_batch_size if given["micro_batch_size"] is None else given["micro_batch_size"]
        check_micro_batch_size(size)
        return Call(
            inputs=inputs,
            method=method,
            micro_batch_size=size,
            sets_micro_batch_size=given["micro_batch_size"] is not None,
            output_device=self._output_device,
            return_logits=self.return_logits if given["return_logits"] is None else given["return_logits"],
            num_items_in_batch=given["num_items_in_batch"],
            row_seeds=given["row_seeds"],
        )

    def _serve(self, module: nn.Module, backbone: str | None, arguments: Callable[[], Arguments]) -> ModelOutput | None:
        return serve_inner_call(self, of_language_model(self._runner), self._call, module, backbone, arguments)

    def __repr__(self) -> str:
        return f"ShardedModel({self.module!r})" + ("" if self.plan is None else f"\n{self.plan}")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., object], tuple[object, ...]]:
        """A copy is sharded anew from a copy of the wrapped model."""
        check_copyable(self._runner)
        stages = self.plan or list(zip(self._runner.devices, self.stages, strict=True))
        options = {name: getattr(self, name) for name in self._OWN}
        return _rebuilt, (None if self.plan is None else self.module, stages, options)


def _rebuilt(model: nn.Module | None, stages: Stages | Plan | None, options: _Settings) -> ShardedModel:
    return ShardedModel(model, stages=stages, **options)
