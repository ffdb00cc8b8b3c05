"""Which fast paths a model gets, told from its config alone."""

import sys

from torch import Tensor

from shardpipe.partition.planning.outline import Plannable, outline_of
from shardpipe.partition.probing.probes import narrow_probes


def describe_fast_paths(model: Plannable, *, vision: bool = False, **hf_kwargs: object) -> str:
    """A few sentences on the fast paths that a model gets, and why it lacks others. No weight is read.

    A narrow model of its type is probed. The probes of the real one, once it is loaded, have the last word.

    Args:
        model, vision, **hf_kwargs: As for `make_plan`.
    """
    probes = narrow_probes(outline_of(model, None, vision, hf_kwargs).config, None, Tensor.to)
    if probes is None:
        return "Fast paths: not known until the model is loaded, as no small copy of it can be made."
    if probes.stage_objection:
        return f"Fast paths: none, and the stages take turns, because {probes.stage_objection}."
    unpadded = None if probes.may_pad else "its results change with padding"
    sharing = unpadded or probes.sharing_objection
    objections = {
        "overlap": None,
        "shared starts": sharing,
        "token chunks": sharing,
        "packs": unpadded or probes.pack_objection,
        "fused head": None if probes.head_form else "the head is not a plain linear layer",
    }
    lines = [f"Fast paths: {', '.join(name for name, objection in objections.items() if not objection)}."]
    for reason in dict.fromkeys(filter(None, objections.values())):
        lines.append(f"No {' or '.join(name for name, each in objections.items() if each == reason)}: {reason}.")
    if not sharing and probes.pick_limit < sys.maxsize:
        lines.append(f"Rows share nothing in a call with one of over {probes.pick_limit:,} tokens.")
    return " ".join(lines)
