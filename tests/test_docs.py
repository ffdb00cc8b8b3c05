"""The manual's code runs, its commands parse, and its links lead somewhere."""

import inspect
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

import click
import pytest
import torch

from shardpipe.cli import main
from shardpipe.engine.run import Runner

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]

FENCE = re.compile(r"^(?P<skip><!-- not run -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?(?:.* -m )?shardpipe (.*)", re.MULTILINE)
SHELLS = ("", "sh", "bash", "shell", "console", "text")


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    lines_before: int
    is_skipped: bool


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    text = read(page)
    found = (
        Block(match["language"], match["code"], text.count("\n", 0, match.start("code")), bool(match["skip"]))
        for match in FENCE.finditer(text)
    )
    return [block for block in found if block.language in languages]


def commands(page):
    scripts = (block.code.replace("\\\n", " ") for block in blocks(page, *SHELLS))
    return [line for script in scripts for line in COMMAND.findall(script)]


def parse(line):
    name, *arguments = shlex.split(line, comments=True)
    return main.commands[name].make_context(name, arguments).params


def prose(page):
    return FENCE.sub("", read(page))


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@each([page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        code = compile("\n" * block.lines_before + block.code, page, "exec")  # A traceback shows the page's own line.
        if not block.is_skipped:
            exec(code, namespace)
    namespace.clear()  # A function defined there would keep the page's models alive in a cycle.


@each([page for page in PAGES if commands(page)])
def test_commands_parse(page):
    for line in commands(page):
        assert parse(line), line


def test_a_wrong_command_would_be_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\ntorchrun -m shardpipe tune --steps 3 \\\n    --stepz 3\n```\n")
    (line,) = commands(page)
    with pytest.raises(click.NoSuchOption):
        parse(line)


@each(PAGES)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


@each(PAGES)
def test_make_targets_exist(page):
    named = set(re.findall(r"(?:`|^)make ([a-z-]+)(?=`|$| +#| [A-Z_]+=)", read(page), re.MULTILINE))
    assert named <= set(re.findall(r"^([a-z-]+):", read(ROOT / "Makefile"), re.MULTILINE))


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(links(ROOT / "README.md"))


def test_the_api_page_has_every_public_name():
    names = re.compile(r"--[a-z-]+|(?<![\w<])[A-Za-z]\w*")
    listed = re.sub(r" = .*| \(flag\)|'.*'", "", read(ROOT / "tests" / "public_api.txt"))  # Without the defaults.
    assert set(names.findall(listed)) - set(names.findall(read(ROOT / "docs" / "api.md"))) == set()


def test_the_architecture_opens_with_the_step_as_it_is():
    assert blocks(ROOT / "docs" / "architecture.md", "python")[0].code == textwrap.dedent(
        inspect.getsource(Runner.step)
    )
