"""The hooks that libraries put on modules, and which of them are known to treat each token alone.

Others read the batch's shape, draw at random or gather statistics, as those of NEFTune, EVA and spectral norm do.
"""

from functools import partial

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.utils.module_tracker import ModuleTracker

from shardpipe.compat.calls import as_registered

_LIBRARIES = {"transformers", "peft", "accelerate", "trl", "bitsandbytes", "torchao", "torch"}
_RECORDER = ("transformers", "output_capturing_hook")  # It collects hidden states and the like for the model's output.
_BY_TOKEN = {
    _RECORDER,
    ("transformers", "make_inputs_require_grads"),
    ("peft", "make_inputs_require_grad"),
    ("trl", "make_inputs_require_grad"),
    ("trl", "cast_outputs_to_original_dtype"),
    ("torch", "WeightNorm"),
    ("accelerate", "AlignDevicesHook"),
}


def origin_of(hook: object) -> tuple[str, str]:
    """The package that defines it, and its name."""
    hook = as_registered(hook)
    while isinstance(hook, partial):
        hook = hook.func
    package = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return package, getattr(hook, "__name__", type(hook).__name__)


def accelerate_hooks(module: nn.Module) -> list[object]:
    """They are in none of torch's tables: Accelerate calls them from a `forward` that it puts on the module."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else _unchained(hook)


def _unchained(hook: object) -> list[object]:
    chained = getattr(hook, "hooks", None) if origin_of(hook) == ("accelerate", "SequentialHook") else None
    return [hook] if chained is None else [inner for each in chained for inner in _unchained(each)]


def is_by_token(hook: object) -> bool:
    origin = origin_of(hook)
    # Pruning only masks a weight, and the tracker only tells torch's counter of operations which module runs.
    is_torchs = isinstance(getattr(hook, "__self__", hook), BasePruningMethod | ModuleTracker)
    return origin in _BY_TOKEN or origin[0] == "shardpipe" or is_torchs


def is_librarys(hook: object) -> bool:
    return origin_of(hook)[0] in _LIBRARIES


def record_last(module: nn.Module) -> None:
    """Let transformers collect this module's output only after every other hook has changed it."""
    for key, hook in list(module._forward_hooks.items()):
        if origin_of(hook) == _RECORDER:
            module._forward_hooks[key] = module._forward_hooks.pop(key)
