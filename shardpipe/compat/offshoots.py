"""A tensor that notices when its gradient is asked for. It leans on which calls reach `__torch_function__`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

OnAsked = Callable[[], Callable[[], object]]  # It returns what to call when the gradient is no longer wanted.


class Offshoot(Tensor):
    """A copy of an activation. The model went on from the original, so no gradient of its results passes here."""

    on_asked: OnAsked

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        asked = args[1] if func is torch.autograd.grad else args[:1] if func in _ASKING else ()
        with ExitStack() as stack:
            for x in asked if isinstance(asked, Sequence) else (asked,):
                if isinstance(x, Offshoot):
                    withdraw = x.on_asked()
                    if func is torch.autograd.grad:  # The others also ask for each later backward.
                        stack.callback(withdraw)
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())  # Results are plain tensors.
            if func in _AS_PLAIN and isinstance(args[0], Offshoot):
                args = (args[0].as_subclass(Tensor), *args[1:])
            return func(*args, **(kwargs or {}))


_ASKING = (Tensor.retain_grad, Tensor.register_hook)
_AS_PLAIN = (Tensor.__repr__, Tensor.__reduce_ex__)


def offshoot(x: Tensor, on_asked: OnAsked) -> Tensor:
    result = x.as_subclass(Offshoot)
    result.on_asked = on_asked
    return result
