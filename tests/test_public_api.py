"""A program written against a release keeps working, so a change to public_api.txt is a deliberate one."""

import dataclasses
import inspect
import re
from itertools import chain
from pathlib import Path

import click
import pytest
from torch import nn

import shardpipe
from shardpipe.cli import main
from shardpipe.compat.disguise import Disguise
from shardpipe.engine.runtime.profile import Profile
from shardpipe.partition.planning.plan import StagePlan, Step
from shardpipe.prompts import task
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.evaluation import Evaluation
from shardpipe.prompts.layout import Layout
from shardpipe.prompts.search import SearchResult
from shardpipe.prompts.search_judge import SetAside
from shardpipe.prompts.tuning import TuneResult

EXPECTED = Path(__file__).with_name("public_api.txt")

# Users meet these only as results, so their fields are public and their names and constructors are not.
RESULTS = {
    "plan.stages[i]": StagePlan,
    "plan.step": Step,
    "profile": Profile,
    "tune_prompt()": TuneResult,
    "search_prompt()": SearchResult,
    "search_prompt().set_aside": SetAside,
    "read_examples()[i]": Example,
    "prompt.layout": Layout,
    "on_step.step": task.Step,
    "on_eval.evaluation": Evaluation,
}
INTERNAL = {"Plan.placement", "Plan.budgets", "profile.add", "profile.call", "profile.span"}
INTERNAL |= {"read_examples()[i].place"}
INTERNAL |= {"ShardedModel.generate_batch"}  # The wrapped model's, behind a check.
INTERNAL |= {"SoftPrompt.extra_repr", "Transfer.extra_repr"}


def describe_function(name, function):
    """A line for each keyword, so that a new one only adds a line."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    ordered = [str(each) for each in parameters if each.kind != each.KEYWORD_ONLY and each.name != "self"]
    yield f"{name}({', '.join(ordered)})"
    for each in sorted((each for each in parameters if each.kind == each.KEYWORD_ONLY), key=lambda each: each.name):
        yield "    fast_paths=FastPaths()" if each.default == shardpipe.FastPaths() else f"    {each}"


def members(name, kind):
    """Also those of our own base classes, but for `Disguise`, which only passes for the wrapped model."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("shardpipe") and base is not Disguise]
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in sorted({*fields, *chain(*map(vars, bases)), *getattr(kind, "_OWN", ())}):
        value = inspect.getattr_static(kind, member, None)
        is_forwarded = type(value).__name__ == "_Forwarded"  # To the wrapped model: these are transformers' own.
        if not (member.startswith("_") or is_forwarded or f"{name}.{member}" in INTERNAL):
            yield member


def describe_members(name, kind):
    for member in members(name, kind):
        full_name = f"{name}.{member}"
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


def explained(doc):
    """The names that have an entry under "Args:" or "Attributes:". Several may share one."""
    section = re.split(r"^(?:Args|Attributes):$", inspect.cleandoc(doc), flags=re.MULTILINE)[1:]
    heads = re.findall(r"^    (\S[^:\n]*):\s+\S", "".join(section), re.MULTILINE)
    return sorted(name.lstrip("*") for head in heads for name in head.split(", "))


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def documented():
    """Each public thing, with its own docstring and the names that this must explain."""
    for name, value in ({name: getattr(shardpipe, name) for name in shardpipe.__all__} | RESULTS).items():
        if not inspect.isclass(value):
            yield pytest.param(value.__doc__, arguments(value), id=name)
            continue
        fields = []
        for member in members(name, value):
            found = getattr(value, member, None)
            if inspect.isroutine(found) or isinstance(found, property):
                wanted = [] if isinstance(found, property) else arguments(found)
                yield pytest.param(found.__doc__, wanted, id=f"{name}.{member}")
            else:
                fields.append(member)
        yield pytest.param(
            value.__doc__, arguments(value.__init__) if issubclass(value, nn.Module) else fields, id=name
        )


@pytest.mark.parametrize(("doc", "names"), list(documented()))
def test_a_docstring_explains_each_argument_and_no_other(doc, names):
    assert doc
    assert explained(doc) == sorted(names)


def test_a_name_that_is_only_mentioned_is_not_explained():
    doc = """Uses `a`.

    Args:
        b, *c: Unlike `d`, or
            e: this.
        f:
    """
    assert explained(doc) == ["b", "c"]


def test_names_signatures_and_flags_are_as_listed():
    assert describe() == EXPECTED.read_text(encoding="utf-8")


def test_no_other_name_is_offered():
    assert set(shardpipe._HOMES) == set(shardpipe.__all__) <= set(dir(shardpipe))
    assert not hasattr(shardpipe, "LanguageRunner")
