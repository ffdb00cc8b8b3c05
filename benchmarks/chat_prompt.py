"""Does a prompt in the system turn help a chat model, and does `generate` give the answers that were evaluated?

    python benchmarks/chat_prompt.py FOLDER

FOLDER holds SST-2's train.tsv and dev.tsv, as for learning.py. The exit status is 1 if the accuracy does not rise, or
if generation disagrees with the evaluation.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from shardpipe import ShardedModel, SoftPrompt, read_examples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = {0: "negative", 1: "positive"}
TASK = ["--template", r"{text}\nIs this review positive or negative?", "--labels", "0=negative,1=positive"]
SETTINGS = ["--chat", "--prompt-at", "system", "--eos", "--dtype", "float32"]
SHARDPIPE = [sys.executable, "-m", "shardpipe"]
BATCH_ROWS, COMMANDS = 20, 3


def generated(folder: Path, texts: list[str]) -> list[str]:
    """Whole replies, from the saved folder and the bare sentences alone."""
    model, tokenizer = ShardedModel.from_pretrained(MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(MODEL)
    prompt, answers = SoftPrompt.from_pretrained(folder), []
    for start in range(0, len(texts), BATCH_ROWS):
        inputs = prompt.inputs(tokenizer, texts[start : start + BATCH_ROWS])
        ids = model.generate(**inputs, max_new_tokens=5, do_sample=False)
        answers += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


def printed(folder: Path, text: str) -> str:
    command = [*SHARDPIPE, "generate", MODEL, "--prompt", str(folder), "--dtype", "float32", "--", text]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.removesuffix("\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held-out", type=int, default=200, help="how many of dev.tsv's first lines to score")
    parser.epilog = "Other flags after FOLDER, such as --seed or --steps, go to `shardpipe tune`."
    arguments, other_flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as scratch:
        dev, out = Path(scratch, "dev.tsv"), Path(scratch, "prompt")
        dev.write_bytes(b"".join((arguments.folder / "dev.tsv").read_bytes().splitlines(True)[: arguments.held_out]))
        data = ["--data", str(arguments.folder / "train.tsv"), "--eval", str(dev)]
        began = time.perf_counter()
        subprocess.run([*SHARDPIPE, "tune", MODEL, *data, *TASK, *SETTINGS, "--out", out, *other_flags], check=True)
        seconds = time.perf_counter() - began
        metrics, examples = json.loads((out / "metrics.json").read_text()), read_examples(dev, labels=LABELS)
        answers = generated(out, [example.text for example in examples])
        alike = sum(printed(out, examples[i].text) == answers[i] for i in range(COMMANDS))

    right = sum(answer == example.target for answer, example in zip(answers, examples, strict=True))
    print("\n| Prompt | Dev loss | Dev accuracy |\n|---|---|---|")
    print(f"| none | {metrics['eval_loss_before']:.3f} | {metrics['eval_accuracy_before']:.3f} |")
    print(f"| in the system turn | {metrics['eval_loss']:.3f} | {metrics['eval_accuracy']:.3f} |")
    print(f"| the same, by generation | | {right / len(examples):.3f} |")
    print(f"\n{sum(answer in LABELS.values() for answer in answers)} of {len(answers)} replies are a label alone.")
    print(f"`shardpipe generate` printed the same reply for {alike} of {COMMANDS}. Tuning took {seconds:.0f} s.")
    agrees = right == round(metrics["eval_accuracy"] * len(examples)) and alike == COMMANDS
    return 0 if agrees and metrics["eval_accuracy"] > metrics["eval_accuracy_before"] else 1


if __name__ == "__main__":
    sys.exit(main())
