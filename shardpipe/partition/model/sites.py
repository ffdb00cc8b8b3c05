"""A place in a forward where a tensor can be read or replaced: a module's input, or one of its outputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardpipe.compat.known_hooks import record_last
from shardpipe.partition.model.wiring import Arguments, arguments_of

Act = Callable[[object], Tensor | None]  # A tensor that it returns takes the value's place.


class Site(NamedTuple):
    module: str
    is_input: bool = False
    entry: int = 0  # Of an output that is a tuple.

    def __str__(self) -> str:
        return f"the {'input' if self.is_input else 'output'} of {self.module}"


def hook_at(site: Site, module: nn.Module, act: Act) -> RemovableHandle:
    if site.is_input:
        return module.register_forward_pre_hook(partial(_at_input, act), with_kwargs=True)
    handle = module.register_forward_hook(partial(_at_output, act, site.entry))
    record_last(module)
    return handle


def _at_input(
    act: Act, _module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    arguments = arguments_of(args, kwargs)
    key = _input_key(arguments)
    if (new := act(arguments.get(key))) is None:
        return None
    arguments[key] = new
    return tuple(arguments[i] for i in range(len(args))), {name: arguments[name] for name in kwargs}


def _input_key(arguments: Arguments) -> int | str:
    tensors = (key for key, value in arguments.items() if isinstance(value, Tensor))
    return "hidden_states" if "hidden_states" in arguments else next(tensors, 0)


def _at_output(act: Act, entry: int, _module: nn.Module, _args: object, output: object) -> object:
    if not isinstance(output, tuple | list) or not output:
        return act(output)
    new = act(output[entry])
    return None if new is None else type(output)([*output[:entry], new, *output[entry + 1 :]])
