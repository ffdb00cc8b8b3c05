"""Refusing a backward through quantized layers that would pass on no gradient, or a wrong one."""

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from shardpipe.compat.calls import set_wrapper, unwrapped, wrapper_of
from shardpipe.engine.runtime.block_wrapper import BlockWrapper
from shardpipe.partition.model.replay import first_output


def refuse_backward(model: nn.Module, reasons: Mapping[str, str]) -> None:
    """Make a backward that reaches one of the named modules raise, and free all others."""
    for name, module in model.named_modules():
        wrapper = wrapper_of(module)
        inner = wrapper.inner if isinstance(wrapper, BlockWrapper) else wrapper
        if name not in reasons and not isinstance(inner, _Barrier):
            continue
        inner = inner.inner if isinstance(inner, _Barrier) else inner
        if name in reasons:
            message = (
                f"no gradient can pass through {name} ({type(module).__name__}), because {reasons[name]}. Load the "
                "weights dequantized or in a format that trains, such as NF4, or train only what comes after it."
            )
            inner = _Barrier(module, inner, message)
        if isinstance(wrapper, BlockWrapper):
            wrapper.inner = inner
        else:
            set_wrapper(module, inner)


class _Barrier:
    """Sits where a block wrapper would. It raises only in backward, since a graph may never be used."""

    def __init__(self, module: nn.Module, inner: Callable[..., object] | None, message: str) -> None:
        self._module, self.inner, self._message = weakref.ref(module), inner, message

    def for_copy(self, copy: nn.Module) -> "_Barrier":
        return _Barrier(copy, None, self._message)

    def __call__(self, *args: object, **kwargs: object) -> object:
        module = self._module()
        assert module is not None
        output = (self.inner or unwrapped(module))(*args, **kwargs)
        sources = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.requires_grad]
        if not sources or not torch.is_grad_enabled():
            return output
        barred = _Refusal.apply(self._message, first_output(output), *sources)
        return type(output)([barred, *output[1:]]) if isinstance(output, tuple | list) else barred


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, message: str, output: Tensor, *_sources: Tensor) -> Tensor:
        vars(ctx)["message"] = message
        return output.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, *_grads: Tensor) -> None:
        raise RuntimeError(vars(ctx)["message"])
