"""Which fast paths a model gets, told from its config alone."""

import sys

from torch import Tensor

from shardpipe.partition.decision import decide
from shardpipe.partition.facts import Facts
from shardpipe.partition.model.anatomy import base_model, find_anatomy
from shardpipe.partition.model.tasks import AutoClass, Task, task_of
from shardpipe.partition.planning.outline import Plannable, outline_of
from shardpipe.partition.probing.probes import narrow_probes
from shardpipe.partition.rules import PIPELINE

_TOLD = {
    "overlap": "overlap",
    "share_prefix": "shared starts",
    "token_chunks": "token chunks",
    "pack": "packs",
    "fused_head": "fused head",
}


def describe_fast_paths(
    model: Plannable, *, vision: bool = False, auto_class: AutoClass | None = None, **hf_kwargs: object
) -> str:
    """A few sentences on the fast paths that a model gets, and why it lacks others. No weight is read.

    A narrow model of its type is probed. The probes of the real one, once it is loaded, have the last word.

    Args:
        model, vision, auto_class, **hf_kwargs: As for `make_plan`.
    """
    outline = base_model(outline_of(model, None, vision, auto_class, hf_kwargs))
    task = task_of(outline)
    probes = narrow_probes(outline.config, task, None, Tensor.to)
    if probes is None:
        return "Fast paths: not known until the model is loaded, as no small copy of it can be made."
    sharing, packs = probes.sharing_objection, probes.pack_objection
    anatomy = find_anatomy(outline)  # The rules are about the model itself, and not the narrow one.
    decision = decide(Facts(anatomy=anatomy, probes=probes, sharing_objection=sharing, pack_objection=packs))
    if decision.is_direct:
        reason = probes.stage_objection or decision.reasons[PIPELINE]
        return f"Fast paths: none, and the stages take turns, because {reason}."
    objections = {
        words: decision.reasons.get(name) for name, words in _TOLD.items() if task is Task.LM or name != "fused_head"
    }
    lines = [f"Fast paths: {', '.join(name for name, objection in objections.items() if not objection)}."]
    for reason in dict.fromkeys(filter(None, objections.values())):
        lines.append(f"No {' or '.join(name for name, each in objections.items() if each == reason)}: {reason}.")
    if decision.allows("share_prefix") and probes.pick_limit < sys.maxsize:
        lines.append(f"Rows share nothing in a call with one of over {probes.pick_limit:,} tokens.")
    return " ".join(lines)
