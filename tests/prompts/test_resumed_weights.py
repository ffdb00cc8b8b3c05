"""A run resumes only on the weights that it began with, in whatever format they are."""

import pytest
import torch

from shardpipe import ShardedModel, tune_prompt
from tests.prompts.tiny_lm import PAIRS
from tests.quantizing import config_of
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("name", ["nested", "int8", "llm.int8"])
def test_changed_quantized_weights_are_refused_and_another_split_is_not(tokenizer, tmp_path, name):
    unsplit = tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=2).bfloat16().requires_grad_(False)

    def tune(**placing):
        unsplit.save_pretrained(tmp_path / "model")
        model = ShardedModel.from_pretrained(tmp_path / "model", quantization_config=config_of(name), **placing)
        options = {"prompt_length": 2, "steps": 1, "batch_size": 1, "out": tmp_path / "run", "resume": True}
        return tune_prompt(model, tokenizer, PAIRS, **options).prompt.weight

    assert torch.equal(tune(stages=["cpu"]), tune(stages=["cpu", "cpu"]))
    unsplit.model.layers[1].mlp.down_proj.weight[0] *= 2  # This changes a scale, and none of the packed values.
    with pytest.raises(ValueError, match=r"cannot resume: .*quantized weights"):
        tune(stages=["cpu"])
