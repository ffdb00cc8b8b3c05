"""One look over the model before each call: users change modules, flags and hooks whenever they like."""

from functools import cached_property, partial
from operator import attrgetter

from torch import nn

from shardpipe.compat.calls import HOOK_TABLES, global_hook_tables, wrapper_of
from shardpipe.compat.known_hooks import is_by_token, is_librarys, origin_of
from shardpipe.compat.ops import is_batch_norm
from shardpipe.compat.peft_models import adapter_switches, is_peft
from shardpipe.compat.quantizers import keep_differentiable
from shardpipe.partition.model.snapshots import Watch, containers_of

_BY_ROW = {"adapter_names", "alora_offsets"}
_WEIGHT_STATE = attrgetter("dtype", "device", "shape", "requires_grad")


class ModelState:
    """What the model holds now. On the way, 4-bit weights are kept in the form that has a backward."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.structure: list[object] = []  # When this changes, all that was learnt of the model is out of date.
        self.training = [module.training for module in self.modules]
        self.hooked: set[nn.Module] = set()  # By anyone.
        self.plain_hooked: set[nn.Module] = set()  # With a hook that is not known to treat each token alone.
        self.library_hook: str | None = None  # The name of such a hook that a library installed.
        self.row_statistic: str | None = None  # What takes a statistic over all the tokens that it is given.
        self.has_row_hooks = False  # PEFT's, which hold a value for each of the caller's rows.
        self._weights: list[nn.Parameter] = []  # `structure` knows them by id, which must not be reused.
        global_hooks = global_hook_tables()
        on_all_modules = [hook for table in global_hooks for hook in table.values()]
        for module in self.modules:
            self._look_at(module, on_all_modules)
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

    @cached_property
    def holders(self) -> dict[int, list[nn.Module]]:
        """By the id of a weight: its own module, and any layer of PEFT's around that."""
        holders: dict[int, list[nn.Module]] = {}
        for module in self.modules:
            for weight in module.parameters(recurse=adapter_switches(module) is not None):
                holders.setdefault(id(weight), []).append(module)
        return holders

    def _look_at(self, module: nn.Module, on_all_modules: list[object]) -> None:
        state = vars(module)
        if state.get("support_avx512bf16_for_cpu"):
            keep_differentiable(module)
        patched = None if "forward" not in state or is_peft(module) else state["forward"]  # PEFT swaps its own.
        self.structure.append((module, wrapper_of(module), patched))
        weights = [weight for weight in module._parameters.values() if weight is not None]
        self._weights += weights
        # A set, because PEFT's `target_parameters` takes weights out and puts them back in another order.
        self.structure.append({(id(weight), weight.dtype, weight.device, weight.shape) for weight in weights})
        if module.training and is_batch_norm(module):
            self.row_statistic = "batch norm in train mode"
        elif state.get("scale_grad_by_freq") and any(weight.requires_grad for weight in weights):
            self.row_statistic = "an embedding with `scale_grad_by_freq`"
        own = [hook for table in HOOK_TABLES if state[table] for hook in state[table].values()]
        for hook in (*own, *on_all_modules):
            self._look_at_hook(module, hook)

    def _look_at_hook(self, module: nn.Module, hook: object) -> None:
        self.hooked.add(module)
        self.has_row_hooks |= isinstance(hook, partial) and not _BY_ROW.isdisjoint(hook.keywords)
        if not is_by_token(hook):
            self.plain_hooked.add(module)
            self.library_hook = origin_of(hook)[1] if is_librarys(hook) else self.library_hook
