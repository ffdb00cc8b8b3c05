"""What leans on the insides of other libraries stays in shardpipe/compat, where an upgrade can be checked."""

import ast
import re

import pytest

from tests.test_imports import ROOT, imports_under

PACKAGE = ROOT / "shardpipe"
OUTSIDE = sorted(file for file in PACKAGE.rglob("*.py") if file.parent.name != "compat")
# These start with an underscore, but are documented or have not changed in years.
STEADY = {"_replace", "_make", "_asdict", "_fields"}
STEADY |= {"_version", "_base", "_modules", "_parameters", "_buffers"}
STEADY |= {"_attn_implementation", "_no_split_modules", "_keys_to_ignore_on_save"}
TRICKS = {
    "a walk of the call stack": r"_getframe|currentframe|inspect\.stack|\bf_back\b|\bf_locals\b",
    "a false class": r"def __class__|\.__class__ = ",
    "the private slot of a module's call": r"_call_impl",
    "a function rebuilt from its code": r"__globals__|__code__|FunctionType\(",
}


def own_attributes():
    """The names that the package's classes define."""
    for file in OUTSIDE:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls"):
                yield node.attr


def test_no_private_module_or_name_of_another_library_is_imported_outside():
    foreign = [(file, name) for file, name in imports_under("shardpipe") if not name.startswith("shardpipe.")]
    assert [(file, name) for file, name in foreign if re.search(r"\._[^_]", name) and "compat" not in file] == []


def test_no_private_attribute_of_another_library_is_used_outside():
    allowed = STEADY | set(own_attributes())
    found = [
        f"{file.relative_to(ROOT)}:{node.lineno} {node.attr}"
        for file in OUTSIDE
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr) and node.attr not in allowed
    ]
    assert found == []


@pytest.mark.parametrize("trick", TRICKS)
def test_a_trick_is_played_only_inside(trick):
    files = (file for file in PACKAGE.rglob("*.py") if re.search(TRICKS[trick], file.read_text(encoding="utf-8")))
    assert {file.parent.name for file in files} == {"compat"}
