"""Does a searched prompt help? GPT-2 on SST-2 and on the built-in task, with `shardpipe search` at its defaults.

    python -m benchmarks.search FOLDER

FOLDER holds train.tsv and dev.tsv: a sentence, a tab, and 1 (positive) or 0 (negative) on each line.
The exit status is 1 if an accuracy on dev.tsv is under the target, or the built-in task's accuracy falls.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.learning import TASK

TARGET_ACCURACY = 0.70


def search(flags: list[str]) -> tuple[float, float, str, float]:
    """The held-out accuracy before and after, the prompt, and the whole command's seconds."""
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        if status := subprocess.run([sys.executable, "-m", "shardpipe", "search", "--out", out, *flags]).returncode:
            sys.exit(status)
        seconds = time.perf_counter() - began
        metrics = json.loads(Path(out, "metrics.json").read_bytes())
    return metrics["eval_accuracy_before"], metrics["eval_accuracy"], metrics["prompt"], seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="for SST-2")
    parser.add_argument("--builtin-seeds", type=int, nargs="*", default=[0], help="for the built-in task")
    parser.epilog = "Other flags after FOLDER, such as --stages, go to `shardpipe search`."
    arguments, other_flags = parser.parse_known_args()

    sst2 = ["--data", str(arguments.folder / "train.tsv"), "--eval", str(arguments.folder / "dev.tsv"), *TASK]
    lines, reached = [], True
    for task, data, seeds in (("SST-2", sst2, arguments.seeds), ("built-in", [], arguments.builtin_seeds)):
        for seed in seeds:
            before, after, prompt, seconds = search([*data, "--seed", str(seed), *other_flags])
            reached &= after >= (TARGET_ACCURACY if data else before)
            lines.append(f"| {task} | {seed} | {before:.3f} | {after:.3f} | {seconds:.0f} | {prompt!r} |")

    print("\n| Task | Seed | Accuracy before | After | Seconds | Prompt |\n|---|---|---|---|---|---|", *lines, sep="\n")
    print(f"\nThe targets ({TARGET_ACCURACY:.2f} on SST-2, no fall otherwise) are {'met' if reached else 'MISSED'}.")
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
