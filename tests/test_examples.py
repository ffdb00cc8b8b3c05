"""An example gets a trained model only where its output must make sense. That of device order is in tests/devices."""

import re

import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from shardpipe import Prefix
from tests.generating import DIRECT
from tests.oracle import assert_close
from tests.run_example import SMALL, run_example
from tests.tiny_models import randomized, tiny_model


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A folder with GPT-2's tokenizer, and a narrow random model as deep as `SMALL`."""
    folder, tokenizer = tmp_path_factory.mktemp("gpt2"), AutoTokenizer.from_pretrained(SMALL)
    tokenizer.save_pretrained(folder)
    tiny_model("gpt2", vocab_size=len(tokenizer), num_hidden_layers=6, n_positions=1024).save_pretrained(folder)
    return folder


def numbers(pattern, text):
    return [float(x) for x in re.findall(pattern, text)]


def test_prompt_gradient():
    output = run_example("prompt_gradient")
    assert re.search(r"0-5.*\n.*6-11", output)
    assert numbers(r"largest value: (\S+)", output)[0] < 1e-4


def test_logit_lens(tmp_path):
    text, picture = r"$\nothing$ stays text. One, two, three,", tmp_path / "lens.png"
    output = run_example("logit_lens", SMALL, "--stages", "cpu,cpu,cpu", "--text", text, "--out", picture)
    assert re.search(r"block 5: attention .* MLP .* block output ' four'", output)
    assert imread(picture).std() > 0


def test_projector(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    tokenizer.save_pretrained(tmp_path)
    tiny_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=True).save_pretrained(tmp_path)
    output = run_example("projector", tmp_path, "--stages", "cpu=0,cpu=1-3")
    assert numbers(r"new vectors: (\S+)", output)[0] > 0.9


def test_dropout(untrained):
    rows = [
        numbers(r"\d+\.\d+", line) for line in run_example("dropout", untrained, "--stages", "cpu,cpu").splitlines()
    ]
    assert len(rows) == 6
    assert len({round(row[0]) for row in rows[2:]}) == 1
    assert rows[1] != rows[2] != rows[0]


def test_steering():
    output = run_example("steering", SMALL, "--stages", "cpu,cpu")
    against, plain, towards = numbers(r"good - bad = (\S+)", output)
    assert against < plain < towards
    *earlier, _ = numbers(r" (-?\d+\.\d+)", output.splitlines()[-1])
    assert not any(earlier)  # After the last block, only the last token matters.
    assert len(earlier) == 7


def test_harvest(untrained, tmp_path):
    texts = ["One, two, three.", "", "Café au lait", "A much longer line than the others are.", "End"]
    (tmp_path / "corpus.txt").write_text("\r\n".join(texts), encoding="utf-8-sig")
    options = ["--corpus", tmp_path / "corpus.txt", "--out", tmp_path / "out", "--rows", "2", "--shard-tokens", "8"]
    assert "transformer.h.2" in run_example("harvest", untrained, "--stages", "cpu,cpu", *options)
    shards = [load_file(file) for file in sorted((tmp_path / "out").iterdir())]
    whole = {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}
    assert (len(shards), whole["lines"].unique().tolist()) == (2, [1, 3, 4, 5])
    ids = AutoTokenizer.from_pretrained(SMALL)(texts[3], return_tensors="pt").input_ids
    expected = AutoModel.from_pretrained(untrained)(ids, output_hidden_states=True).hidden_states[3][0]
    assert_close(whole["activations"][whole["lines"] == 4], expected)


def test_dpo(untrained):
    output = run_example("dpo", untrained, "--stages", "cpu,cpu", "--steps", "3")
    first, second, third = numbers(r"loss (\S+)", output)
    assert first == 0.6931 > second > third  # At first the model is its own reference: log 2.
    computed, given = map(int, re.search(r"(\d+) tokens computed for (\d+)", output).groups())
    assert computed < given / 2


def test_grpo(untrained):
    output = run_example("grpo", untrained, "--stages", "cpu,cpu", "--steps", "1", "--samples", "4", "--tokens", "3")
    assert abs(numbers(r"loss (\S+)", output)[0]) < 1e-3  # Advantages sum to 0 in each group, and the ratios are 1.
    assert numbers(r"then (\S+),", output)[0] < -0.01
    assert numbers(r"(\d+)% computed", output)[0] < 40


@DIRECT
def test_image_gradient(tmp_path):
    """tests/engine/test_images.py has the real weights."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    AutoProcessor.from_pretrained(name).save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(name)
    narrow = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 3}
    config.vision_config.update(narrow)
    config.text_config.update(narrow | {"head_dim": 16})
    randomized(AutoModelForImageTextToText, config).save_pretrained(tmp_path)
    output = run_example("image_gradient", tmp_path, "--stages", "cpu,cpu", "--steps", "2")
    first, second = numbers(r"loss (\S+)", output)
    assert second < first
    assert re.fullmatch(r"before: '.+'\n(step .*\n){2}after: '.+'\n", output)


def test_causal_tracing(tmp_path):
    output = run_example("causal_tracing", SMALL, "--stages", "cpu,cpu", "--out", tmp_path / "trace.png")
    rows = {line.split()[0]: numbers(r"\d\.\d\d", line) for line in output.splitlines()[:-2]}
    assert rows["Paris"][0] > 3 * max(rows["Spain"]) < rows["in"][-1]  # The subject early, and the last token late.
    computed, given = numbers(r"(\d+) (?:tokens|given)", output.replace(",", ""))
    assert computed < 0.35 * given
    assert imread(tmp_path / "trace.png").std() > 0


def test_trained_prefix(untrained, tmp_path):
    output = run_example("trained_prefix", untrained, "--stages", "cpu,cpu", "--steps", "1", "--out", tmp_path)
    assert len(numbers(r"\d\.\d+", output.splitlines()[0])) == 3
    assert len(Prefix.from_pretrained(tmp_path)) == 8
    assert imread(tmp_path / "recall.png").std() > 0
