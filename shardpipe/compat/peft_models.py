"""Recognising a PEFT model, and finding one that has handed a call on without naming itself."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import torch
from torch import nn

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

LanguageModel: TypeAlias = "PreTrainedModel | PeftModel"
Method = Callable[..., object]
_LAYER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")


def is_peft(model: object) -> "TypeGuard[PeftModel]":
    """Without importing PEFT, which is optional and slow to import."""
    return isinstance(model, nn.Module) and hasattr(type(model), "active_peft_config")


def check_adapter_names() -> None:
    """`adapter_switches` would find nothing under a name that PEFT has changed."""
    if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        for name in (name for name in _LAYER_SWITCHES if not hasattr(tuners.BaseTunerLayer, name)):
            raise RuntimeError(
                f"this PEFT's layers have no `{name}`, by which shardpipe sees a switch of adapters: "
                "upgrade shardpipe, or install an older PEFT."
            )


def adapter_switches(module: nn.Module) -> str | None:
    """For one of PEFT's layers: which adapters are on, which are merged, and their scales. None for other modules."""
    state = vars(module)
    return repr(list(map(state.get, (*_LAYER_SWITCHES, "scaling")))) if "_active_adapter" in state else None


def train_only_adapters(model: "PeftModel") -> None:
    """Unfreeze the active adapters, and the biases that their config trains."""
    model.base_model._mark_only_adapters_as_trainable(model.get_base_model())
    model.set_requires_grad(model.active_adapters)


def calling_wrapper(model: nn.Module) -> "PeftModel | None":
    """The PEFT model with a prompt or prefix whose `forward` is calling `model` now. Only the stack tells of it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        wrapper = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if is_peft(wrapper) and wrapper.base_model is model:
            return wrapper
        frame = frame.f_back
    return None


class ThroughPeft:
    """A method that can tell when it was looked up through a PEFT model. It is then `adapt(that model, method)`.

    To `get_submodule`, by which PEFT finds layers, it gives way to a child of its name, such as a classifier's `score`.
    """

    def __init__(self, method: Method, adapt: "Callable[[PeftModel, Method], Method]") -> None:
        self._method, self._adapt = method, adapt

    @torch.compiler.disable  # It would hide the stack.
    def __get__(self, model: nn.Module | None, owner: type) -> Method:
        if model is not None and torch.compiler.is_compiling():  # Compiled code would skip the PEFT model's lookup.
            raise torch._dynamo.exc.Unsupported("a sharded model's methods are looked up in plain Python")
        method = self._method.__get__(model, owner)
        # The only trace of the PEFT model is its `__getattr__` on the stack, with its tuner's in between.
        frame: FrameType | None = sys._getframe(2)  # Past the decorator.
        wrapper = None
        while frame is not None and frame.f_code.co_name == "__getattr__":
            if wrapper is None and is_peft(caller := frame.f_locals.get("self")):
                wrapper = caller
            frame = frame.f_back
        if model is not None and frame is not None and frame.f_code is nn.Module.get_submodule.__code__:
            return getattr(model.module, self._method.__name__, method)
        return method if wrapper is None else self._adapt(wrapper, method)
