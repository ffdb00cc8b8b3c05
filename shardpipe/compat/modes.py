"""torch's thread-local stacks of modes and hooks, which no public API reads or carries to another thread."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["ModeStacks", "TorchDispatchMode", "active_checkpoint", "outside_checkpoint", "outside_dispatch_modes"]
_HARMLESS_MODES = ("torch.utils._device", "torch.utils.flop_counter", "shardpipe.")


class ModeStacks:
    """The function modes, dispatch modes and saved-tensor hooks of the thread that makes it."""

    def __init__(self) -> None:
        self._function_modes = _get_current_function_mode_stack()
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        self._saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def apply(self, stack: ExitStack) -> None:
        """Make them hold in this thread, until `stack` is closed."""
        if self._saved_tensor_hooks is not None:
            stack.enter_context(saved_tensors_hooks(*self._saved_tensor_hooks))
        # Pushed and not entered: entering resets some modes, such as torch's counter of operations.
        for function_mode in self._function_modes:
            _push_mode(function_mode)
            stack.callback(_pop_mode)
        for dispatch_mode in self._dispatch_modes:
            _python_dispatch._push_mode(dispatch_mode)
            stack.callback(_python_dispatch._pop_mode, getattr(dispatch_mode, "_mode_key", None))


def has_changing_mode() -> bool:
    """Whether a function or dispatch mode is active that may change what an operation gives."""
    modes = (*_get_current_function_mode_stack(), *_python_dispatch._get_current_dispatch_mode_stack())
    return any(not type(mode).__module__.startswith(_HARMLESS_MODES) for mode in modes)


def outside_dispatch_modes() -> AbstractContextManager[object]:
    return _python_dispatch._disable_current_modes()


def active_checkpoint() -> str | None:
    """It knows saved tensors by the order in which they come, and stages that overlap change that order.

    A selective one knows the results of operations in the same way, also under `no_grad`.
    """
    is_active = (torch.is_grad_enabled() and _has_checkpoint_hooks()) or _is_checkpoint_selective()
    return "`torch.utils.checkpoint`" if is_active else None


@contextmanager
def outside_checkpoint() -> Iterator[None]:
    """For work that the checkpoint's second pass will not repeat, such as a probe."""
    with (
        saved_tensors_hooks(Tensor.detach, Tensor.detach) if _has_checkpoint_hooks() else nullcontext(),
        outside_dispatch_modes() if _is_checkpoint_selective() else nullcontext(),
    ):
        yield


@contextmanager
def saving_apart(claim: Callable[[Tensor], Callable[[], Tensor] | None]) -> Iterator[None]:
    """Autograd saves `claim(x)` in place of a tensor, and calls it in backward. With None, `x` is saved as usual.

    Nothing is claimed in a checkpoint, which saves nothing, nor under a transform, which allows no hooks.
    """
    outer = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def pack(x: Tensor) -> Callable[[], Tensor]:
        return claim(x) or (
            partial(_unchanged, x.detach(), x._version) if outer is None else partial(outer[1], outer[0](x))
        )

    is_possible = not torch._C._are_functorch_transforms_active()
    is_needed = torch.is_grad_enabled() and not _has_checkpoint_hooks()
    with saved_tensors_hooks(pack, operator.call) if is_possible and is_needed else nullcontext():
        yield


def _unchanged(x: Tensor, version: int) -> Tensor:
    """With hooks, autograd leaves this check out."""
    if x._version != version:
        raise RuntimeError("a tensor that backward needs has been modified by an inplace operation: change a copy.")
    return x


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Once the backward that this thread is in has ended, unless it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _is_checkpoint_selective() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def _has_checkpoint_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint"
