"""The steps that `tune` and `search` share. Whatever can fail without the model is tried before it loads."""

import math
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, TypedDict

import click

from shardpipe.cli import job
from shardpipe.cli.options import FileFlags, RunFlags, file_options, model_options
from shardpipe.cli.report import Report
from shardpipe.prompts import out_folder
from shardpipe.prompts.data.conversations import system_of
from shardpipe.prompts.data.examples import Example, builtin_task, label_counts, read_examples, replies
from shardpipe.prompts.data.rows import PARQUET_SUFFIXES, shorten, unit_of
from shardpipe.prompts.data.template import Template
from shardpipe.prompts.layout import Layout, Place, layout_for

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from shardpipe import ShardedModel
    from shardpipe.prompts.task import OnEval, OnStep

_DEFAULT_ROOT = Path("out")
_TEXT_FILE_FLAGS = ["no_header", "header_line", "quotes", "delimiter", "encoding"]
_SAMPLED_EXAMPLES, _CHARACTERS_A_TOKEN = 1000, 4


class RunArguments(TypedDict):
    """The keywords that `tune_prompt` and `search_prompt` both take."""

    model: "ShardedModel"
    tokenizer: "PreTrainedTokenizerBase"
    examples: list[Example]
    eval: list[Example] | None
    prompt_length: int
    steps: int
    batch_size: int
    seed: int
    init_text: str | None
    chat: bool
    system: str | None
    prompt_at: Place
    eos: bool
    out: Path
    overwrite: bool
    on_step: "OnStep"
    on_eval: "OnEval"


@contextmanager
def prepared_run(command: str, name: str, flags: RunFlags, *, resume: bool = False) -> Iterator[RunArguments]:
    """Gives the keywords for `tune_prompt` or `search_prompt`. On success, shows how to use the prompt."""
    loading, reading = model_options.take(flags), file_options.take(flags)
    data, held_out_data, out = flags["data"], flags["eval"], flags["out"]
    with job.device_mesh(flags["dp"], loading["stages"]) as mesh:
        examples, held_out = job.on_first_rank(lambda: _read(data, held_out_data, reading))
        layout = layout_for(
            examples, held_out or [], chat=flags["chat"], system=flags["system"], prompt_at=flags["prompt_at"]
        )
        sources = [Path(name), *(each for each in (data, held_out_data, loading["stages"]) if isinstance(each, Path))]
        with (
            _folder(command, out, sources, resume, flags["overwrite"]) as folder,
            Report(len(held_out or ())) as report,
        ):
            check = partial(_check_chat, layout, examples + (held_out or [])) if layout.chat else None
            model, tokenizer = job.load(name, mesh, step=_usual_step(examples, flags), check=check, **loading)
            _warn_of_control_tokens(reading["template"], tokenizer)
            job.say(f"\n{model.plan}\n")
            report.scoring()
            yield RunArguments(
                model=model,
                tokenizer=tokenizer,
                examples=examples,
                eval=held_out,
                prompt_length=flags["prompt_length"],
                steps=flags["steps"],
                batch_size=flags["batch_size"],
                seed=flags["seed"],
                init_text=flags["init_text"],
                chat=flags["chat"],
                system=flags["system"],
                prompt_at=flags["prompt_at"],
                eos=flags["eos"],
                out=folder,
                overwrite=flags["overwrite"],
                on_step=report.step,
                on_eval=report.evaluation,
            )
    job.say(f"Saved in {folder}. Try it:")
    job.say("  " + _generate_command(name, next(replies(held_out or examples)), layout, folder, flags))


def _check_chat(layout: Layout, examples: list[Example], tokenizer: "PreTrainedTokenizerBase") -> None:
    from shardpipe.prompts.chat_template import source_of
    from shardpipe.prompts.encoding import Encoder

    source = source_of(tokenizer, any(example.tools for example in examples))
    Encoder(tokenizer, replace(layout, chat_template=source)).check_turns(examples)


def _warn_of_control_tokens(template: str, tokenizer: "PreTrainedTokenizerBase") -> None:
    from shardpipe.prompts.plain_text import PlainText

    if job.rank() == 0 and (found := PlainText(tokenizer).special.search(template)):
        message = f"{found[0].strip()} in --template is read as plain text: --chat and --eos add control tokens."
        warnings.warn(message, stacklevel=2)


def _usual_step(examples: list[Example], flags: RunFlags) -> dict[str, int]:
    """For the planner, which runs before the tokenizer is known. Few labels make the head light, and move the cuts."""
    sample = examples[:: len(examples) // _SAMPLED_EXAMPLES + 1]
    system = len(flags["system"] or "")
    sizes = []
    for each in sample:
        learned = sum(len(turn.content) for turn in each.turns if turn.learned)
        read = sum(len(turn.content) for turn in each.turns if not turn.learned) or len(each.text)
        sizes.append((system + len(each.tools) + read, learned + len(each.target)))
    text, target = (math.ceil(fmean(part) / _CHARACTERS_A_TOKEN) for part in zip(*sizes, strict=True))
    shape = {"seq_len": text + target, "labels_per_row": target}
    return shape | {"batch_size": min(flags["batch_size"], len(examples)), "prompt_length": flags["prompt_length"]}


def _generate_command(name: str, example: Example, layout: Layout, folder: Path, flags: RunFlags) -> str:
    template = Template(layout.template)
    bare = template.inside(example.text)
    text = example.text if bare is None or template.fits(bare) else bare
    words = ["shardpipe", "generate", name, _as_typed(text), "--prompt", str(folder)]
    if (system := system_of(example.turns)) is not None and system != layout.system:
        words += ["--system", _as_typed(system)]
    words += ["--dtype", flags["dtype"]] if flags["dtype"] else []
    words += ["--quantize", flags["quantize"]] if flags["quantize"] else []
    if flags["offload"]:
        budget = flags["max_memory"]
        budget = ",".join(map("=".join, budget.items())) if isinstance(budget, dict) else budget
        words += ["--offload", flags["offload"], *(["--max-memory", budget] if budget else [])]
    return shlex.join(words)


def _as_typed(text: str) -> str:
    text = text.replace("\\", "\\\\").replace("\n", "\\n")
    return "TEXT" if len(text) > 200 or text.startswith("-") or not text.isprintable() else text


def _read(
    data: Path | None, held_out_data: Path | None, reading: FileFlags
) -> tuple[list[Example], list[Example] | None]:
    if data is None:
        _refuse_flags(["eval", *reading], "is for your own data: pass --data too")
        examples, held_out = builtin_task()
        job.say(f"Built-in task: name a sentence's topic. {len(examples)} examples, and {len(held_out)} held out.")
        return examples, held_out
    if all(path.suffix.lower() in PARQUET_SUFFIXES for path in (data, held_out_data) if path):
        _refuse_flags(_TEXT_FILE_FLAGS, "means nothing for Parquet: drop it")
    return _read_file(data, reading), _read_file(held_out_data, reading) if held_out_data else None


def _refuse_flags(names: list[str], cause: str) -> None:
    context = click.get_current_context()
    for name in names:
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} {cause}.")


def _read_file(path: Path, reading: FileFlags) -> list[Example]:
    examples = read_examples(path, **reading)
    first, last = next(replies(examples)), examples[-1]
    text = first.text if len(first.text) <= 70 else f"{first.text[:40]} ... {first.text[-25:]}"
    count = f"{len(examples):,} examples"
    if any(example.turns for example in examples):
        answers = sum(1 + sum(turn.learned for turn in example.turns) for example in examples)
        count = f"{len(examples):,} conversations with {answers:,} replies"
    job.say(f"{path}: {count} on {unit_of(str(path))}s {first.line:,} to {last.line:,}. The first:")
    job.say(f"  {text!r} -> {first.target[:70]!r}")
    if system := system_of(first.turns):
        job.say(f"  System: {shorten(system)}")
    if counts := label_counts(examples):  # a mistyped label shows here
        job.say("  Targets: " + ", ".join(f"{shorten(label)} {count:,}" for label, count in counts.items()))
    return examples


@contextmanager
def _folder(command: str, out: Path | None, inputs: Sequence[Path], resume: bool, overwrite: bool) -> Iterator[Path]:
    def claim() -> tuple[Path, bool]:
        is_ours = out is None or not out.exists()
        folder = out or out_folder.numbered_folder(_DEFAULT_ROOT, command, latest=resume)
        with out_folder.claimed(folder, inputs, resume=resume, overwrite=overwrite):  # The run claims it again.
            found = out_folder.latest_checkpoint(folder)
        if resume:
            job.say(f"Resuming the run in {folder}." if found else f"{folder} has no checkpoint yet: starting anew.")
        return folder, is_ours

    folder, is_ours = job.on_first_rank(claim)
    try:
        yield folder
    except BaseException:
        if job.rank() == 0 and is_ours:
            with suppress(OSError):  # It holds results, or another run's lock.
                folder.rmdir()
        raise
