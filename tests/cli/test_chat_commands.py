"""`generate` shows the model the tokens that `tune` and `search` did."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from shardpipe import ShardedModel, SoftPrompt
from shardpipe.cli import job
from tests.prompts.chats import chat_tokenizer, messages
from tests.prompts.tiny_lm import PAIRS

SMALL = ["--steps", 2, "--prompt-length", 3]
TOAST = "<end>user\nToast<end>\n<end>assistant\n"


@pytest.fixture(scope="module")
def loaded(model_folder):
    return ShardedModel.from_pretrained(model_folder, stages=["cpu", "cpu"])


@pytest.fixture
def chat(loaded, monkeypatch):
    """Every command gets this tokenizer, and a model that is loaded already."""
    tokenizer = chat_tokenizer()
    monkeypatch.setattr(job, "load", lambda *args, **kwargs: (loaded, tokenizer))
    return tokenizer


@pytest.fixture
def shown(run, chat, monkeypatch):
    """Runs `generate`, and gives what the model saw, with `|` for a soft prompt, and the warnings."""

    def shown(*words):
        seen = []

        def generate(self, input_ids, prompt_at, prompt_embeds, **keywords):
            parts = chat.batch_decode([input_ids[0, : int(prompt_at)], input_ids[0, int(prompt_at) :]])
            seen.append(("" if prompt_embeds is None else "|").join(parts))
            return input_ids

        with monkeypatch.context() as patch:
            patch.setattr(ShardedModel, "generate", generate)
            warned = run("generate", *words).stderr
        return seen[0], warned

    return shown


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_json_lines_parquet_and_texts_with_a_system_give_the_same_losses(run, chat, shown):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [messages(text, target, system="Sort") for text, target in PAIRS]
    write_rows("chat.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "chat.parquet")
    results = []
    for data, *flags in (["chat.jsonl"], ["chat.parquet"], ["data.jsonl", "--chat", "--system", "Sort"]):
        run("tune", *SMALL, "--data", data, "--eval", data, "--prompt-at", "system", "--out", f"{data}.out", *flags)
        metrics = json.loads(Path(f"{data}.out/metrics.json").read_text())
        results.append([metrics[key] for key in ("losses", "eval_loss_before", "eval_loss", "eval_accuracy")])
        assert shown("m", "Toast", "--prompt", f"{data}.out")[0] == f"<end>system\n|Sort<end>\n{TOAST}"
    assert results[0] == results[1] == results[2]


@pytest.mark.filterwarnings("default")
def test_the_folder_brings_its_templates_and_flags_replace_them(run, chat, shown):
    flags = ["--chat", "--system", "Sort", "--template", "Q: {text}?", "--prompt-at", "after-text"]
    hint = shlex.split(run("tune", *SMALL, "--data", "data.jsonl", *flags, "--out", "p").stdout.splitlines()[-1])
    chat.chat_template = "the model's template has changed since"
    row = "<end>system\n{}<end>\n<end>user\n{}|<end>\n<end>assistant\n".format
    assert shown(*hint[2:])[0] == row("Sort", f"Q: {PAIRS[0][0]}?")
    assert shown("m", "Toast", "--prompt", "p") == (row("Sort", "Q: Toast?"), "")
    seen, warned = shown("m", "Q: Toast?", "--prompt", "p", "--chat")
    assert seen == row("Sort", "Q: Toast?") and "it is used as it is" in warned
    assert shown("m", "Toast", "--prompt", "p", "--system", "Hi", "--template", "{text}")[0] == row("Hi", "Toast")


def test_a_searched_text_keeps_its_place_and_either_kind_replaces_the_other(run, shown):
    flags = ["--data", "data.jsonl", "--chat", "--prompt-at", "system", "--out", "p", "--overwrite"]
    run("tune", *SMALL, *flags)
    run("search", *SMALL, *flags, "--candidates", 2)
    text = Path("p/prompt.txt").read_text().removesuffix("\n")
    assert shown("m", "Toast", "--prompt", "p")[0] == f"<end>system\n{text}<end>\n{TOAST}"
    assert not Path("p/placed_prompt.safetensors").exists()
    run("tune", *SMALL, "--data", "data.jsonl", "--out", "p", "--overwrite")
    assert shown("m", "Toast", "--prompt", "p")[0] == "|Toast"


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("command", ["tune", "search"])
def test_another_model_gets_the_prompt_in_its_own_chat_template(run, chat, shown, loaded, monkeypatch, command):
    run(command, *SMALL, "--data", "data.jsonl", "--chat", "--out", "p")
    chat.chat_template = "[{{ messages[0].content }}]"
    assert shown("m", "Toast", "--prompt", "p")[0].endswith("Toast<end>\n<end>assistant\n")
    monkeypatch.setattr(loaded, "name_or_path", "other")
    seen, warned = shown("other", "Toast", "--prompt", "p", "--chat")
    assert seen == ("|[Toast]" if command == "tune" else f"[{Path('p/prompt.txt').read_text()}Toast]")
    assert "not for other" in warned


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("command", ["tune", "search"])
def test_a_model_is_the_same_under_any_path_to_it(run, chat, shown, loaded, model_folder, monkeypatch, command):
    for link in ("best", "latest"):
        Path(link).symlink_to(model_folder)
    monkeypatch.setattr(loaded, "name_or_path", "best")
    run(command, *SMALL, "--data", "data.jsonl", "--chat", "--out", "p")
    chat.chat_template, folder = "[{{ messages[0].content }}]", Path("p").resolve()
    for name, place in (("best", "."), ("latest", "."), (".", model_folder)):
        monkeypatch.chdir(place)
        monkeypatch.setattr(loaded, "name_or_path", name)
        seen, warned = shown(name, "Toast", "--prompt", folder)
        assert seen.endswith("Toast<end>\n<end>assistant\n") and not warned


def test_a_folder_without_a_layout_takes_its_text_and_chat_from_the_command(run, shown):
    run("tune", *SMALL, "--data", "data.jsonl", "--chat", "--template", "Q: {text}", "--out", "p")
    Path("p/prompt_layout.json").unlink()
    assert shown("m", "Toast", "--prompt", "p")[0] == "|Toast"
    assert shown("m", "Toast", "--prompt", "p", "--chat")[0] == f"|<end>system\nHelp<end>\n{TOAST}"


@pytest.mark.filterwarnings("default")
def test_what_a_folder_cannot_supply_is_warned_of(run, shown):
    write_rows("chat.jsonl", [{**messages("Toast", "food", system=system), "by": "Ann"} for system in "ab"])
    result = run("tune", *SMALL, "--data", "chat.jsonl", "--template", "{by}: {text}", "--out", "p")
    assert "2 conversations with 2 replies on lines 1 to 2" in result.stdout
    _, warned = shown("m", "Toast", "--prompt", "p")
    assert "pass one as --system" in warned and "write TEXT in that form" in warned
    seen, warned = shown(*shlex.split(result.stdout.splitlines()[-1])[2:])
    assert seen.startswith("|<end>system\na<end>\n<end>user\nAnn: Toast<end>") and not warned


def test_the_suggested_command_asks_as_the_evaluation_did(run, shown):
    write_rows("chat.jsonl", [messages("Rice", "food", system="Sort")])
    write_rows("held.jsonl", [messages("Toast", "food", system="Name")])
    result = run("tune", *SMALL, "--data", "chat.jsonl", "--eval", "held.jsonl", "--dtype", "fp32", "--out", "p")
    hint = shlex.split(result.stdout.splitlines()[-1])[2:]
    assert shown(*hint)[0] == f"|<end>system\nName<end>\n{TOAST}"
    assert hint[-2:] == ["--dtype", "float32"]


def test_a_placed_prompt_s_folder_is_not_a_model(run):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "prompt-layout-v1", "p")
    assert SoftPrompt.from_pretrained("p").layout.prompt_at == "system"
    assert "give generate --prompt p" in run("generate", "p", "Toast", exit_code=1).stderr
