"""A saved prompt knows its place, and nothing puts it in another."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from shardpipe import ShardedModel, SoftPrompt
from shardpipe.prompts.generation import load_prompt
from shardpipe.prompts.layout import Layout
from tests.prompts.chats import TOOLS, chat_tokenizer, messages, written_greedy

FIXTURE = Path(__file__).parents[1] / "fixtures" / "prompt-layout-v1"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_first_version_opens_and_is_saved_again_as_it_was(tokenizer, tmp_path):
    SoftPrompt.from_pretrained(FIXTURE).save_pretrained(tmp_path)
    for folder in (FIXTURE, tmp_path):
        prompt = SoftPrompt.from_pretrained(folder)
        assert torch.equal(prompt.weight, torch.arange(8.0).view(2, 4))
        assert (prompt.base_model, prompt.layout.prompt_at) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "system")
        inputs = prompt.inputs(tokenizer, "Fun")
        ids, at = inputs["input_ids"][0], int(inputs["prompt_at"])
        assert tokenizer.batch_decode([ids[:at], ids[at:]]) == ["2026<system>", "Be brief.<user>Review: Fun"]


def test_a_placed_prompt_replaces_one_that_peft_loads_and_peft_then_refuses(unsplit, model_folder, tmp_path):
    peft = pytest.importorskip("peft")
    SoftPrompt(torch.zeros(2, 16), base_model=model_folder).save_pretrained(tmp_path)
    peft.PeftConfig.from_pretrained(tmp_path)
    SoftPrompt(torch.ones(2, 16), base_model=model_folder, layout=Layout("after-text")).save_pretrained(tmp_path)
    assert names(tmp_path) == ["placed_prompt.safetensors", "prompt_layout.json"]
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        peft.PeftModel.from_pretrained(unsplit, str(tmp_path))
    with pytest.raises((OSError, ValueError)):
        ShardedModel.from_pretrained(tmp_path)
    SoftPrompt(torch.zeros(2, 16)).save_pretrained(tmp_path)
    assert names(tmp_path) == ["adapter_config.json", "adapter_model.safetensors", "prompt_layout.json"]
    assert SoftPrompt.from_pretrained(tmp_path).layout == Layout()


def test_a_prompt_that_peft_saved_over_a_placed_one_is_not_mixed_with_it(tmp_path):
    for source in (FIXTURE, FIXTURE.with_name("prompt-v1")):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="holds two prompts"):
        SoftPrompt.from_pretrained(tmp_path)


def test_a_search_s_folder_without_a_layout_opens(tmp_path):
    (tmp_path / "prompt.txt").write_text("a b\n")
    saved = load_prompt(tmp_path)
    assert (saved.prompt, saved.layout) == ("a b", None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "format version 3: upgrade"),
        ({"prompt_at": "end"}, "is damaged"),
        ({"chat": "no"}, "is damaged"),
        ({"kind": "text"}, "holds a prompt of text"),
    ],
)
def test_a_layout_that_cannot_be_followed_is_refused(tmp_path, change, cause):
    path = Path(shutil.copytree(FIXTURE, tmp_path / "a"), "prompt_layout.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        SoftPrompt.from_pretrained(path.parent)


def test_inputs_put_the_prompt_in_its_place_in_each_row(model, unsplit):
    tokenizer, layout = chat_tokenizer(), Layout("after-text", chat=True, system="Sort", template="Q {text}")
    prompt = SoftPrompt(SoftPrompt.from_vocab(model, 3, seed=0).weight, layout=layout)
    inputs = prompt.inputs(tokenizer, ["The band played.", messages("a", "b", "c", system="d")["messages"]])
    ids = model.generate(**inputs, max_new_tokens=4, do_sample=False, pad_token_id=0)[:, inputs["input_ids"].shape[1] :]
    written = [
        "<end>system\nSort<end>\n<end>user\nQ The band played.|<end>\n<end>assistant\n",
        "<end>system\nd<end>\n<end>user\nQ a|<end>\n<end>assistant\nb<end>\n<end>user\nQ c<end>\n<end>assistant\n",
    ]
    expected = [written_greedy(unsplit, tokenizer, each, 4, prompt.weight) for each in written]
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == expected
    with pytest.raises(ValueError, match="must end with a user's turn"):
        prompt.inputs(tokenizer, [messages("a", "b")["messages"]])


def test_the_second_version_keeps_its_tools_and_is_what_is_saved(tmp_path):
    folder = FIXTURE.with_name("prompt-layout-v2")
    prompt = SoftPrompt.from_pretrained(folder)
    assert json.loads(prompt.layout.tools) == TOOLS
    prompt.save_pretrained(tmp_path)
    saved, stored = (json.loads((each / "prompt_layout.json").read_text()) for each in (tmp_path, folder))
    assert (saved, saved["version"]) == (stored, 2)
