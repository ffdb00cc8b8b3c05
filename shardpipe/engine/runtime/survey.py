"""One look over the model before each call: users change modules, flags and hooks whenever they like."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter

from torch import nn

from shardpipe.compat.calls import HOOK_TABLES, as_registered, global_hook_tables, wrapper_of
from shardpipe.compat.peft_models import is_peft
from shardpipe.compat.quantizers import keep_differentiable
from shardpipe.engine.runtime.snapshots import Watch, containers_of

_LIBRARIES = {"transformers", "peft", "accelerate", "torch", "shardpipe"}
_BY_ROW = {"adapter_names", "alora_offsets"}
_WEIGHT_STATE = attrgetter("dtype", "device", "shape", "requires_grad")


class Survey:
    """What the model holds now. On the way, 4-bit weights are kept in the form that has a backward."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.structure: list[object] = []  # When this changes, all that was learnt of the model is out of date.
        self.training = [module.training for module in self.modules]
        self.hooked: set[nn.Module] = set()  # By anyone.
        self.user_hooked: set[nn.Module] = set()
        self.has_row_hooks = False  # PEFT's, which hold a value for each of the caller's rows.
        self._weights: list[nn.Parameter] = []  # `structure` knows them by id, which must not be reused.
        global_hooks = global_hook_tables()
        has_global_hooks = any(_any_is_users(table.values()) for table in global_hooks)
        for module in self.modules:
            self._look_at(module, has_global_hooks)
        self.trained = [weight.requires_grad for weight in self._weights]
        self._weight_states = list(map(_WEIGHT_STATE, self._weights))
        self._types = [type(module) for module in self.modules]
        self._forwards = {kind: kind.forward for kind in self._types}
        self.watch = Watch([*containers_of(model), *global_hooks])

    def is_current(self) -> bool:
        """Several times as fast as a new survey."""
        is_same = self.watch.is_current() and list(map(type, self.modules)) == self._types
        is_same = is_same and all(kind.forward == forward for kind, forward in self._forwards.items())
        return is_same and list(map(_WEIGHT_STATE, self._weights)) == self._weight_states

    def _look_at(self, module: nn.Module, has_global_hooks: bool) -> None:
        state = vars(module)
        if state.get("support_avx512bf16_for_cpu"):
            keep_differentiable(module)
        patched = None if "forward" not in state or is_peft(module) else state["forward"]  # PEFT swaps its own.
        self.structure.append((module, wrapper_of(module), patched))
        weights = [weight for weight in module._parameters.values() if weight is not None]
        self._weights += weights
        # A set, because PEFT's `target_parameters` takes weights out and puts them back in another order.
        self.structure.append({(id(weight), weight.dtype, weight.device, weight.shape) for weight in weights})
        hooks = [hook for table in HOOK_TABLES if state[table] for hook in state[table].values()]
        if hooks or has_global_hooks:
            self.hooked.add(module)
            if has_global_hooks or _any_is_users(hooks):
                self.user_hooked.add(module)
            self.has_row_hooks |= any(_BY_ROW & hook.keywords.keys() for hook in hooks if isinstance(hook, partial))


def _any_is_users(hooks: Iterable[object]) -> bool:
    for hook in map(as_registered, hooks):
        while isinstance(hook, partial):
            hook = hook.func
        if (getattr(hook, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
            return True
    return False
