"""Checks every causal LM and image-text type against the unsplit model, and writes the tables.

python -m benchmarks.sweep [--write docs/models-and-hardware.md] [TYPE ...]
"""

import argparse
import copy
import random
import re
import sys
import warnings
from collections import defaultdict
from operator import attrgetter
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from shardpipe import DirectPathWarning, ShardedModel
from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.model.sites import Site
from tests import forests, layouts, vision
from tests.backbones import assert_states_exact
from tests.generating import WITH_LOGITS, assert_rows_generate_alone
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone, staying_in_fp64
from tests.tiny_models import randomized, tiny_config

MARKER = "<!-- The rest of this page is written by the sweep. -->"
HEADINGS = {
    "packed": "Pipelined, with shared starts and packs",
    "shared": "Pipelined, with shared starts",
    "pipelined": "Pipelined, with each row computed whole",
    "images": "Pipelined",
    "direct": "Direct path",
    "refused": "Refused",
    "unchecked": "Not checked",
    "wrong": "Wrong",
}
SECTIONS = {
    "text": ("Causal LM types", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "images": ("Image-text types, given images", MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
IN_PLACE, COPIED = "attention reads a prefix in place", "attention gets a copy of a prefix, and a mask"
TREE = "on the tree"
GENERATES = {}  # By type: how.
LARGEST = 20_000_000  # Weights. A config that shrinking leaves larger has sizes under names that it does not know.


def first_line(error):
    return str(error).strip().partition("\n")[0][:160]


def build(model_type, has_images, dtype):
    auto_class = AutoModelForImageTextToText if has_images else AutoModelForCausalLM
    config = vision.vision_config(model_type) if has_images else tiny_config(model_type)
    with torch.device("meta"):
        outline = auto_class.from_config(copy.deepcopy(config))
    if sum(x.numel() for x in [*outline.parameters(), *outline.buffers()]) > LARGEST:
        raise ValueError("too large")
    model = randomized(auto_class, config).to(dtype)
    if dtype == torch.float64:
        model.set_experts_implementation("eager")
    return model


def try_unsplit(model, has_images):
    if has_images:
        rows = vision.Conversations(model, vision.MIXED)
        model(**rows.batch)
    (rows.alone(model) if has_images else rows_alone(model, **make_batch((5,)))).loss.backward()
    model.zero_grad()


def check_images(sharded, unsplit):
    """Rows with none, one and two images, with left padding and then with a prompt."""
    left, right = (vision.Conversations(unsplit, vision.MIXED, side) for side in ("left", "right"))
    assert_exact(sharded, unsplit, left.batch, expected=left.alone(unsplit), micro_batch_size=2)
    prompt = {"prompt_embeds": make_prompt(unsplit)}
    assert_exact(sharded, unsplit, right.batch | prompt, expected=right.alone(unsplit, **prompt))
    return "images"


def check_text(sharded, unsplit):
    assert_exact(sharded, unsplit, make_batch((11, 3, 7, 7), side="left"), micro_batch_size=3)
    prompted = {**make_batch((11, 1, 7)), "prompt_embeds": make_prompt(unsplit)}
    try:
        sharded.score(**prompted)
    except ValueError as error:
        if "cannot take a soft prompt" not in str(error):
            raise
        return "pipelined"
    assert_exact(sharded, unsplit, prompted)
    if sharded._runner.assembly.probes.stage_objection is None:
        check_inner(sharded, unsplit)
    return check_tree(sharded, unsplit)


def check_tree(sharded, unsplit):
    """A prompt and three levels of forks, in one pack and then after a prefix. The kind, by the tokens computed."""
    rng = random.Random(0)
    rows = forests.grown_rows(rng, [(2, 4), (2, 3), (2, range(1, 4))])
    batch = forests.padded(rng, rows) | {"prompt_embeds": make_prompt(unsplit)}
    batch["labels"] = batch["input_ids"]
    with layouts.forced(layouts.two_packs, lend=True):
        assert_exact(sharded, unsplit, batch)
    with layouts.forced(layouts.single_rows):
        assert_close(sharded.score(**batch).token_losses, rows_alone(unsplit, **batch).token_losses)
    with layouts.forced(layouts.one_pack) as used:
        assert_exact(sharded, unsplit, batch)
    micro_batches = used[-1].micro_batches if used else ()  # The direct path has no layout.
    most = 1.1 * forests.distinct_tokens(rows, 3)  # On an accelerator, a pack's width is rounded up.
    if any(each.is_pack for each in micro_batches) and used[-1].slots <= most:
        return "packed"
    return "shared" if any(each.is_shared_prefix for each in micro_batches) else "pipelined"


def check_generation(sharded, unsplit):
    """Each step's logits, for a tree of rows that are padded on either side. Returns how they were computed."""
    rng, options = random.Random(0), {"max_new_tokens": 3, "do_sample": False}
    batch = forests.padded(rng, forests.grown_rows(rng, [(1, 17), (3, range(1, 4))]))
    try:
        unsplit.generate(batch["input_ids"][:1, -3:], **WITH_LOGITS | options)
    except Exception:
        return "its tiny model cannot generate unsplit"
    with sharded.profile() as profile, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            assert_rows_generate_alone(sharded, unsplit, batch, **options)
        except ValueError as error:
            if "one row at a time" not in str(error):
                raise
            return "one row at a time"
    return TREE if "steps of `generate`; " in str(profile) else "on the direct path, or whole rows at each step"


def check_inner(sharded, unsplit):
    """The backbone, its hidden states and an early stop, on a tree."""
    batch = forests.padded(random.Random(0), forests.grown_rows(random.Random(0), [(1, 5), (2, range(1, 4))]))
    block = sharded.block_names[1]
    is_by_token = Site(block) in sharded._runner.assembly.probes.structure.token_shaped
    pick = attrgetter("model" if unsplit.base_model is unsplit else "base_model")  # Llama 4 misnames its backbone.
    with layouts.forced(layouts.two_packs):
        assert_states_exact(sharded, unsplit, batch, pick, output_hidden_states=is_by_token)
    if is_by_token:
        with sharded.capture(block) as whole:
            sharded(**batch)
        with sharded.capture(block, stop=True) as stopped, layouts.forced(layouts.two_packs):
            sharded(**batch)
        assert_close(stopped[block], whole[block])


def check(model_type, devices, has_images, dtype=torch.float32):
    """The kind of result, and the reason for it."""
    try:
        unsplit = build(model_type, has_images, dtype)
        try_unsplit(unsplit, has_images)
    except Exception:
        return "unchecked", "no tiny model of this type could be built, or run forward and backward unsplit"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            blocks = len(find_anatomy(unsplit).blocks)
            stages = [(devices[i % len(devices)], range(i, i + 1)) for i in range(blocks)]
            sharded = ShardedModel(build(model_type, has_images, dtype), stages=stages)
        except ValueError as error:
            return "refused", (first_line(error).partition(": ")[2] or first_line(error)).partition(" (")[0]
        try:
            kind = (check_images if has_images else check_text)(sharded, unsplit)
            if not has_images:
                GENERATES[model_type] = check_generation(sharded, unsplit)
        except Exception as error:
            if isinstance(error, AssertionError) and dtype == torch.float32:  # It may be rounding.
                with staying_in_fp64():
                    return check(model_type, devices, has_images, torch.float64)
            if isinstance(error, ValueError) and "one row at a time" in str(error):
                return "refused", "its results change with padding, so it takes images one row at a time"
            return "wrong", f"{type(error).__name__}: {first_line(error)}"
    for warning in caught:
        reason = str(warning.message).rstrip(".").partition(": ")[2].partition(": ")[0]
        if warning.category is DirectPathWarning:
            return "direct", re.sub("a trial raised .*", "its forward fails when it runs as stages", reason)
    reads_in_place = kind in ("packed", "shared") and sharded._runner.assembly.probes.in_place_objection is None
    return kind, IN_PLACE if reads_in_place else COPIED if kind in ("packed", "shared") else ""


def table(title, results):
    lines = ["", f"## {title}"]
    for kind, heading in HEADINGS.items():
        by_reason = defaultdict(list)
        for model_type, (found, reason) in results.items():
            if found == kind:
                by_reason[reason].append(f"`{model_type}`")
        if not by_reason:
            continue
        lines += ["", f"### {heading} ({sum(map(len, by_reason.values()))})", ""]
        if list(by_reason) == [""]:
            lines.append(", ".join(by_reason[""]))
        else:
            lines += [f"| {'Form' if kind in ('packed', 'shared') else 'Reason'} | Types |", "|---|---|"]
            lines += [
                f"| {reason.replace('|', '/')} ({len(types)}) | {', '.join(types)} |"
                for reason, types in by_reason.items()
            ]
    return "\n".join(lines) + "\n"


def generation_table():
    by_way = defaultdict(list)
    for model_type, way in GENERATES.items():
        by_way[way].append(f"`{model_type}`")
    lines = ["", "## Generation", "", f"{len(by_way.pop(TREE, ()))} causal LM types generate {TREE}. These do not:", ""]
    lines += ["| How | Types |", "|---|---|", *(f"| {way} ({len(x)}) | {', '.join(x)} |" for way, x in by_way.items())]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--only", choices=["text", "images"])
    parser.add_argument("--write", type=Path, help="the page whose table is replaced")
    parser.add_argument("--cpu", action="store_true", help="use CPU stages, not a virtual device for each block")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if arguments.cpu:
        devices = ["cpu"]
    else:
        from tests import virtual

        devices = virtual.install(4)
    page = f"{MARKER}\n\nChecked with transformers {transformers.__version__} and torch {torch.__version__}.\n"
    is_wrong = False
    for name, (title, known) in SECTIONS.items():
        results = {}
        for model_type in sorted(known) if arguments.only in (None, name) else ():
            if model_type in (arguments.types or known):
                results[model_type] = check(model_type, devices, name == "images")
                print(model_type, *results[model_type], GENERATES.get(model_type, ""), sep="\t", flush=True)
        page += table(title, results) + (generation_table() if name == "text" else "")
        is_wrong |= any(kind == "wrong" for kind, _ in results.values())
    if arguments.write:
        arguments.write.write_text(arguments.write.read_text().partition(MARKER)[0] + page)
    sys.exit(is_wrong)


if __name__ == "__main__":
    main()
