import pytest
import torch
from transformers import AutoConfig

from shardpipe.partition.model.anatomy import find_anatomy
from shardpipe.partition.probing.narrow import narrow_model
from tests.tiny_models import CORE_TYPES, tiny_config, tiny_model


def structure(model):
    return {name: type(module) for name, module in model.named_modules()}, set(dict(model.named_parameters()))


@pytest.mark.parametrize("model_type", CORE_TYPES)
def test_a_full_size_config_gives_a_small_model_as_deep(model_type):
    config = AutoConfig.for_model(model_type, dtype="bfloat16")
    before = config.to_dict()
    model = narrow_model(config)
    assert config.to_dict() == before
    assert model.num_parameters() < 3e6
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert len(find_anatomy(model).blocks) == config.num_hidden_layers
    assert getattr(model.config, "layer_types", None) == getattr(config, "layer_types", None)
    assert model(torch.arange(12, 16)[None]).logits.isfinite().all()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("opt", {"word_embed_proj_dim": 48}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("qwen3_moe", {"mlp_only_layers": [1]}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
        ("deepseek_v3", {}),
        ("mamba2", {}),
    ],
)
def test_the_modules_and_ties_are_the_same(model_type, overrides):
    assert structure(narrow_model(tiny_config(model_type, **overrides))) == structure(
        tiny_model(model_type, **overrides)
    )


def test_settings_that_are_not_sizes_stay():
    settings = {"final_logit_softcapping": 3.0, "sliding_window": 7, "query_pre_attn_scalar": 144}
    config = narrow_model(AutoConfig.for_model("gemma2", attn_implementation="eager", **settings)).config
    assert {name: getattr(config, name) for name in settings} == settings
    assert config._attn_implementation == "eager"


def test_long_rope_keeps_its_threshold():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [2.0] * 36, "short_factor": [1.0] * 36}
    config = AutoConfig.for_model(
        "phi3", max_position_embeddings=131072, rope_parameters={**rope, "partial_rotary_factor": 0.75}
    )
    assert find_anatomy(narrow_model(config)).rope_limit == 4096


def test_llama_70b_is_the_same_whatever_the_seed_and_draws_no_number():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = AutoConfig.for_model("llama", num_hidden_layers=80, vocab_size=128256, pad_token_id=128004, **sizes)
    models = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        models.append(narrow_model(config))
        assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert (len(models[0].model.layers), models[0].config.num_key_value_heads) == (80, 2)
    assert models[0].num_parameters() < 3e6


def test_a_type_that_stays_large_is_refused():
    with pytest.raises(ValueError, match=r"a blt model cannot be split across ranks.*without `mesh`"):
        narrow_model(AutoConfig.for_model("blt"))
