"""Checks every causal LM type of the installed transformers against the unsplit model, and writes the table.

python -m benchmarks.sweep [--write docs/supported-models.md] [TYPE ...]
"""

import argparse
import random
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardpipe import DirectPathWarning, ShardedModel
from shardpipe.partition.anatomy import find_anatomy
from tests import forests, layouts
from tests.oracle import assert_exact, make_batch, make_prompt, rows_alone
from tests.tiny_models import tiny_config, tiny_model

MARKER = "<!-- The rest of this page is written by the sweep. -->"
HEADINGS = {
    "packed": "Pipelined, with shared starts and packs",
    "shared": "Pipelined, with shared starts",
    "pipelined": "Pipelined, with each row computed whole",
    "direct": "Direct path",
    "refused": "Refused",
    "unchecked": "Not checked",
    "wrong": "Wrong",
}
LARGEST = 20_000_000  # Weights. A config that shrinking leaves larger has sizes under names that it does not know.


def first_line(error):
    return str(error).strip().partition("\n")[0][:160]


def build(model_type):
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(tiny_config(model_type))
    if sum(x.numel() for x in [*outline.parameters(), *outline.buffers()]) > LARGEST:
        raise ValueError("too large")
    model = tiny_model(model_type)
    rows_alone(model, **make_batch((5,))).loss.backward()
    model.zero_grad()
    return model


def check_tree(sharded, unsplit):
    """A prompt and three levels of forks, in one pack and then with a trunk. The kind, by the tokens computed."""
    rng = random.Random(0)
    rows = forests.grown_rows(rng, [(2, 4), (2, 3), (2, range(1, 4))])
    batch = forests.padded(rng, rows) | {"prompt_embeds": make_prompt(unsplit)}
    batch["labels"] = batch["input_ids"]
    with layouts.forced(layouts.two_packs, lend=True):
        assert_exact(sharded, unsplit, batch)
    with layouts.forced(layouts.one_pack) as used:
        assert_exact(sharded, unsplit, batch)
    micro_batches = used[-1].micro_batches if used else ()  # The direct path has no layout.
    if any(each.is_pack for each in micro_batches) and used[-1].slots <= forests.distinct_tokens(rows, 3):
        return "packed"
    return "shared" if any(each.is_trunk for each in micro_batches) else "pipelined"


def check(model_type, devices, oracle_dtype=torch.float32):
    """The kind of result, and the reason for it."""
    try:
        unsplit = build(model_type).to(oracle_dtype)
    except Exception:
        return "unchecked", "no tiny model of this type could be built, or run forward and backward unsplit"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            blocks = len(find_anatomy(unsplit).blocks)
            stages = [(devices[i % len(devices)], range(i, i + 1)) for i in range(blocks)]
            sharded = ShardedModel(tiny_model(model_type), stages=stages)
        except ValueError as error:
            return "refused", (first_line(error).partition(": ")[2] or first_line(error)).partition(" (")[0]
        note, kind = "", "pipelined"
        try:
            assert_exact(sharded, unsplit, make_batch((11, 3, 7, 7), side="left"), micro_batch_size=3)
            try:
                prompted = {**make_batch((11, 1, 7)), "prompt_embeds": make_prompt(unsplit)}
                sharded.score(**prompted)
            except ValueError as error:
                if "cannot take a soft prompt" not in str(error):
                    raise
                note = "; it takes no soft prompt"
            else:
                assert_exact(sharded, unsplit, prompted)
                kind = check_tree(sharded, unsplit)
        except Exception as error:
            if isinstance(error, AssertionError) and oracle_dtype == torch.float32:  # It may be the oracle that rounds.
                return check(model_type, devices, torch.float64)
            return "wrong", f"{type(error).__name__}: {first_line(error)}"
    for warning in caught:
        reason = str(warning.message).rstrip(".").partition(": ")[2].partition(": ")[0]
        if warning.category is DirectPathWarning:
            return "direct", re.sub("a trial raised .*", "its forward fails when it runs as stages", reason) + note
    return kind, ""


def table(results):
    lines = [MARKER, "", f"Checked with transformers {transformers.__version__} and torch {torch.__version__}."]
    for kind, heading in HEADINGS.items():
        by_reason = defaultdict(list)
        for model_type, (found, reason) in results.items():
            if found == kind:
                by_reason[reason].append(f"`{model_type}`")
        if not by_reason:
            continue
        lines += ["", f"## {heading} ({sum(map(len, by_reason.values()))})", ""]
        if list(by_reason) == [""]:
            lines.append(", ".join(by_reason[""]))
        else:
            lines += ["| Reason | Types |", "|---|---|"]
            lines += [f"| {reason.replace('|', '/')} | {', '.join(types)} |" for reason, types in by_reason.items()]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="the page whose table is replaced")
    parser.add_argument("--cpu", action="store_true", help="use CPU stages, not a virtual device for each block")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if arguments.cpu:
        devices = ["cpu"]
    else:
        from tests import virtual

        devices = virtual.install(4)
    results = {}
    for model_type in arguments.types:
        results[model_type] = check(model_type, devices)
        print(model_type, *results[model_type], sep="\t", flush=True)
    if arguments.write:
        arguments.write.write_text(arguments.write.read_text().partition(MARKER)[0] + table(results))
    sys.exit(any(kind == "wrong" for kind, _ in results.values()))


if __name__ == "__main__":
    main()
