import re

import pytest

from tests.prompts.tiny_lm import train_tokenizer
from tests.run_example import run_example
from tests.tiny_models import tiny_model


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
