"""What torch, transformers, PEFT and TRL expect of a model, for one whose stages are placed already."""

from collections.abc import Callable
from functools import wraps
from typing import Self

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.compat.disguise import Disguise
from shardpipe.compat.ops import target_device
from shardpipe.compat.peft_models import Method, ThroughPeft, is_peft
from shardpipe.compat.trl_forward import is_trl_forward
from shardpipe.engine.interop.adapters import adapter_loss_objection, forward_objection, outer_prefix, outer_prompt
from shardpipe.engine.runners import AnyRunner
from shardpipe.partition.model.placement import as_device


class WrappedModel(Disguise):
    """Refuses to be moved, and takes the prompt of a PEFT model that was made after sharding."""

    _runner: AnyRunner

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for name in vars(cls).keys() & {"forward_backward", "score"}:
            setattr(cls, name, ThroughPeft(vars(cls)[name], _with_prompt_of))

    def __setattr__(self, name: str, value: object) -> None:
        """TRL's forward is kept aside, and ours calls it when asked to."""
        if name == "forward" and is_trl_forward(value, self):
            object.__setattr__(self, "_trl_forward", value)
        else:
            super().__setattr__(name, value)

    @property
    def _forward_for_trl(self) -> Callable[..., ModelOutput] | None:
        """Under a PEFT model, TRL puts its forward on the transformers model."""
        base = self.module.get_base_model() if is_peft(self.module) else self.module
        return vars(self).get("_trl_forward") or (
            self.module if is_trl_forward(vars(base).get("forward"), base) else None
        )

    def to(self, *args: object, **kwargs: object) -> Self:
        """As `nn.Module.to`, for a dtype. Another device raises, since the stages are placed already.

        Args:
            *args: As for `nn.Module.to`.
            **kwargs: As for `nn.Module.to`.
        """
        device = target_device(*args, **kwargs)
        if device is not None and set(self._runner.devices) != {as_device(_with_index(device))}:
            raise RuntimeError(
                "a ShardedModel cannot be moved to one device: its stages are placed already, and it takes inputs "
                "from any device. To place it otherwise, call ShardedModel(model.module, stages=...)."
            )
        self.module.to(*args, **kwargs)
        return self

    def cuda(self, device: torch.device | int | None = None) -> Self:
        """Raises unless every stage is on that GPU already.

        Args:
            device: The GPU. By default the current one.
        """
        return self.to(torch.device("cuda", device) if isinstance(device, int) else device or "cuda")

    def cpu(self) -> Self:
        """Raises unless every stage is on the CPU already."""
        return self.to("cpu")


def _with_index(device: torch.device) -> torch.device:
    """To torch, a bare "cuda" is the current device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device.index is None and accelerator is not None and device.type == accelerator.type:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _with_prompt_of(wrapper: nn.Module, method: Method) -> Method:
    """A PEFT model hands on the methods that it does not know, and leaves its prompt out."""

    @wraps(method)
    def with_prompt(*args: object, prompt_embeds: Tensor | nn.Module | None = None, **kwargs: object) -> object:
        objection = forward_objection(wrapper)
        if objection := objection or (None if kwargs.get("loss_fn") else adapter_loss_objection(wrapper)):
            raise ValueError(f"this model cannot run as stages, as {objection}: add the adapter before sharding.")
        if (prefix := outer_prefix(wrapper, kwargs.pop("prefix", None))) is not None:
            kwargs["prefix"] = prefix
        return method(*args, prompt_embeds=outer_prompt(wrapper, prompt_embeds), **kwargs)

    return with_prompt
