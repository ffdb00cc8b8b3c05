"""Calls of a model's inner modules that hold all its blocks, such as `model.model(ids)` or `model.get_decoder()(ids)`.

Tools make them to apply a head of their own. A wrapper on each such module hands the call to the runner. So does
one on the wrapped model itself, for a call that an open `capture` or `intervene` must reach.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.compat.calls import Run, set_wrapper, unwrapped, wrapper_of
from shardpipe.partition.model.anatomy import Anatomy, keywords_of
from shardpipe.partition.model.tasks import LAST_STATE

Arguments = dict[str, object]
# Given a module, its name if it is a backbone, and a reader of the call's arguments: the call's output, or None if the
# module's own forward must take the call.
Serve = Callable[[nn.Module, str | None, Callable[[], Arguments]], ModelOutput | None]
# True inside a forward that takes its course, as `model.module(ids)` does. False inside one whose backbone is served.
_IS_PLAIN: ContextVar[bool | None] = ContextVar("is_plain", default=None)
FIRST_COLUMN = "_shardpipe_first_column"  # A keyword for a backbone: where its last hidden state is to begin.
_AXES = {"input_ids": (2,), "inputs_embeds": (3,), "position_ids": (2,), "attention_mask": (2, 4)}
_FOR_THE_HEAD = ("labels", "logits_to_keep", "num_items_in_batch")  # A backbone ignores them.


def serve_backbones(model: nn.Module, anatomy: Anatomy, serve: Serve) -> None:
    """`serve` is a bound method, whose object is not kept alive."""
    for module in {model, anatomy.model}:
        _Entrance(module, None, serve)
    path = anatomy.block_list.split(".")
    for name in (".".join(path[:depth]) for depth in range(1, len(path))):
        if "input_ids" in keywords_of(anatomy.module(name)):
            _Entrance(anatomy.module(name), name, serve)


@contextmanager
def backbones_served(are_served: bool) -> Iterator[None]:
    token = _IS_PLAIN.set(not are_served)
    try:
        yield
    finally:
        _IS_PLAIN.reset(token)


def is_served(module: nn.Module) -> bool:
    return isinstance(entrance := wrapper_of(module), _Entrance) and entrance.name is not None


def odd_argument(inputs: dict[str, object]) -> str | None:
    """The first that is in a form that only the model knows, such as positions with several axes."""
    given = ((name, x) for name in _AXES if (x := inputs.get(name)) is not None)
    return next((name for name, x in given if not isinstance(x, Tensor) or x.ndim not in _AXES[name]), None)


class _Entrance:
    """Sits where a block wrapper would. Without a `name`, the module is the whole model."""

    def __init__(self, module: nn.Module, name: str | None, serve: Serve) -> None:
        self._module, self.name, self._serve = weakref.ref(module), name, weakref.WeakMethod(serve)
        earlier = wrapper_of(module)
        self.inner: Run | None = earlier.inner if isinstance(earlier, _Entrance) else earlier  # If compiled.
        set_wrapper(module, self)

    def __call__(self, *args: object, **kwargs: object) -> object:
        first = None if self.name is None else kwargs.pop(FIRST_COLUMN, None)
        output = self._output(args, kwargs)
        if first is not None:
            assert isinstance(output, ModelOutput)
            output[LAST_STATE] = output[LAST_STATE][:, first:]
        return output

    def _output(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        module, serve, is_plain = self._module(), self._serve(), _IS_PLAIN.get()
        assert module is not None
        may_serve = is_plain is None if self.name is None else not is_plain
        if serve is not None and may_serve:
            output = serve(module, self.name, partial(self._by_name, module, args, kwargs))
            if output is not None:
                as_dict = kwargs.get("return_dict")
                default = getattr(getattr(module, "config", None), "return_dict", True)
                return output if (default if as_dict is None else as_dict) else output.to_tuple()
        with backbones_served(self.name is None and is_plain is False):
            return (self.inner or unwrapped(module))(*args, **kwargs)

    def _by_name(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        if "prompt_embeds" in kwargs:
            raise TypeError(
                f"{type(module).__name__} takes no `prompt_embeds`: call the whole model, and `capture` the final norm."
            )
        positional = inspect.signature(module.forward).bind_partial(*args).arguments if args else {}
        left_out = ("return_dict", *(() if self.name is None else _FOR_THE_HEAD))
        return {name: x for name, x in dict(**positional, **kwargs).items() if name not in left_out}
