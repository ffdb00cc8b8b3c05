"""One look over the model before each call: users change modules, flags and hooks whenever they like."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from shardpipe.engine.runtime.adapters import is_peft
from shardpipe.partition.copies import HOOK_TABLES

_LIBRARIES = {"transformers", "peft", "accelerate", "torch", "shardpipe"}
_BY_ROW = {"adapter_names", "alora_offsets"}
_SETTINGS = (bool, int, float, str, type(None))


@dataclass
class Survey:
    structure: list[Any]  # When this changes, all that was learnt of the model is out of date.
    trained: list[bool]
    training: list[bool]
    hooked: set[nn.Module]  # By anyone.
    user_hooked: set[nn.Module]
    has_row_hooks: bool  # PEFT's, which hold a value for each of the caller's rows.
    checkpointed: list[nn.Module]  # By transformers' own checkpointing.


def survey(model: nn.Module) -> Survey:
    result = Survey([], [], [], set(), set(), False, [])
    has_global_hooks = any(_any_is_users(getattr(torch_module, f"_global{table}").values()) for table in HOOK_TABLES)
    for module in model.modules():
        state = vars(module)
        patched = None if "forward" not in state or is_peft(module) else state["forward"]  # PEFT swaps its own.
        result.structure.append((module, state.get("_compiled_call_impl"), patched))
        result.training.append(module.training)
        for weight in module._parameters.values():
            if weight is not None:
                result.structure.append((id(weight), weight.dtype, weight.device, weight.shape))
                result.trained.append(weight.requires_grad)
        hooks = [hook for table in HOOK_TABLES if state[table] for hook in state[table].values()]
        if hooks or has_global_hooks:
            result.hooked.add(module)
            if has_global_hooks or _any_is_users(hooks):
                result.user_hooked.add(module)
            result.has_row_hooks |= any(_BY_ROW & hook.keywords.keys() for hook in hooks if isinstance(hook, partial))
        if state.get("gradient_checkpointing"):
            result.checkpointed.append(module)
    return result


def settings(*holders: Any) -> list[Any]:
    """The plain attributes of models and configs, such as a soft-cap or the attention implementation."""
    return [
        item for each in holders for item in vars(each).items() if type(item[1]) in _SETTINGS and item[0] != "training"
    ]


def _any_is_users(hooks: Iterable[Any]) -> bool:
    for hook in hooks:
        if isinstance(hook, torch_module._WrappedHook):
            hook = hook.hook
        while isinstance(hook, partial):
            hook = hook.func
        if (getattr(hook, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
            return True
    return False
