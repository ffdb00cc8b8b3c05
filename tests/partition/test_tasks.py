"""Loading and planning classifiers and backbones."""

import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from shardpipe import ShardedModel, describe_fast_paths, make_plan
from tests.classifiers import ragged, scores_alone, states_alone, tiny_classifier
from tests.oracle import assert_close
from tests.tiny_models import tiny_model

STAGES = {"stages": ["cpu"] * 2}


def test_a_classifier_is_loaded_and_saved_as_one(tmp_path):
    unsplit, batch = tiny_classifier("gpt2"), ragged()
    unsplit.save_pretrained(tmp_path / "first")
    ShardedModel.from_pretrained(tmp_path / "first", **STAGES).save_pretrained(tmp_path / "second")
    loaded = ShardedModel.from_pretrained(tmp_path / "second", **STAGES)
    assert_close(loaded(**batch).logits, scores_alone(unsplit, **batch))
    backbone = ShardedModel.from_pretrained(tmp_path / "second", auto_class=AutoModel, **STAGES)
    backbone.save_pretrained(tmp_path / "third")
    backbone = ShardedModel.from_pretrained(tmp_path / "third", auto_class=AutoModel, **STAGES)
    assert_close(backbone(**batch).last_hidden_state, states_alone(unsplit.transformer, **batch))
    with pytest.raises(ValueError, match="is a GPT2ForSequenceClassification, not a causal LM"):
        ShardedModel.from_pretrained(tmp_path / "first", auto_class=AutoModelForCausalLM)
    with pytest.raises(ValueError, match="`auto_class` is AutoModelForMaskedLM"):
        ShardedModel.from_pretrained(tmp_path / "first", auto_class=AutoModelForMaskedLM)


def test_a_new_head_is_initialised_and_an_adapter_brings_it_back(tmp_path, recwarn):
    tiny_model("llama", pad_token_id=1).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    with pytest.warns(UserWarning, match=r"has no score\.weight, so the head is new"):
        model = ShardedModel.from_pretrained(tmp_path / "base", peft_config=config, num_labels=1, **STAGES)
    assert 0.01 < model.get_base_model().score.weight.std() < 0.03  # The config's `initializer_range` is 0.02.
    model.save_pretrained(tmp_path / "adapter")
    loaded = ShardedModel.from_pretrained(tmp_path / "adapter", **STAGES)
    assert not [each for each in recwarn if "head is new" in str(each.message)]
    assert torch.equal(loaded(**ragged()).logits, model(**ragged()).logits)


def test_an_adapter_for_features_gets_a_backbone(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=2, init_lora_weights=False)
    ShardedModel.from_pretrained(tmp_path / "base", peft_config=config, **STAGES).save_pretrained(tmp_path / "adapter")
    loaded = ShardedModel.from_pretrained(tmp_path / "adapter", **STAGES)
    unsplit = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert_close(loaded(**ragged()).last_hidden_state, states_alone(unsplit, **ragged()))


def test_a_plan_counts_the_head_that_the_model_has(tmp_path):
    def weight_bytes(model, **options):
        return sum(stage.weight_bytes for stage in make_plan(model, **STAGES, **options).stages)

    model = tiny_classifier("llama")
    model.save_pretrained(tmp_path)
    whole, bare = weight_bytes(tmp_path), weight_bytes(tmp_path, auto_class=AutoModel)
    assert whole - bare == model.score.weight.nbytes
    assert whole == weight_bytes(model) == weight_bytes(model.config, auto_class=AutoModelForSequenceClassification)
    for options in ({}, {"auto_class": AutoModel}):
        assert describe_fast_paths(tmp_path, **options) == "Fast paths: overlap, shared starts, token chunks, packs."
    with pytest.raises(ValueError, match="`new_tokens`"):
        make_plan(tmp_path, new_tokens=4, **STAGES)
