"""Passing for a wrapped model. With a plain wrapper, `Trainer` runs, and silently miscounts labels and keys."""

from typing import Any, Self

from torch import Tensor, nn
from transformers import PreTrainedModel

from shardpipe.compat.calls import WRAPPER_SLOT
from shardpipe.compat.peft_models import is_peft

# What the base class defines would hide the wrapped model's own, and `__getattr__` would never be asked.
_INHERITED = frozenset(name for name in dir(PreTrainedModel) if name[:2] != "__" and not hasattr(nn.Module, name))


class Disguise(PreTrainedModel):
    """Shares the wrapped model's children and weights under their own names, and forwards all other attributes."""

    _OWN: tuple[str, ...] = ()  # Attributes that stay with the wrapper.

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        self.__dict__.update({name: vars(module)[name] for name in shared}, module=module)
        del self.__dict__["training"]
        if "name_or_path" in vars(module):
            self.__dict__["name_or_path"] = module.name_or_path

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        defined = {name for base in cls.__mro__ if issubclass(base, Disguise) for name in vars(base)}
        for name in _INHERITED - (defined - {"config_class"}) - {"_abc_impl"}:
            setattr(cls, name, _Forwarded(name))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`Trainer` asks `isinstance(model, PeftModel)` to shift labels and resume; pipelines read the class's name."""
        module = vars(self).get("module")
        return type(module if is_peft(module) or isinstance(module, PreTrainedModel) else self)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.module)})

    @property
    def name_or_path(self) -> str:
        return self.module.name_or_path

    @name_or_path.setter
    def name_or_path(self, value: str) -> None:
        self.module.name_or_path = self.__dict__["name_or_path"] = value  # PEFT looks for it there.

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401 (each model has attributes of its own)
        if "module" not in vars(self) or name[:2] == "__":
            raise AttributeError(name)
        return getattr(vars(self)["module"], name)

    def __setattr__(self, name: str, value: object) -> None:
        # accelerate puts its own `forward` on what it is given, which must not reach the wrapped model.
        is_own = name in self._OWN or name in vars(self) or name in ("forward", "_original_forward", WRAPPER_SLOT)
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

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, Tensor]:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: object, **kwargs: object) -> tuple[list[str], list[str]]:
        return self.module.load_state_dict(*args, **kwargs)


class _Forwarded:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Disguise | None, owner: type) -> object:
        return getattr(PreTrainedModel if wrapper is None else wrapper.module, self._name)
