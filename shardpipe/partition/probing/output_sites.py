"""Where the tensors in a forward's output come from, so that stages can collect them as they pass."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.partition.model.anatomy import logits_only
from shardpipe.partition.model.sites import Site, hook_at
from shardpipe.partition.model.tasks import LAST_STATE, Task
from shardpipe.partition.probing.bench import LONG, Bench

_Seen = dict[Site, list[tuple[Tensor, Tensor]]]  # Each time that it fired: the tensor, and a copy of it.


@dataclass(frozen=True)
class OutputSites:
    kind: type[ModelOutput]
    fields: Mapping[str, Site | tuple[Site | None, ...]]
    sites: list[Site]  # All in `fields`, in the order of the forward.


class _NoSite(Exception):
    pass


def find_output_sites(bench: Bench, backbone: str | None, keywords: Mapping[str, object]) -> OutputSites | str:
    """For the model or a backbone of it, called with `keywords` such as `output_hidden_states`. Or else, why not."""
    anatomy, ids = bench.anatomy, bench.ids(LONG)
    module, head_input = anatomy.module(backbone or ""), Site(anatomy.head or "", is_input=True)
    output, seen = _traced(bench, module, input_ids=ids, **keywords)
    whole = seen if backbone is None else _traced(bench, anatomy.model, input_ids=ids)[1]
    if backbone is not None and not _is_the_models_own(bench, module, output[LAST_STATE], seen, whole):
        return f"{backbone} computes something else on its own than inside the model"

    def site_of(x: Tensor) -> Site:
        found = [site for site, uses in seen.items() if len(uses) == 1 and _is_unchanged(x, *uses[0])]
        found += [head_input] * torch.equal(x, whole[head_input][0][1].to(x.device))
        if not found or not (x.shape[:2] == ids.shape if x.ndim > 2 else x.shape[:-1] == (ids.numel(),)):
            raise _NoSite
        # A block's output is preferred to the next block's input, to which an image's features may have been added.
        used.add(site := min(found, key=lambda site: (site.module not in anatomy.parts, site.is_input)))
        return site

    fields: dict[str, Site | tuple[Site | None, ...]] = {}
    used: set[Site] = set()
    for name in [LAST_STATE] * (backbone is not None) + [keyword.removeprefix("output_") for keyword in keywords]:
        try:
            if isinstance(value := output.get(name), Tensor):
                fields[name] = site_of(value)
            elif value is not None:
                fields[name] = tuple(None if x is None else site_of(x) for x in value)
        except _NoSite:
            return f"this model's `{name}` cannot be read from its modules by row and token"
    return OutputSites(type(output), fields, [site for site in seen | {head_input: []} if site in used])


def _traced(bench: Bench, module: nn.Module, **inputs: object) -> tuple[ModelOutput, _Seen]:
    anatomy, seen = bench.anatomy, defaultdict[Site, list[tuple[Tensor, Tensor]]](list)

    def note(site: Site, x: object) -> None:
        if isinstance(x, Tensor):
            seen[site].append((x, x.clone()))

    def note_outputs(name: str, _module: nn.Module, _args: object, output: object) -> None:
        for entry, x in enumerate(output if isinstance(output, tuple | list) else [output]):
            note(Site(name, entry=entry), x)

    with ExitStack() as hooks:
        for part in (*anatomy.blocks, *anatomy.epilogue):
            site = Site(part, is_input=True)
            hooks.enter_context(hook_at(site, anatomy.module(part), partial(note, site)))
            for name, each in anatomy.module(part).named_modules(prefix=part):
                hooks.enter_context(each.register_forward_hook(partial(note_outputs, name)))
        output = module(**logits_only(anatomy.model) | inputs)
    if anatomy.task is Task.BACKBONE:  # What the last stage gives is the input of a head that it does not have.
        note(Site("", is_input=True), output[LAST_STATE])
    return output, seen


def _is_the_models_own(bench: Bench, backbone: nn.Module, state: Tensor, seen: _Seen, whole: _Seen) -> bool:
    """Stages run the whole model's forward, which might change the inputs before it hands them on."""
    last = Site(bench.anatomy.blocks[-1])
    pairs = [(seen[last][0][1], whole[last][0][1])]
    if not bench.wiring.needs_ids:
        embeds = bench.embed(bench.ids(LONG))
        pairs.append((backbone(inputs_embeds=embeds, **logits_only(bench.anatomy.model))[LAST_STATE], state))
    return all((x.float() - y.float()).norm() <= bench.tolerance * y.float().norm() for x, y in pairs)


def _is_unchanged(x: Tensor, earlier: Tensor, copy: Tensor) -> bool:
    """Whether `x` is that very tensor, or a plain view of it, with the values that it had."""
    is_alias = (x.device, x.data_ptr(), x.shape) == (earlier.device, earlier.data_ptr(), earlier.shape)
    return is_alias and torch.equal(x, copy)
