"""From the last hidden state to logits and losses, at only the positions that need them."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.joiner import cross_entropies
from shardpipe.engine.runtime.frames import Call
from shardpipe.kernels import cross_entropy
from shardpipe.kernels.sizes import rounded_size


class Head:
    """The head for one call. `is_watched`: a hook or an observer on it must see every position."""

    def __init__(self, assembly: Assembly, call: Call, fast_paths: FastPaths, *, is_watched: bool) -> None:
        self._assembly, self._module = assembly, assembly.anatomy.module(assembly.anatomy.head or "")
        self.vocab_size = assembly.anatomy.vocab_size
        self._form = assembly.probes.head_form
        self._triton = fast_paths.triton
        # Dropout inside a head, as LoRA's, is keyed by row and position.
        self.runs_whole = is_watched or not fast_paths.fused_head or (self._form is None and call.seeds is not None)
        self.is_fused = self._form is not None and not self.runs_whole
        self.is_plain = self._form is not None or self.runs_whole  # What is left of it after `states` has no adapter.
        self._call = call

    @cached_property
    def _after(self) -> Callable[[Tensor], Tensor]:
        return self._assembly.model_after_blocks(after_head=True)

    def prepare(self, device: torch.device) -> None:
        """Before the stages start: the kernel's first use checks it, which waits for the device."""
        if self.is_fused and self._triton and not (weight := self._module.get_parameter("weight")).is_meta:
            is_cast = torch.is_autocast_enabled(device.type)
            cross_entropy.prepare(device, torch.get_autocast_dtype(device.type) if is_cast else weight.dtype)

    def whole_logits(self, hidden: Tensor) -> Tensor:
        return self._after(self._module(hidden))

    def states(self, hidden: Tensor) -> Tensor:
        """[rows * tokens, ...]: what `logits` and `losses` pick positions from."""
        return (self.whole_logits(hidden) if self.runs_whole else hidden).flatten(0, 1)

    def logits(self, picked: Tensor) -> Tensor:
        """For some of `states`."""
        if self.runs_whole:
            return picked
        if not len(picked):  # Models reshape with -1, which fails on nothing.
            return self.whole_logits(functional.pad(picked, (0, 0, 0, 1))[:, None])[:0, 0]
        return self.whole_logits(picked[:, None])[:, 0]

    def losses(
        self, stage: int, states: Tensor, index: Tensor, targets: Tensor, *, summed: bool
    ) -> tuple[Tensor, Tensor]:
        """The sum and the losses. With `summed` only the sum has a gradient, which saves a trained head work."""
        if self._form is None or not self.is_fused:
            losses = cross_entropies(self.logits(states.index_select(0, index)), targets)
            return losses.sum(), losses.detach() if summed else losses
        assert isinstance(self._module, nn.Linear)
        fused = cross_entropy.summed_linear_cross_entropy if summed else cross_entropy.linear_cross_entropy
        tied, own = self._call.tied_weights[stage], (self._module.weight, self._module.bias)
        weight, bias = (x if x is None else self._call.use(tied.get(x, x)) for x in own)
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
