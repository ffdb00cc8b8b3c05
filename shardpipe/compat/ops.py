"""torch's operators that have no public name, and what it knows of an operator but does not publish."""

from collections.abc import Callable
from types import FunctionType

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._ops import OpOverload
from torch.nn import functional

Op = OpOverload  # What a dispatch mode is handed.


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def makes_one_result(op: Op) -> bool:
    """And writes to none of its arguments."""
    return len(op._schema.returns) == 1 and not op._schema.is_mutable


def multi_head_attention_in_modes() -> Callable[..., object]:
    """torch runs its own with the function mode off, which hides its dropout. This copy does not ask for modes."""
    own = functional.multi_head_attention_forward
    names = own.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(own.__code__, names, argdefs=own.__defaults__)


def safe_softmax(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """Over the last axis. Unlike softmax, it gives 0 and not NaN for a query that attends to nothing."""
    return torch._safe_softmax(scores, -1, dtype)


def add_all_(targets: list[Tensor], terms: list[Tensor]) -> None:
    """In one call, which Ctrl-C cannot cut short."""
    torch._foreach_add_(targets, terms)


def has_compiled() -> bool:
    """Any graph in this process. A compiled backward may overwrite its saved tensors, and so refuses `retain_graph`."""
    return counters["aot_autograd"]["total"] > 0


def forbid_address(x: Tensor) -> Tensor:
    """Asking where `x` or a view of it lies now raises, in Python and in C++. Every launch must first ask that."""
    torch._C._set_throw_on_mutable_data_ptr(x)
    return x


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_spectral_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.utils.parametrizations._SpectralNorm)


def target_device(*args: object, **kwargs: object) -> torch.device | None:
    """The device that `Module.to` would move to, given these arguments."""
    parse: Callable[..., tuple[torch.device | None, object, object, object]] = torch._C._nn._parse_to
    return parse(*args, **kwargs)[0]
