import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from shardpipe import ShardedModel, SoftPrompt
from shardpipe.cli import job
from shardpipe.cli.stored import stored_config, stored_tokenizer
from tests.prompts.chats import TEMPLATES, chat_tokenizer


def assert_one_line(result, cause):
    assert result.stderr.startswith("Error: ")
    assert result.stderr.count("\n") == 1
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("command", "exit_code", "cause"),
    [
        ("tunne", 2, "No such command"),
        ("tune --stepz 3", 2, "--steps"),
        ("tune --steps 0", 2, "--steps"),
        ("tune --lr nan", 2, "not a positive number"),
        ("tune --lr 1e39", 2, "from 1e-37 to 1e+37"),
        ("tune --prompt-length 10000000", 2, "--prompt-length"),
        ("search --prompt-length 10000000", 2, "--prompt-length"),
        ("search --steps 100000000000000000000", 2, "--steps"),
        ("generate gpt2 caf\udce9", 2, "bytes that are not text"),
        ("tune . --out ./ --overwrite", 1, "is an input of this run"),
        ("tune --dtype int8", 2, "bfloat16"),
        ("tune --stages 0,1", 2, "is not like cuda:0,cuda:1"),
        ("tune --stages cpu=0-1,cpu", 2, "for only some stages"),
        ("tune --max-memory cpu=1GiB,2GiB", 2, "is not like 24GiB"),
        ("tune --labels 0,1", 2, "is not like 0=negative"),
        ("tune --encoding rot13", 2, "not a text encoding"),
        ("tune --eval data.jsonl", 2, "pass --data too"),
        ("search --template {text}:", 2, "pass --data too"),
        ("tune --prompt-at end", 2, "before-text"),
        ("tune --prompt-at system", 1, "pass --chat too"),
        ("search --system Sort", 1, "pass --chat too"),
        ("generate gpt2 text --system Sort", 1, "pass --chat too"),
        ("generate gpt2 text --template {a}{b}", 1, "has several fields"),
        ("tune --data a.parquet --no-header", 2, "--no-header means nothing for Parquet"),
        ("generate gpt2", 2, "TEXT"),
        ("tune --data absent.csv", 1, "absent.csv: no such file"),
        ("tune --data data.jsonl --text-column sentence", 1, "data.jsonl, line 1: no column 'sentence'"),
        ("tune --out .", 1, "is not empty"),
        ("search --out .", 1, "is not empty"),
        ("tune --out data.jsonl/out", 1, "cannot write to the folder"),
        ("tune --out new --resume --overwrite", 1, "pass only one"),
        ("tune --dp 2", 1, "launch with torchrun"),
        ("generate gpt2 text --prompt absent", 1, "absent is not a saved prompt"),
    ],
)
def test_a_mistake_gives_one_line_before_any_model_loads(run, monkeypatch, command, exit_code, cause):
    monkeypatch.setattr(job, "load", lambda *args, **kwargs: pytest.fail("the model was loaded"))
    assert_one_line(run(*command.split(), exit_code=exit_code), cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--stages cpu=0,cpu=0-1", "block"),
        ("--stages cpu=0-99999999999", "the model has 2 blocks"),
        ("--stages cuda:99", "cuda:99"),
        ("--stages absent.json", "absent.json"),
        ("--stages cpu --prompt-length 95", "exceed the model's 96 positions"),
    ],
)
def test_a_mistake_found_with_the_model_leaves_no_empty_folder(run, model_folder, flags, cause):
    assert_one_line(run("tune", model_folder, *flags.split(), exit_code=1), cause)
    assert not any(Path("out").iterdir())


def test_a_folder_without_a_tokenizer_is_named(run, unsplit):
    unsplit.save_pretrained("bare")
    assert_one_line(run("generate", "bare", "text", "--stages", "cpu", exit_code=1), "bare has no tokenizer")
    LlamaConfig().save_pretrained("llama")  # Its class of tokenizer raises, where others come out empty.
    assert_one_line(run("generate", "llama", "text", "--chat", exit_code=1), "llama has no tokenizer")


@pytest.mark.parametrize("name", ["~/adapter", "someone/adapter"])
def test_an_adapter_s_own_tokenizer_is_found_outside_a_plain_folder(model_folder, tmp_path, monkeypatch, name):
    cached = tmp_path / "models--someone--adapter"
    for file, text in {"refs/main": "0" * 40, f".no_exist/{'0' * 40}/config.json": ""}.items():
        (cached / file).parent.mkdir(parents=True)
        (cached / file).write_text(text)
    for folder in (tmp_path / "adapter", cached / "snapshots" / ("0" * 40)):
        chat_tokenizer().save_pretrained(folder)
        (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": model_folder}))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert stored_tokenizer(name).name_or_path == name.replace("~", str(tmp_path))


def test_an_adapter_gets_the_tokenizer_and_config_of_the_revision_that_it_pins(
    run, model_folder, tmp_path, monkeypatch
):
    cached = tmp_path / "models--someone--base"
    (cached / "refs").mkdir(parents=True)
    for revision, commit in {"main": "0" * 40, "first": "1" * 40}.items():
        (cached / "refs" / revision).write_text(commit)
        shutil.copytree(model_folder, cached / "snapshots" / commit)
    chat_tokenizer(byte_level=False).save_pretrained(cached / "snapshots" / ("0" * 40))
    GPT2Config().save_pretrained(cached / "snapshots" / ("0" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    SoftPrompt(torch.eye(2, 16), base_model=model_folder).save_pretrained("adapter")
    expected = run("generate", "adapter", "The soup needs").stdout
    config = Path("adapter/adapter_config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "someone/base", "revision": "first"})
    )
    assert run("generate", "adapter", "The soup needs").stdout == expected
    assert stored_config("adapter").n_embd == 16


def test_the_traceback_can_be_asked_for(run, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_TRACEBACK", "1")
    with pytest.raises(ValueError, match="no such file"):
        run("tune", "--data", "absent.csv")


def test_a_missing_library_gives_one_line(run, model_folder, monkeypatch):
    run("tune", model_folder, "--data", "data.jsonl", "--steps", "1", "--stages", "cpu", "--out", "adapter")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_one_line(run("generate", "adapter", "text", "--stages", "cpu", exit_code=1), "shardpipe[peft]")


def test_a_damaged_tokenizer_is_named(run, model_folder):
    Path(shutil.copytree(model_folder, "copy"), "tokenizer.json").write_text('{"a":')
    assert_one_line(run("generate", "copy", "text", "--stages", "cpu", exit_code=1), "the tokenizer of copy")


@pytest.mark.filterwarnings("default")
def test_generate_is_greedy_whatever_the_checkpoint_asks_and_warns_of_another_model_s_prompt(run, model_folder):
    Path(shutil.copytree(model_folder, "copy"), "generation_config.json").write_text('{"repetition_penalty": 50.0}')
    run("tune", model_folder, "--data", "data.jsonl", "--steps", "1", "--stages", "cpu", "--out", "p")
    own, other = (run("generate", name, "text", "--prompt", "p", "--stages", "cpu") for name in (model_folder, "copy"))
    assert own.stdout == other.stdout
    assert "Warning" not in own.stderr and "was tuned for" in other.stderr


def test_the_model_s_own_lora_survives_as_out(run, model_folder):
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), LoraConfig(fan_in_fan_out=True)).save_pretrained(
        "lora"
    )
    before = {path: path.read_bytes() for path in Path("lora").iterdir()}
    assert_one_line(run("tune", "lora", "--out", "lora", "--overwrite", "--steps", 1, exit_code=1), "another --out")
    assert {path: path.read_bytes() for path in Path("lora").iterdir()} == before


def test_a_plan_is_not_saved_over_a_file_of_the_model(run, model_folder):
    config = Path(shutil.copytree(model_folder, "copy"), "config.json")
    assert_one_line(run("plan", "copy", "--seq-len", 8, "--save", config, exit_code=1), "another --save")
    assert config.read_bytes() == Path(model_folder, "config.json").read_bytes()
    for _ in range(2):
        run("plan", "copy", "--seq-len", 8, "--save", "copy/plan.json")


def test_a_huge_count_of_rows_is_not_laid_out(run, model_folder):
    assert_one_line(run("plan", model_folder, "--batch-size", 10**9, exit_code=1), "at most 1,048,576 rows")
    generate = ["generate", model_folder, "Toast", "--max-new-tokens", 2]
    assert run(*generate, "--micro-batch-size", 10**9).stdout == run(*generate).stdout


def test_the_plan_is_for_no_more_rows_than_the_data_has(run, model_folder, monkeypatch):
    load = job.load

    def checked(*args, step, **kwargs):
        assert step["batch_size"] == 7
        return load(*args, step=step, **kwargs)

    monkeypatch.setattr(job, "load", checked)
    assert "Saved in" in run("tune", model_folder, "--data", "data.jsonl", "--steps", 1, "--batch-size", 10**9).stdout


@pytest.mark.filterwarnings("default")
def test_a_control_token_in_a_template_is_warned_of(run, model_folder):
    result = run("tune", model_folder, "--data", "data.jsonl", "--steps", 1, "--template", "{text}<end>")
    assert "<end> in --template is read as plain text" in result.stderr


@pytest.mark.parametrize(
    ("template", "command", "cause"),
    [
        (None, "tune copy --chat", "has no chat template"),
        (None, "generate copy Toast --chat", "has no chat template"),
        ("merges system", "search copy --chat --prompt-at system", "--prompt-at system needs a system turn"),
        ("refuses system", "generate copy Toast --chat --system Sort", "--system"),
    ],
)
def test_a_chat_template_is_tried_before_the_weights_load(run, model_folder, monkeypatch, template, command, cause):
    shutil.copytree(model_folder, "copy", ignore=shutil.ignore_patterns("chat_template.jinja"))
    if template:
        Path("copy/chat_template.jinja").write_text(TEMPLATES[template])
    monkeypatch.setattr(ShardedModel, "from_pretrained", lambda *args, **kwargs: pytest.fail("the weights were read"))
    assert_one_line(run(*command.split(), exit_code=1), cause)
