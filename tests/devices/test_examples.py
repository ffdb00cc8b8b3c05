import re
import warnings

import pytest
import torch
from safetensors.torch import load_file

from shardpipe import SlowPathWarning
from tests.oracle import assert_close
from tests.prompts.tiny_lm import train_tokenizer
from tests.run_example import run_example
from tests.tiny_models import tiny_model
from tests.vision import vision_model


@pytest.mark.virtual
def test_device_order(devices, tmp_path):
    tiny_model("llama", num_hidden_layers=8, intermediate_size=512).save_pretrained(tmp_path)
    output = run_example("device_order", tmp_path, "--stages", f"{devices[3]},{devices[0]}")
    roomy, tight = (int(last) for last in re.findall(rf"{devices[3]} +0-(\d)", output))
    assert tight < roomy
    assert re.findall(r"(\S+): a peak", output) == [devices[3], devices[0]]


def test_the_lens_reaches_past_the_first_device(devices, tmp_path):
    tokenizer = train_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    tiny_model("qwen3", vocab_size=len(tokenizer), tie_word_embeddings=True).save_pretrained(tmp_path)
    arguments = (tmp_path, "--text", "Two words", "--out", tmp_path / "lens.svg", "--stages")
    output = run_example("logit_lens", *arguments, ",".join(devices))
    assert "block 3: attention" in output
    assert output == run_example("logit_lens", *arguments, "cpu")


@pytest.mark.parametrize(("model_type", "make"), [("minicpm3", tiny_model), ("gemma3", vision_model)])
def test_harvest_keeps_the_models_depth_and_every_device_busy(devices, tmp_path, model_type, make):
    """MiniCPM3 scales each block by the depth, and Gemma 3 has it in a nested config."""
    tokenizer, text = train_tokenizer(), "Two words"
    tokenizer.save_pretrained(tmp_path)
    unsplit = make(model_type, vocab_size=len(tokenizer))
    unsplit.save_pretrained(tmp_path)
    (tmp_path / "corpus.txt").write_text(text)
    options = ["--corpus", tmp_path / "corpus.txt", "--out", tmp_path / "out", "--rows", 2, "--max-tokens", 16]
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        run_example("harvest", tmp_path, "--stages", ",".join(devices[:2]), *options)
    shard = load_file(tmp_path / "out" / "00000.safetensors")
    with torch.no_grad():
        assert_close(shard["activations"], unsplit(shard["ids"][None], output_hidden_states=True).hidden_states[2][0])
