"""Does a tuned prompt learn a real task? GPT-2 on SST-2 sentiment, with `shardpipe tune` at its defaults.

    python benchmarks/learning.py FOLDER

FOLDER holds train.tsv and dev.tsv: a sentence, a tab, and 1 (positive) or 0 (negative) on each line.
The exit status is 1 if the accuracy on dev.tsv is under the target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_ACCURACY = 0.82
TASK = ["--template", r"{text}\nSentiment:", "--labels", "0=negative,1=positive"]
SETTINGS = ["--prompt-length", "20", "--batch-size", "16", "--steps", "300"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, help="keep the prompt, metrics and loss picture here")
    parser.epilog = "Other flags after FOLDER, such as --seed or --stages, go to `shardpipe tune`."
    arguments, other_flags = parser.parse_known_args()

    data = ["--data", str(arguments.folder / "train.tsv"), "--eval", str(arguments.folder / "dev.tsv")]
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        command = [sys.executable, "-m", "shardpipe", "tune", *data, *TASK, *SETTINGS, "--out", str(out), *other_flags]
        began = time.perf_counter()
        if status := subprocess.run(command).returncode:
            return status
        seconds = time.perf_counter() - began
        metrics = json.loads((out / "metrics.json").read_text())

    print("\n| Prompt | Dev loss | Dev accuracy |\n|---|---|---|")
    print(f"| none | {metrics['eval_loss_before']:.3f} | {metrics['eval_accuracy_before']:.3f} |")
    print(f"| tuned | {metrics['eval_loss']:.3f} | {metrics['eval_accuracy']:.3f} |")
    reached = metrics["eval_accuracy"] >= TARGET_ACCURACY
    print(f"\nThe target of {TARGET_ACCURACY} is {'met' if reached else 'MISSED'}. The run took {seconds:.0f} s.")
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
