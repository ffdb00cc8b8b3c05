"""Finding the modules whose kernels have no backward, such as those of MXFP4 weights.

Autograd takes their results for constants. The residual stream still carries a gradient, so nothing raises.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardpipe.compat.quantizers import with_tensors
from shardpipe.partition.model.replay import first_output
from shardpipe.partition.weights.quantized_layers import Packed


def find_no_backward(model: PreTrainedModel, run: Callable[[], object] | None) -> dict[str, str]:
    """The reason, by module name. `run` calls `model`; without it only linear layers can be given an input."""
    suspects = {module: name for name, module in model.named_modules() if _is_suspect(module)}
    quantizer = getattr(model, "hf_quantizer", None)
    verdicts: dict[Hashable, str | None] = {}
    if quantizer is not None and not quantizer.is_trainable:
        reason = f"{type(quantizer).__name__} says that its weights cannot be trained through"
        verdicts = {
            _kind(module): reason for module in suspects if _is_quantized(module) and not isinstance(module, Packed)
        }

    def judge(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if _kind(module) not in verdicts and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            device = args[0].device  # The weights of an offloaded block are elsewhere.
            copy = with_tensors(module, lambda x: x.to(device))
            verdicts[_kind(module)] = _try_backward(copy, args[0], args[1:], kwargs)

    if suspects and run is not None:
        with ExitStack() as hooks:
            for module in suspects:
                hooks.enter_context(module.register_forward_pre_hook(judge, with_kwargs=True))
            run()
    for module in suspects if run is None else ():
        weight = next(_matrices(module), None)
        if hasattr(module, "in_features") and weight is not None and not weight.is_meta:
            judge(module, (torch.ones(1, 2, module.in_features, dtype=model.dtype, device=weight.device),), {})
    return {name: found for module, name in suspects.items() if (found := verdicts.get(_kind(module)))}


def _matrices(module: nn.Module) -> Iterator[Tensor]:
    return (x for x in (*module._parameters.values(), *module._buffers.values()) if x is not None and x.ndim >= 2)


def _kind(module: nn.Module) -> Hashable:
    """Modules of a kind share their kernel, so one trial serves all, also the experts that it does not reach."""
    return type(module), "forward" in vars(module), *((type(x), x.dtype, x.device) for x in _matrices(module))


def _is_quantized(module: nn.Module) -> bool:
    """MXFP4's experts hold their weights in objects that are not tensors, so they are known by where they are from."""
    is_narrow = (x.itemsize == 1 or not x.is_floating_point() for x in _matrices(module) if x.dtype != torch.bool)
    is_subclass = (type(x) not in (Tensor, nn.Parameter) for x in _matrices(module))
    return any(is_narrow) or any(is_subclass) or type(module).__module__.startswith("transformers.integrations.")


def _is_suspect(module: nn.Module) -> bool:
    """Where torch, transformers or PEFT cut the graph in plain code, they mean to."""
    origin = type(module).__module__
    if origin.startswith("transformers.models.") and "forward" not in vars(module):
        return any(x.itemsize == 1 and x.dtype != torch.bool for x in _matrices(module))
    is_stock = "forward" not in vars(module) and origin.startswith(("torch.", "transformers.", "peft."))
    return _is_quantized(module) or (not is_stock and next(_matrices(module), None) is not None)


def _try_backward(module: nn.Module, x: Tensor, args: tuple[object, ...], kwargs: dict[str, object]) -> str | None:
    leaf = x.detach().clone().requires_grad_()
    with torch.enable_grad():
        y = first_output(module(leaf.clone(), *args, **kwargs))
    if not isinstance(y, Tensor) or not y.is_floating_point():
        return None
    other = first_output(module(2 * x + 1, *args, **kwargs))
    if isinstance(other, Tensor) and torch.equal(y, other):  # It reads only its input's shape.
        return None
    # A module that trains its own weight on a detached input means to stop the gradient.
    weights = [] if _is_quantized(module) else [weight for weight in _matrices(module) if weight.requires_grad]
    try:
        grads = torch.autograd.grad(y, [leaf, *weights], torch.ones_like(y), allow_unused=True) if y.grad_fn else ()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"its backward raises: {str(error).partition(chr(10))[0]}"
    return None if any(grad is not None for grad in grads) else "its kernel has no backward"
