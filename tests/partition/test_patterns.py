import pytest

from shardpipe.partition.model.patterns import matching_modules
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", num_hidden_layers=12)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("layers.1", ["model.layers.1"]),
        ("1.mlp", ["model.layers.1.mlp"]),
        ("norm", ["model.norm"]),
        ("model.layers.11.mlp", ["model.layers.11.mlp"]),
        ("layers.*", [f"model.layers.{i}" for i in range(12)]),
        ("layers.3.*.up_proj", ["model.layers.3.mlp.up_proj"]),
        (["lm_head", "2.mlp", "layers.2.mlp"], ["model.layers.2.mlp", "lm_head"]),
        ([], []),
    ],
)
def test_patterns_match_whole_segments_at_the_end(model, patterns, expected):
    assert matching_modules(model, patterns) == expected


@pytest.mark.parametrize("pattern", ["attn", "layers.*.q_proj", "*.lm_head", "layers.12", "", "q_pro.", "*_proj"])
def test_each_pattern_must_match(model, pattern):
    with pytest.raises(ValueError, match="no module's name ends with"):
        matching_modules(model, ["mlp", pattern])


def test_the_error_gives_near_names(model):
    with pytest.raises(ValueError, match="Near names: self_attn,"):
        matching_modules(model, "self_atn")


def test_a_module_is_not_a_pattern(model):
    with pytest.raises(TypeError, match="is a string"):
        matching_modules(model, [model.lm_head])
