"""What happens when a module is called: its wrapper, then its hooks, then its forward.

`Module.compile` keeps its wrapper in a private slot. What we put there runs outside the user's hooks, and torch leaves
it out of copies and pickles. No public API offers both.
"""

import traceback
from collections.abc import Callable
from types import TracebackType

from torch import nn
from torch.nn.modules import module as torch_module

WRAPPER_SLOT = "_compiled_call_impl"
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
Run = Callable[..., object]


def wrapper_of(module: nn.Module) -> Run | None:
    return vars(module).get(WRAPPER_SLOT)


def set_wrapper(module: nn.Module, wrapper: Run | None) -> None:
    setattr(module, WRAPPER_SLOT, wrapper)


def drop_wrapper(copy: nn.Module) -> None:
    """For a copy of a module, whose wrapper would call the original."""
    vars(copy).pop(WRAPPER_SLOT, None)


def unwrapped(module: nn.Module) -> Run:
    """Runs the module's hooks and forward, and not its wrapper."""
    return module._call_impl


def running_modules(trace: TracebackType | None) -> list[nn.Module]:
    """Those whose calls an error came through, outermost first."""
    # Only these frames are read: Python keeps a copy of the locals read, and one that held the error would be a cycle.
    calls = (frame for frame, _ in traceback.walk_tb(trace) if frame.f_code.co_name == "_call_impl")
    return [owner for frame in calls if isinstance(owner := frame.f_locals.get("self"), nn.Module)]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def global_hook_tables() -> list[dict[object, object]]:
    """The live tables of the hooks that fire for every module."""
    return [getattr(torch_module, f"_global{table}") for table in HOOK_TABLES]


def as_registered(hook: object) -> object:
    """The function that the user gave: torch wraps some backward hooks."""
    return hook.hook if isinstance(hook, torch_module._WrappedHook) else hook


def is_compiled(module: nn.Module) -> bool:
    """By `Module.compile`, `torch.compile(module)`, or a compiled `forward`. Our wrappers keep the first as `inner`."""
    wrapper = wrapper_of(module)
    calls = getattr(wrapper, "inner", wrapper), vars(module).get("forward")
    return any(hasattr(call, "_torchdynamo_orig_callable") for call in calls) or "_orig_mod" in module._modules
