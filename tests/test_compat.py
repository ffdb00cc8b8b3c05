"""What leans on the insides of other libraries stays in shardpipe/compat, where an upgrade can be checked."""

import ast
import re
import tomllib

import peft
import pytest
from packaging.requirements import Requirement

from shardpipe.compat.pretrained import loss_function_of
from shardpipe.compat.vision import has_image_positions
from shardpipe.partition.model.rope import rope_limit
from tests.adapted import adapted_pair
from tests.borrowed_names import BORROWED, missing_names
from tests.oracle import make_batch
from tests.test_imports import ROOT, imports_under
from tests.tiny_models import tiny_model
from tests.vision import vision_model

PACKAGE = ROOT / "shardpipe"
OUTSIDE = sorted(file for file in PACKAGE.rglob("*.py") if file.parent.name != "compat")
# These start with an underscore, but are documented or have not changed in years.
STEADY = {"_replace", "_make", "_asdict", "_fields"}
STEADY |= {"_version", "_base", "_modules", "_parameters", "_buffers", "_save_to_state_dict"}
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


def test_every_borrowed_name_is_still_its_librarys():
    assert missing_names() == []


def test_every_private_name_in_a_string_is_listed_as_borrowed():
    ours = {"_is_scaffold", "_trl_forward", "_original_forward"}
    known = {*STEADY, *ours, *own_attributes(), *" ".join(BORROWED.values()).split()}
    sources = (file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py"))
    lookup = r'(?:(?:get|has)attr\(.*?, |\.get\(|\.pop\()"(_[a-z]\w+)"|"(_[a-z]\w+)" (?:not )?in '
    names = {"".join(groups) for source in sources for groups in re.findall(lookup, source)}
    assert "_activate_lora" in names
    assert {name for name in names - known if not name.startswith("_shardpipe")} == set()


def test_a_loss_function_is_found_wherever_transformers_keeps_it(monkeypatch):
    model = tiny_model("gpt2")
    monkeypatch.setattr(type(model), "loss_function", property(lambda self: self.renamed))
    model.renamed = print
    assert loss_function_of(model) is print


def test_rotary_tables_without_their_first_length_are_refused():
    model = tiny_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    del model.model.rotary_emb.original_max_seq_len
    with pytest.raises(AttributeError, match="original_max_seq_len"):
        rope_limit(model)


def test_image_positions_without_their_shifts_are_refused():
    model = vision_model("qwen3_vl")
    del model.model.rope_deltas
    with pytest.raises(RuntimeError, match="has no `rope_deltas`"):
        has_image_positions(model)


def test_adapters_without_their_switch_are_refused(monkeypatch):
    sharded, _ = adapted_pair("lora", "adapter first")
    monkeypatch.delattr(peft.tuners.tuners_utils.BaseTunerLayer, "_active_adapter")
    with pytest.raises(RuntimeError, match="have no `_active_adapter`"):
        sharded.score(**make_batch(), loss_fn=lambda out, _: out.token_losses.sum(1))


def test_the_oldest_peft_allowed_can_import_torchao():
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["peft"]
    assert "0.18.1" not in Requirement(wanted).specifier
