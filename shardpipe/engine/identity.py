"""Passing for the wrapped model. With a plain wrapper, `Trainer` runs, and silently miscounts labels and keys."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from shardpipe.engine.runtime.adapters import adapter_objection, is_peft, outer_prompt
from shardpipe.partition.placement import as_device

# What the base class defines would hide the wrapped model's own, and `__getattr__` would never be asked.
_INHERITED = frozenset(name for name in dir(PreTrainedModel) if name[:2] != "__" and not hasattr(nn.Module, name))


class WrappedModel(PreTrainedModel):
    """Shares the wrapped model's children and weights under their own names, and forwards all other attributes."""

    _OWN: tuple[str, ...] = ()  # Attributes that stay with the wrapper.

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        self.__dict__.update({name: vars(module)[name] for name in shared}, module=module)
        del self.__dict__["training"]
        if "name_or_path" in vars(module):
            self.__dict__["name_or_path"] = module.name_or_path

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        defined = {name for base in cls.__mro__ if issubclass(base, WrappedModel) for name in vars(base)}
        for name in _INHERITED - (defined - {"config_class"}) - {"_abc_impl"}:
            setattr(cls, name, _Forwarded(name))
        for name in vars(cls).keys() & {"forward_backward", "score"}:
            setattr(cls, name, _ThroughPeft(vars(cls)[name]))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`Trainer` asks `isinstance(model, PeftModel)` to shift labels and resume; pipelines read the class's name."""
        module = vars(self).get("module")
        return type(module if is_peft(module) or isinstance(module, PreTrainedModel) else self)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.module)})

    @property
    def name_or_path(self) -> Any:
        return self.module.name_or_path

    @name_or_path.setter
    def name_or_path(self, value: Any) -> None:
        self.module.name_or_path = self.__dict__["name_or_path"] = value  # PEFT looks for it there.

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or name[:2] == "__":
            raise AttributeError(name)
        return getattr(vars(self)["module"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        # accelerate puts its own `forward` on what it is given, which must not reach the wrapped model.
        is_own = (
            name in self._OWN or name in vars(self) or name in ("forward", "_original_forward", "_compiled_call_impl")
        )
        if "module" not in vars(self) or is_own:
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self.module, name)

    def _get_name(self) -> str:
        return self.module._get_name()

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        """A model without an encoder returns itself, and PEFT takes any other answer for an encoder."""
        encoder = self.module.get_encoder(modality)
        return self if encoder is self.module else encoder

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if device is not None and set(self._runner.devices) != {as_device(_with_index(device))}:
            raise RuntimeError(
                "a ShardedModel cannot be moved to one device: its stages are placed already, and it takes inputs "
                "from any device. To place it otherwise, call ShardedModel(model.module, stages=...)."
            )
        self.module.to(*args, **kwargs)
        return self

    def cuda(self, device: torch.device | int | None = None) -> Self:
        return self.to(torch.device("cuda", device) if isinstance(device, int) else device or "cuda")

    def cpu(self) -> Self:
        return self.to("cpu")


def _with_index(device: torch.device) -> torch.device:
    """To torch, a bare "cuda" is the current device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device.index is None and accelerator is not None and device.type == accelerator.type:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


class _Forwarded:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: WrappedModel | None, owner: type) -> Any:
        return getattr(PreTrainedModel if wrapper is None else wrapper.module, self._name)


class _ThroughPeft:
    """A method that a PEFT model made after sharding hands on to us, without its prompt and without naming itself."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    @torch.compiler.disable  # It would hide the stack.
    def __get__(self, model: WrappedModel | None, owner: type) -> Any:
        if model is not None and torch.compiler.is_compiling():  # Compiled code would skip the PEFT model's lookup.
            raise torch._dynamo.exc.Unsupported("a sharded model's methods are looked up in plain Python")
        method = self._method.__get__(model, owner)
        # The only trace of the wrapper is its `__getattr__` on the stack, with its tuner's in between.
        frame: Any = sys._getframe(2)  # Past the decorator.
        while frame.f_code.co_name == "__getattr__" and not is_peft(frame.f_locals.get("self")):
            frame = frame.f_back
        if frame.f_code.co_name != "__getattr__":
            return method
        wrapper = frame.f_locals["self"]

        @wraps(method)
        def with_prompt(*args: Any, prompt_embeds: Any = None, **kwargs: Any) -> Any:
            if objection := adapter_objection(wrapper):
                raise ValueError(f"this model cannot run as stages, as {objection}: add the adapter before sharding.")
            return method(*args, prompt_embeds=outer_prompt(wrapper, prompt_embeds), **kwargs)

        return with_prompt
