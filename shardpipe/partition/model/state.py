"""The one fingerprint of a model: its modules, weights, hooks, settings, modes and adapters.

Users change any of these whenever they like, and what was learnt of the model holds only until they do.
"""

from collections.abc import Collection, Hashable, Iterable
from functools import cached_property, partial
from operator import attrgetter

from torch import nn
from transformers import PreTrainedConfig

from shardpipe.compat.calls import HOOK_TABLES, WRAPPER_SLOT, global_hook_tables, is_compiled, wrapper_of
from shardpipe.compat.known_hooks import accelerate_hooks, is_by_token, is_librarys, origin_of
from shardpipe.compat.ops import is_batch_norm, is_spectral_norm
from shardpipe.compat.peft_models import adapter_switches, check_adapter_names, is_peft
from shardpipe.compat.quantizers import keep_differentiable
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.snapshots import Watch, containers_of

Settings = dict[str, object]  # The plain attributes of modules and configs, by dotted name.
Switches = dict[nn.Module, object]  # Each module's mode, and which of its adapters are on.

_PLAIN = (bool, int, float, str, type(None))
# torch's own tables, the mode and the block wrapper, which are followed apart, and a copy of `forward` that PEFT swaps.
_NOT_SETTINGS = {*vars(nn.Module()), WRAPPER_SLOT, "forward", "prepare_inputs_for_generation"}
_BY_ROW = {"adapter_names", "alora_offsets"}
_WEIGHT_STATE = attrgetter("dtype", "device", "shape", "requires_grad")


class ModelState:
    """What the model holds now. On the way, 4-bit weights are kept in the form that has a backward."""

    def __init__(self, model: nn.Module, anatomy: Anatomy | None = None) -> None:
        self._anatomy = anatomy
        self.modules = list(model.modules())
        self.structure: list[object] = []  # When this changes, all that was learnt of the model is out of date.
        self.training = [module.training for module in self.modules]
        self.hooked: set[nn.Module] = set()  # By anyone.
        self.plain_hooked: set[nn.Module] = set()  # With a hook that is not known to treat each token alone.
        self.library_hook: str | None = None  # The name of such a hook that a library installed.
        self.row_statistic: str | None = None  # What takes a statistic over all the tokens that it is given.
        self.stateful: str | None = None  # What changes its buffers in each forward, of the kinds that torch has.
        self.has_compiled = False  # Whether any module is.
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
        """Several times as fast as taking the fingerprint again."""
        is_same = self.watch.is_current() and list(map(type, self.modules)) == self._types
        is_same = is_same and all(kind.forward == forward for kind, forward in self._forwards.items())
        return is_same and list(map(_WEIGHT_STATE, self._weights)) == self._weight_states

    @cached_property
    def settings(self) -> Settings:
        """What the probes found holds while these stay the same. Read them first while `is_current`."""
        return {} if self._anatomy is None else read_settings(self._anatomy.model, self._anatomy.blocks)

    @cached_property
    def switches(self) -> Switches:
        """Users' code may change these during a call, if it changes them back. Read them first while `is_current`."""
        return read_switches(self.modules)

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
        self.has_compiled |= is_compiled(module)
        weights = [weight for weight in module._parameters.values() if weight is not None]
        self._weights += weights
        # A set, because PEFT's `target_parameters` takes weights out and puts them back in another order.
        self.structure.append({(id(weight), weight.dtype, weight.device, weight.shape) for weight in weights})
        if module.training and is_spectral_norm(module):
            self.stateful = "spectral norm in train mode"
        if is_batch_norm(module) and (module.training or not state["track_running_stats"]):
            self.row_statistic = f"batch norm {'in train mode' if module.training else 'without running statistics'}"
        elif state.get("scale_grad_by_freq") and any(weight.requires_grad for weight in weights):
            self.row_statistic = "an embedding with `scale_grad_by_freq`"
        own = [hook for table in HOOK_TABLES if state[table] for hook in state[table].values()]
        for hook in (*own, *accelerate_hooks(module), *on_all_modules):
            self._look_at_hook(module, hook)

    def _look_at_hook(self, module: nn.Module, hook: object) -> None:
        self.hooked.add(module)
        self.has_row_hooks |= isinstance(hook, partial) and not _BY_ROW.isdisjoint(hook.keywords)
        if not is_by_token(hook):
            self.plain_hooked.add(module)
            self.library_hook = origin_of(hook)[1] if is_librarys(hook) else self.library_hook


def read_switches(modules: Iterable[nn.Module]) -> Switches:
    check_adapter_names()
    return {module: switches_of(module) for module in modules}


def switches_of(module: nn.Module) -> object:
    return module.training, adapter_switches(module)


def read_settings(model: nn.Module, blocks: Collection[str]) -> Settings:
    """In a block, a float counts only as zero or not: schedules change rates and scales at every step."""
    settings: Settings = {}
    in_blocks = {module for name in blocks for module in model.get_submodule(name).modules()}
    seen: set[int] = set()

    def read(prefix: str, holder: object, is_in_block: bool) -> None:
        for name, value in vars(holder).items():
            if name in _NOT_SETTINGS or name.endswith("_cached"):  # Dynamic RoPE's memory of the longest call.
                continue
            if not isinstance(value, PreTrainedConfig):
                settings[prefix + name] = _frozen(value, is_in_block)
            elif id(value) not in seen:
                seen.add(id(value))
                read(f"{prefix}{name}.", value, False)

    for name, module in model.named_modules():
        read(f"{name}." if name else "", module, module in in_blocks)
        settings[f"{name}.__class__"] = type(module), type(module).forward
    return settings


def changed_settings(old: Settings, new: Settings) -> set[str]:
    return set() if old == new else {name for name, _ in old.items() ^ new.items()}


def _frozen(value: object, is_in_block: bool, depth: int = 3) -> object:
    if isinstance(value, _PLAIN):
        return bool(value) if is_in_block and isinstance(value, float) else repr(value)  # `repr`: NaN equals NaN.
    if isinstance(value, dict) and depth:
        return tuple((key, _frozen(item, is_in_block, depth - 1)) for key, item in value.items())
    if isinstance(value, list | tuple | set | frozenset) and depth:
        return tuple(_frozen(item, is_in_block, depth - 1) for item in value)
    return value if callable(value) and isinstance(value, Hashable) else type(value)
