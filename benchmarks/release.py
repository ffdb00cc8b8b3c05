"""This checkout beside an earlier commit, on the work of the other speed benchmarks.

python -m benchmarks.release COMMIT FOLDER      # with SST-2's train.tsv
"""

import copy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import click
import torch
from transformers import AutoModelForCausalLM

import shardpipe
from benchmarks import dense, harness, peers, prompt_step, scoring
from benchmarks.processes import Processes


def prompted(model, batch, length):
    prompt = 0.1 * torch.randn(length, 768, generator=torch.Generator().manual_seed(0))
    model.forward_backward(**batch, prompt_embeds=prompt.requires_grad_())
    return prompt.grad


def all_steps(home, folder):
    assert Path(shardpipe.__file__).is_relative_to(home), shardpipe.__file__
    gpt2 = AutoModelForCausalLM.from_pretrained(harness.GPT2)
    frozen, trained = (
        shardpipe.ShardedModel(copy.deepcopy(gpt2).requires_grad_(is_trained), stages=harness.TWO_CPU_STAGES)
        for is_trained in (False, True)
    )
    batch, (ids, labels) = prompt_step.sst2_batch(folder), scoring.candidates()
    return {
        "Prompt step, 20 prompt tokens": partial(prompted, frozen, batch, 20),
        "Prompt step, 100 prompt tokens": partial(prompted, frozen, batch, 100),
        "16 rows of 64": partial(dense.our_step, frozen, *peers.dense_batch(16, 64)),
        "16 rows of 64, all weights trained": partial(dense.our_step, trained, *peers.dense_batch(16, 64)),
        "One row of 1,024": partial(dense.our_step, frozen, *peers.dense_batch(1, 1024)),
        "Scoring candidates": lambda: frozen.score(ids, labels=labels).row_losses,
    }


def process_in(home, folder):
    with mock.patch.object(sys, "path", [str(home), *sys.path]):  # A new process starts with its parent's path.
        return Processes(1, all_steps, home, folder)


@click.command(help=__doc__)
@click.argument("commit")
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--repeats", default=5)
@click.option("--only", default="", help="Time the work whose name contains this.")
def main(commit, folder, repeats, only):
    harness.start()
    here, rows = Path(shardpipe.__file__).parents[1], []
    with tempfile.TemporaryDirectory() as there:
        archive = subprocess.run(["git", "archive", commit, "shardpipe"], cwd=here, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=there, check=True)
        with process_in(there, folder) as earlier, process_in(here, folder) as now:
            for name in (name for name in now.steps if only in name):
                steps = {"earlier": earlier.steps[name], "now": now.steps[name]}
                expected, actual = (step() for step in steps.values())
                before, after = harness.race(steps, repeats, warm_up=0).values()
                error = harness.relative_error(actual, expected)
                rows.append([name, f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.1%}", f"{error:.0e}"])
    harness.print_table(["Seconds", commit, "This checkout", "Change", "Difference in results"], rows)


if __name__ == "__main__":
    main()
