"""Telling whether a model still is the one that computed something which was kept."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from shardpipe.compat.peft_models import adapter_switches
from shardpipe.partition.model.anatomy import Anatomy

_SAMPLED = 16  # Values of each weight.
_ROUNDING = 2**-7  # Of bf16, in which the same checkpoint may be loaded another time.


@dataclass(frozen=True)
class Provenance:
    """Weights are by name. Their counts of writes show any change but one through `.data`, which samples mostly do."""

    kind: str
    adapters: str
    samples: dict[str, Tensor]
    writes: dict[str, tuple[int, int]]  # A weight's id and version. They mean nothing in another process.

    @classmethod
    def of(cls, anatomy: Anatomy) -> "Provenance":
        weights = dict(_weights(anatomy))
        by_device: dict[torch.device, dict[str, Tensor]] = {}
        for name, x in weights.items():
            if type(x) is nn.Parameter and x.is_floating_point() and x.is_contiguous() and x.numel() >= _SAMPLED:
                by_device.setdefault(x.device, {})[name] = x.detach().view(-1)[:_SAMPLED].float()
        samples: dict[str, Tensor] = {}
        for each in by_device.values():  # So that each device is waited for once.
            samples.update(zip(each, torch.stack(list(each.values())).cpu(), strict=True))
        adapters = repr(sorted({found for module in anatomy.model.modules() if (found := adapter_switches(module))}))
        writes = {name: (id(x), 0 if x.is_inference() else x._version) for name, x in weights.items()}
        return cls(anatomy.model.config.get_text_config().model_type, adapters, samples, writes)

    def without(self, names: Collection[str]) -> "Provenance":
        samples = {name: x for name, x in self.samples.items() if name not in names}
        return replace(self, samples=samples, writes={name: x for name, x in self.writes.items() if name not in names})

    def change_to(self, now: "Provenance") -> str | None:
        """What differs, in words."""
        if self.kind != now.kind:
            return f"it was made for a {self.kind} model"
        if self.adapters != now.adapters:
            return "the model's adapters have been added, switched or merged since it was made"
        changed = [name for name, x in self.writes.items() if now.writes.get(name) != x]
        if names := [name for name in self.samples if name in now.samples]:
            old, new = (torch.stack([each.samples[name] for name in names]) for each in (self, now))
            is_same = (old - new).abs().amax(1) <= old.abs().amax(1) * (0 if self.writes else _ROUNDING)
            changed += [name for name, flag in zip(names, is_same.tolist(), strict=True) if not flag]
        return f"the weight {changed[0]} has changed since it was made" if changed else None


def trained_names(anatomy: Anatomy) -> set[str]:
    return {name for name, x in _weights(anatomy) if x.requires_grad}


def _weights(anatomy: Anatomy) -> Iterator[tuple[str, nn.Parameter]]:
    """Those in this process that the state of a token depends on."""
    for part in (*anatomy.prelude, *anatomy.blocks):
        yield from ((name, x) for name, x in anatomy.module(part).named_parameters(part) if not x.is_meta)
