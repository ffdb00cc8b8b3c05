"""From the last hidden state to logits and losses, at only the positions that need them."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.runtime.frames import Execution
from shardpipe.kernels import cross_entropy
from shardpipe.kernels.sizes import rounded_size
from shardpipe.partition.decision import Decision


class Head:
    """What is left to do where the states are logits already, as on the direct path."""

    is_plain = True  # What is left of it has no adapter.

    def logits(self, picked: Tensor) -> Tensor:
        """For some of a piece's states."""
        return picked

    def losses(
        self, stage: int, states: Tensor, index: Tensor, targets: Tensor, *, summed: bool
    ) -> tuple[Tensor, Tensor]:
        """The sum and the losses. With `summed` only the sum has a gradient, which saves a trained head work."""
        logits = self.logits(states.index_select(0, index))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return losses.sum(), losses.detach() if summed else losses


def head_runs_whole(assembly: Assembly, decision: Decision) -> bool:
    """At every position, as a hook or an observer on it needs. So does dropout inside it, such as LoRA's."""
    facts = decision.facts
    has_dropout = assembly.probes.head_form is None and bool(facts.train_mode and facts.train_mode.dropout)
    return facts.watching.head or "fused_head" in facts.switched_off or has_dropout


class ModelHead(Head):
    """The model's head, for one pipelined job."""

    def __init__(self, assembly: Assembly, execution: Execution, decision: Decision) -> None:
        self._assembly, self._module = assembly, assembly.anatomy.head_module
        self._execution, self._triton = execution, decision.allows("triton")
        self._runs_whole = head_runs_whole(assembly, decision)
        self._form = assembly.probes.head_form if decision.allows("fused_head") else None
        self.is_plain = self._form is not None or self._runs_whole

    @cached_property
    def _after(self) -> Callable[[Tensor], Tensor]:
        return self._assembly.model_after_blocks(after_head=True)

    def prepare(self, device: torch.device) -> None:
        """Before the stages start: the kernel's first use checks it, which waits for the device."""
        if self._form is not None and self._triton and not (weight := self._module.get_parameter("weight")).is_meta:
            is_cast = torch.is_autocast_enabled(device.type)
            cross_entropy.prepare(device, torch.get_autocast_dtype(device.type) if is_cast else weight.dtype)

    def whole_logits(self, hidden: Tensor) -> Tensor:
        return self._after(self._module(hidden))

    def states(self, hidden: Tensor) -> Tensor:
        """[rows * tokens, ...]: what `logits` and `losses` pick positions from."""
        return (self.whole_logits(hidden) if self._runs_whole else hidden).flatten(0, 1)

    def logits(self, picked: Tensor) -> Tensor:
        if self._runs_whole:
            return picked
        if not len(picked):  # Models reshape with -1, which fails on nothing.
            return self.whole_logits(functional.pad(picked, (0, 0, 0, 1))[:, None])[:0, 0]
        return self.whole_logits(picked[:, None])[:, 0]

    def losses(
        self, stage: int, states: Tensor, index: Tensor, targets: Tensor, *, summed: bool
    ) -> tuple[Tensor, Tensor]:
        if self._form is None:
            return super().losses(stage, states, index, targets, summed=summed)
        assert isinstance(self._module, nn.Linear)
        fused = cross_entropy.summed_linear_cross_entropy if summed else cross_entropy.linear_cross_entropy
        tied, own = self._execution.tied_weights[stage], (self._module.weight, self._module.bias)
        weight, bias = (x if x is None else self._execution.use(tied.get(x, x)) for x in own)
        result = fused(
            _picked(states, index),
            weight,
            targets,
            bias=bias,
            scale=self._form.scale,
            softcap=self._form.softcap,
            use_triton=self._triton,
        )
        return (result.sum(), result) if isinstance(result, Tensor) else result


def _picked(states: Tensor, index: Tensor) -> Tensor:
    """On an accelerator, into a buffer of one of a few sizes: ever-new ones fragment its allocator."""
    count = len(index)
    spare = 0 if states.is_cpu else rounded_size(count) - count
    if not spare:
        return states.index_select(0, index)
    return states.index_select(0, functional.pad(index, (0, spare)))[:count]
