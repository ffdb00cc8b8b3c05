"""Quantized layers, which keep tensors that torch does not know of and call kernels that are not torch's."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

_QUANTIZERS = ("bitsandbytes.", "transformers.integrations.")
_STATE_HOLDERS = ("bitsandbytes", "triton_kernels")  # In the name of the module that defines their class.


def is_quantized(module: nn.Module) -> bool:
    """Of the module itself, not its children."""
    origin = type(module).__module__
    if origin.startswith(_QUANTIZERS) and origin != "transformers.integrations.hub_kernels":
        return True
    return any(not x.is_floating_point() or x.itemsize == 1 for x in module.parameters(recurse=False))


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """The shape that a quantized linear layer's weight has once it is dequantized. None for any other module."""
    outputs, inputs = getattr(module, "out_features", None), getattr(module, "in_features", None)
    if not isinstance(outputs, int) or not isinstance(inputs, int) or module._modules:
        return None
    stored_bytes = sum(x.nbytes for x in (*module.parameters(), *module.buffers()))
    return (outputs, inputs) if stored_bytes < 2 * outputs * inputs else None  # Less than half precision would take.


def keep_differentiable(module: nn.Module) -> None:
    """On some CPUs, bitsandbytes reorders 4-bit weights for a kernel with no backward at the first no-grad forward."""
    vars(module)["support_avx512bf16_for_cpu"] = False
    if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
        module.state_dict()  # Its only public way to undo the reordering.


def undo_cpu_order(weight: nn.Parameter) -> None:
    """bitsandbytes reorders a 4-bit weight for some CPUs, and no other device's kernel looks for that."""
    if getattr(state := getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
        from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

        weight.data, _ = _convert_weight_packed_for_cpu_inverse(weight.data, state)  # type: ignore[arg-type]


def move_state(owners: Iterable[object], move: Callable[[Tensor], Tensor]) -> None:
    """Move the tensors that are plain attributes of `owners`, or of the quantizer's objects that they hold."""
    pending, seen = list(owners), set()
    while pending:
        owner = pending.pop()
        seen.add(id(owner))
        for name, value in list(vars(owner).items()):
            if isinstance(value, Tensor):
                vars(owner)[name] = move(value)
            elif _holds_state(value) and id(value) not in seen:
                pending.append(value)


def _holds_state(value: object) -> bool:
    is_quantizers = any(package in type(value).__module__ for package in _STATE_HOLDERS)
    return is_quantizers and hasattr(value, "__dict__") and not isinstance(value, nn.Module)


def keep_deepgemm_to_one_device(devices: dict[nn.Module, torch.device]) -> None:
    """Its kernels are bound to the GPU that first ran them, and give garbage on another.

    transformers sets this flag when it loads FP8 layers onto several GPUs, but knows nothing of a later move.
    """
    users = {module: device for module, device in devices.items() if hasattr(module, "_deepgemm_disabled")}
    if len({device for device in users.values() if device.type != "cpu"}) > 1:
        for module in users:
            vars(module)["_deepgemm_disabled"] = True
