"""Quantized layers, which keep tensors that torch does not know of and call kernels that are not torch's."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor, nn

from shardpipe.compat.copies import twin

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.quantizers import HfQuantizer

_Module = TypeVar("_Module", bound=nn.Module)
_QUANTIZERS = ("bitsandbytes.", "transformers.integrations.")
_STATE_HOLDERS = ("bitsandbytes", "triton_kernels")  # In the name of the module that defines their class.


def is_quantized(module: nn.Module) -> bool:
    """Of the module itself, not its children."""
    origin = type(module).__module__
    if origin.startswith(_QUANTIZERS) and origin != "transformers.integrations.hub_kernels":
        return True
    weights = (x for x in module._parameters.values() if x is not None)
    return any(not x.is_floating_point() or x.itemsize == 1 or is_torchao(x) for x in weights)


def has_packed_weight(module: nn.Module) -> bool:
    """Of the module itself. A table of integers that is no quantizer's, such as a router's, does not count."""
    weights = list(module.parameters(recurse=False))
    is_narrow = (x.itemsize == 1 and x.dtype != torch.bool for x in weights)
    is_wrapped = (is_torchao(x) or "quant_state" in vars(x) for x in weights)
    is_in_words = linear_shape(module) and not all(x.is_floating_point() for x in own_tensors(module))  # As in GPTQ.
    return any(is_narrow) or any(is_wrapped) or bool(is_in_words)


def is_torchao(weight: Tensor) -> bool:
    """Such a weight has the shape and dtype of the unpacked one, and holds the packed tensors."""
    return type(weight).__module__.startswith("torchao.") and hasattr(weight, "__tensor_flatten__")


def follow_contents(module: nn.Module) -> None:
    """A weight of torchao's keeps its device when the tensors in it are moved, so it is made anew, in place."""
    for weight in list(filter(is_torchao, module.parameters())):
        moved = _rewrapped(weight, lambda inner: inner)
        if moved.device != weight.device:
            vars(moved).update(vars(weight))
            torch.utils.swap_tensors(weight, moved)


def _rewrapped(weight: Tensor, swap: Callable[[Tensor], object]) -> Tensor:
    names, context = weight.__tensor_flatten__()  # type: ignore[attr-defined]
    inner = {name: swap(getattr(weight, name)) for name in names}
    return weight.__tensor_unflatten__(inner, context, weight.shape, weight.stride())  # type: ignore[attr-defined]


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Those that take memory, of the module itself: parameters and buffers, and what a quantizer keeps beside them."""
    held = [
        *module._parameters.values(),
        *module._buffers.values(),
        *(vars(module).values() if is_quantized(module) else ()),
    ]
    return list({id(x): x for value in held for x in _tensors_in(value)}.values())


def _tensors_in(value: object) -> Iterator[Tensor]:
    is_wrapper = isinstance(value, Tensor) and is_torchao(value)
    if isinstance(value, Tensor) and not is_wrapper:
        yield value
    for inner in vars(value).values() if is_wrapper or _holds_state(value) else ():
        yield from _tensors_in(inner)


def memory_of(x: Tensor) -> Hashable:
    """Equal for two tensors that are one in memory, as an 8-bit weight of bitsandbytes and its `CB` are."""
    return (x.untyped_storage()._cdata, x.storage_offset(), x.shape) if x.dtype == torch.int8 else id(x)


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum({memory_of(x): x.nbytes for x in tensors}.values())


def with_tensors(
    module: _Module, swap: Callable[[Tensor], Tensor], *, keep_hooks: bool = False, skip: Tensor | None = None
) -> _Module:
    """A twin with `swap(x)` for each of `own_tensors` but `skip`, in an order that is the same for a twin of it."""
    copied = _Copier(swap, skip)
    result = twin(module, lambda x: cast(Tensor, copied(x)), keep_hooks=keep_hooks)
    for real, part in zip(_walked(module), _walked(result), strict=True):
        if is_quantized(real):
            vars(part).update({name: copied(value) for name, value in vars(real).items() if _is_state(value)})
    return cast(_Module, result)


def _walked(module: nn.Module) -> Iterator[nn.Module]:
    """Unlike `modules`, with one that is there twice listed twice, as it is in a twin."""
    yield module
    for child in module._modules.values():
        yield from () if child is None else _walked(child)


def _is_state(value: object) -> bool:
    return isinstance(value, Tensor) or _holds_state(value)


class _Copier:
    """Not a function that calls itself, which would be in a cycle, and so keep the copies alive."""

    def __init__(self, swap: Callable[[Tensor], Tensor], skip: Tensor | None) -> None:
        self._swap, self._skip = swap, skip
        self._copies: dict[int, object] = {}

    def __call__(self, value: object) -> object:
        if value is self._skip or not _is_state(value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value)
        return self._copies[id(value)]

    def _copy(self, value: object) -> object:
        if isinstance(value, Tensor) and is_torchao(value):
            return _rewrapped(value, self)
        if not isinstance(value, Tensor):
            result = object.__new__(type(value))
        elif _holds_state(value):
            result = Tensor._make_subclass(type(value), self._swap(value).detach(), value.requires_grad)
        else:
            return self._swap(value)
        # A 4-bit weight points back at its layer.
        vars(result).update({name: None if isinstance(x, nn.Module) else self(x) for name, x in vars(value).items()})
        return result


def quantize_on_meta(model: "PreTrainedModel", quantizer: "HfQuantizer") -> None:
    """Give the weights of a prepared model their packed shapes and their scales, as loading would."""
    for name, weight in list(model.named_parameters()):
        if _holds_state(weight):
            _quantize_on_meta(weight)
            state = vars(weight).get("quant_state")
            vars(model)["is_loaded_in_8bit" if state is None else "is_loaded_in_4bit"] = True  # For PEFT.
            if state is not None and state.nested:
                state.offset = torch.zeros((), device="cpu")  # `state_dict` reads its value.
        elif quantizer.param_needs_quantization(model, name):
            quantizer.get_quantize_ops().convert({name: weight}, model=model, full_layer_name=name, missing_keys=set())
    model.hf_quantizer = quantizer


def _quantize_on_meta(weight: nn.Parameter) -> None:
    """bitsandbytes keeps a table of codes for the whole process, on the device that first needed it."""
    from bitsandbytes.functional import create_dynamic_map, name2qmap

    if "dynamic" not in name2qmap:
        with torch.device("cpu"):
            name2qmap["dynamic"] = create_dynamic_map()
    weight._quantize("meta")  # type: ignore[attr-defined]  # Its `to` leaves a weight on `meta` as it is.


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """The shape that a quantized linear layer's weight has once it is dequantized. None for any other module."""
    outputs, inputs = getattr(module, "out_features", None), getattr(module, "in_features", None)
    if not isinstance(outputs, int) or not isinstance(inputs, int) or module._modules:
        return None
    stored_bytes = size_of(own_tensors(module))
    return (outputs, inputs) if stored_bytes < 2 * outputs * inputs else None  # Less than half precision would take.


def make_savable(model: nn.Module) -> None:
    """To save, transformers undoes each step of loading, and raises for one that puts a packed weight together."""
    from transformers.core_model_loading import ConversionOps

    def is_assembling(step: object) -> bool:
        ops = map(type, getattr(step, "operations", ()))
        own = (op for op in ops if "Deserialize" in op.__name__)
        return any(getattr(op, "reverse_op", None) is ConversionOps.reverse_op for op in own)

    if steps := vars(model).get("_weight_conversions"):
        vars(model)["_weight_conversions"] = [step for step in steps if not is_assembling(step)]


def misshapes_expert_scales(model: nn.Module) -> bool:
    """When it saves FP8 experts, transformers 5.17 takes their scales apart so that they cannot be loaded again."""
    has_experts = any(type(module).__name__ == "FP8Experts" for module in model.modules())
    return has_experts and not hasattr(getattr(model, "hf_quantizer", None), "serialized_names")


def mixes_rows(module: nn.Module) -> bool:
    """Whether a linear layer's own kernel rounds each token in a way that depends on the other tokens.

    LLM.int8 computes a feature in full precision for all tokens, if it is large in any of them. torchao can take one
    scale for the whole input from its largest value.
    """
    if type(module).__name__ == "Linear8bitLt":
        return bool(vars(module)["state"].threshold > 0)
    rounding = getattr(module.weight, "act_quant_kwargs", None)
    has_one_scale = type(getattr(rounding, "granularity", None)).__name__ == "PerTensor"
    is_measured = getattr(module.weight, "act_quant_scale", None) is None
    return (has_one_scale and is_measured) or getattr(rounding, "use_dynamic_per_tensor_scale", False)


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
