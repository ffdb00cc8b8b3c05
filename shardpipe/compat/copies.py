"""Copies of modules that share the real weights, so that parts can be swapped without touching the model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from shardpipe.compat.calls import HOOK_TABLES, drop_wrapper, set_wrapper, wrapper_of
from shardpipe.compat.trl_forward import patched_forward


class StandIn:
    """Takes a module's place: has its attributes, but a call goes to `function`."""

    def __init__(self, real: nn.Module, function: Callable[..., object]) -> None:
        self._real = real
        self._function = function

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._function(*args, **kwargs)


Part = nn.Module | StandIn


def shallow_copy(module: nn.Module) -> nn.Module:
    """A copy without hooks whose children and tensors can be replaced."""
    result = object.__new__(type(module))  # Not `copy.copy`, which parametrized modules refuse.
    vars(result).update(vars(module))
    drop_wrapper(result)
    if "forward" in vars(module) and patched_forward(module) is None:  # It would run the original.
        del vars(result)["forward"]
    for table in ("_modules", "_parameters", "_buffers"):
        vars(result)[table] = dict(vars(module)[table])
    for table in HOOK_TABLES:
        vars(result)[table] = type(vars(module)[table])()
    return result


def twin(module: nn.Module, swap: Callable[[Tensor], Tensor] | None = None, *, keep_hooks: bool = False) -> nn.Module:
    """A copy of a whole tree of modules, with `swap(tensor)` for each parameter and buffer."""
    result = shallow_copy(module)
    for name, child in module._modules.items():
        if child is not None:
            copy = result._modules[name] = twin(child, swap, keep_hooks=keep_hooks)
            if keep_hooks and (for_copy := getattr(wrapper_of(child), "for_copy", None)):
                set_wrapper(copy, for_copy(copy))
    if swap is not None:
        for table in (vars(result)["_parameters"], vars(result)["_buffers"]):
            table.update({name: swap(tensor) for name, tensor in table.items() if tensor is not None})
    if not keep_hooks:  # transformers collects hidden states through hooks, which it then puts on the copy anew.
        vars(result).pop("_output_capturing_hooks_installed", None)
    else:
        for name in HOOK_TABLES:
            for key, hook in vars(module)[name].items():
                vars(result)[name][key] = partial(call_for, module, hook)
    return result


def call_for(real: nn.Module, hook: Callable[..., object], _copy: nn.Module, *args: object) -> object:
    """A hook is told of the module it was put on, which users look up by identity."""
    return hook(real, *args)


def with_parts(
    model: nn.Module, parts: Mapping[str, Part | Sequence[Part]], swap_buffer: Callable[[Tensor], Tensor] | None = None
) -> nn.Module:
    """A copy of `model` with the named submodules replaced. Only their ancestors are copied."""
    ancestors = {"": shallow_copy(model)}
    for name, part in parts.items():
        path = name.split(".")
        for depth in range(1, len(path)):
            own, parent = ".".join(path[:depth]), ancestors[".".join(path[: depth - 1])]
            if own not in ancestors:
                ancestors[own] = parent._modules[path[depth - 1]] = shallow_copy(model.get_submodule(own))
        parent = ancestors[".".join(path[:-1])]
        if isinstance(part, list):  # Tools that walk a module's children cannot take one.
            del parent._modules[path[-1]]
            vars(parent)[path[-1]] = part
        else:
            vars(parent)["_modules"][path[-1]] = part
    if swap_buffer is not None:
        for copied in ancestors.values():
            copied._buffers.update({key: swap_buffer(b) for key, b in copied._buffers.items() if b is not None})
    return ancestors[""]
