"""Telling whether a model still is the one that computed something which was kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shardpipe.compat.peft_models import adapter_switches
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.writes import count_writes

_SAMPLED = 16  # Values of each weight, evenly spread.
_ROUNDING = 2**-7  # Of bf16, in which the same checkpoint may be loaded another time.
_ROTARY, _LEAST_FREQUENCY = "inv_freq", 1e-4  # fp16 has few digits below that.

_Writes = dict[str, tuple[int, int]]  # By name: the id of a weight or a module, and how often a weight was written to.


@dataclass
class Provenance:
    """Samples tell one model from another. Within one, counts of writes show any change but one through `.data`."""

    kind: str
    dtype: str
    adapters: str
    samples: dict[str, Tensor]
    exempt: set[str] = field(default_factory=set)  # Weights that may change.
    _writes: "WeakKeyDictionary[nn.Module, _Writes]" = field(default_factory=WeakKeyDictionary)

    @classmethod
    def of(cls, anatomy: Anatomy) -> "Provenance":
        weights = dict(_weights(anatomy))
        modules = {name: x for part in _parts(anatomy) for name, x in anatomy.module(part).named_modules(prefix=part)}
        adapters = repr(sorted({found for module in modules.values() if (found := adapter_switches(module))}))
        samples = _samples(weights.items()) | _rotary_samples(modules)
        result = cls(anatomy.model.config.get_text_config().model_type, str(anatomy.dtype), adapters, samples)
        counts = count_writes(weights.values())
        result._writes[anatomy.model] = {name: (id(x), counts.get(id(x), 0)) for name, x in (weights | modules).items()}
        return result

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_writes": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _writes=WeakKeyDictionary())

    def exempt_trainable(self, anatomy: Anatomy) -> None:
        self.exempt |= {name for name, x in _weights(anatomy) if x.requires_grad}

    def change_in(self, anatomy: Anatomy) -> str | None:
        """What differs, in words. Writes to a model are counted from when it is first seen."""
        now = Provenance.of(anatomy)
        if self.kind != now.kind:
            return f"it was made for a {self.kind} model"
        if self.adapters != now.adapters:
            return "the model's adapters have been added, switched or merged since it was made"
        writes = now._writes[anatomy.model]
        earlier = self._writes.setdefault(anatomy.model, writes)
        changed = [name for name in earlier | writes if writes.get(name) != earlier.get(name)]
        if names := [name for name in self.samples if name in now.samples]:
            old, new = (torch.stack([each.samples[name] for name in names]) for each in (self, now))
            is_rounded = torch.tensor([self.dtype != now.dtype or name.endswith(_ROTARY) for name in names])
            is_same = (old - new).abs().amax(1) <= old.abs().amax(1) * _ROUNDING * is_rounded
            changed += [name for name, flag in zip(names, is_same.tolist(), strict=True) if not flag]
        return next((f"{name} has changed since it was made" for name in changed if name not in self.exempt), None)


def _parts(anatomy: Anatomy) -> tuple[str, ...]:
    """Those that the state of a token depends on."""
    return (*anatomy.prelude, *anatomy.blocks)


def _weights(anatomy: Anatomy) -> Iterator[tuple[str, nn.Parameter]]:
    """Those in this process."""
    for part in _parts(anatomy):
        yield from ((name, x) for name, x in anatomy.module(part).named_parameters(part) if not x.is_meta)


def _samples(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, x in weights:
        if type(x) is nn.Parameter and x.is_floating_point() and x.is_contiguous() and x.numel() >= _SAMPLED:
            step = (x.numel() - 1) // (_SAMPLED - 1)
            by_device.setdefault(x.device, {})[name] = x.detach().view(-1)[::step][:_SAMPLED].float()
    samples: dict[str, Tensor] = {}
    for each in by_device.values():  # So that each device is waited for once.
        samples.update(zip(each, torch.stack(list(each.values())).cpu(), strict=True))
    return samples


def _rotary_samples(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """The same weights may be loaded with another rotary scaling. Its frequencies are compared by their logarithms."""
    samples = {}
    for name, module in modules.items():
        for own, x in module._buffers.items():
            # Dynamic scaling rewrites its table as rows grow, and keeps the original beside it.
            if own.endswith(_ROTARY) and x is not None and x.numel() and not x.is_meta and "original" not in own:
                table = getattr(module, own.replace(_ROTARY, f"original_{_ROTARY}"), x).cpu().float().flatten()
                places = torch.linspace(0, len(table) - 1, _SAMPLED, device="cpu").long()
                samples[f"{name}.{own}"] = table[places].clamp(min=_LEAST_FREQUENCY).log()
    return samples
