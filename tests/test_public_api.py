"""A program written against a release keeps working, so a change to public_api.txt is a deliberate one."""

import dataclasses
import inspect
from pathlib import Path

import click

import shardpipe
from shardpipe.cli import main
from shardpipe.engine.runtime.profile import Profile
from shardpipe.partition.planning.plan import StagePlan, Step
from shardpipe.prompts import task
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.evaluation import Evaluation
from shardpipe.prompts.search import SearchResult
from shardpipe.prompts.tuning import TuneResult

EXPECTED = Path(__file__).with_name("public_api.txt")

# Users meet these only as results, so their fields are public and their names and constructors are not.
RESULTS = {
    "plan.stages[i]": StagePlan,
    "plan.step": Step,
    "profile": Profile,
    "tune_prompt()": TuneResult,
    "search_prompt()": SearchResult,
    "read_examples()[i]": Example,
    "on_step.step": task.Step,
    "on_eval.evaluation": Evaluation,
}
INTERNAL = {"Plan.placement", "Plan.budgets", "profile.add", "profile.call", "profile.span"}
INTERNAL |= {"read_examples()[i].place"}
INTERNAL |= {"SoftPrompt.extra_repr", "Transfer.extra_repr"}


def describe_function(name, function):
    """A line for each keyword, so that a new one only adds a line."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    ordered = [str(each) for each in parameters if each.kind != each.KEYWORD_ONLY and each.name != "self"]
    yield f"{name}({', '.join(ordered)})"
    for each in sorted((each for each in parameters if each.kind == each.KEYWORD_ONLY), key=lambda each: each.name):
        yield "    fast_paths=FastPaths()" if each.default == shardpipe.FastPaths() else f"    {each}"


def describe_members(name, kind):
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in sorted({*fields, *vars(kind), *getattr(kind, "_OWN", ())}):
        value, full_name = vars(kind).get(member), f"{name}.{member}"
        is_forwarded = type(value).__name__ == "_Forwarded"  # To the wrapped model: these are transformers' own.
        if member.startswith("_") or is_forwarded or full_name in INTERNAL:
            continue
        if inspect.isroutine(getattr(kind, member, None)):
            yield from describe_function(full_name, getattr(kind, member))
        else:
            yield full_name


def describe_name(name):
    value = getattr(shardpipe, name)
    if not inspect.isclass(value):
        yield from describe_function(name, value)
    elif issubclass(value, Warning):
        yield f"{name}, a {value.__base__.__name__}"
    else:
        if value not in (shardpipe.Plan, shardpipe.LossOutput):
            yield from describe_function(name, value.__init__)
        yield from describe_members(name, value)


def describe_command(name, command):
    def default(parameter):
        return f" = {parameter.default!r}" if type(parameter.default) in (int, float, str) else ""

    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    yield " ".join(["shardpipe", name, *(f"<{each.name}{default(each)}>" for each in arguments)])
    for option in sorted(set(command.params) - set(arguments), key=lambda each: each.opts):
        yield f"    {', '.join(option.opts)}{' (flag)' if option.is_flag else default(option)}"


def describe():
    sections = [
        *(describe_name(name) for name in shardpipe.__all__),
        *(describe_members(name, kind) for name, kind in RESULTS.items()),
        *(describe_command(name, command) for name, command in main.commands.items()),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def test_names_signatures_and_flags_are_as_listed():
    assert describe() == EXPECTED.read_text(encoding="utf-8")


def test_no_other_name_is_offered():
    assert set(shardpipe._HOMES) == set(shardpipe.__all__) <= set(dir(shardpipe))
    assert not hasattr(shardpipe, "LanguageRunner")
