import pytest
from transformers import LlamaConfig

from shardpipe import Plan, ShardedModel, make_plan
from tests.tiny_models import tiny_model

GQA = LlamaConfig(num_key_value_heads=8, dtype="bfloat16")
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # Blocks, keys and values, heads, features, and bytes.
GPUS = {"cuda:0": "40GiB", "cuda:1": "40GiB"}


def cache_bytes(plan):
    return sum(stage.cache_bytes for stage in plan.stages)


@pytest.mark.parametrize(
    ("sharing", "context_tokens"),
    [
        ({}, 16 * 512),
        ({"prompt_length": 20}, 20 + 16 * 512),
        ({"prefix_len": 400, "group_size": 8}, 2 * 400 + 16 * 112),
        ({"prefix_len": 512, "group_size": 8}, 2 * 511 + 16),  # Each row has its last token for itself.
    ],
)
def test_the_cache_has_each_distinct_token_once(sharing, context_tokens):
    plan = make_plan(GQA, max_memory=GPUS, batch_size=16, seq_len=512, new_tokens=33, **sharing)
    assert cache_bytes(plan) == (context_tokens + 16 * 32) * TOKEN_BYTES


def test_rows_that_are_not_laid_out_count_too():
    step = {"batch_size": 16384, "seq_len": 8, "prefix_len": 8, "group_size": 16, "new_tokens": 3}
    plan = make_plan(GQA, max_memory=GPUS, **step)
    assert "scaled up" in plan.notes[-1]
    assert cache_bytes(plan) == (1024 * 7 + 16384 * 3) * TOKEN_BYTES


def test_the_cache_moves_the_cuts_and_can_refuse_the_step():
    options = {"max_memory": {"cuda:0": "20GiB", "cuda:1": "40GiB"}, "batch_size": 64, "virtual_stages": 1}
    short, long = (make_plan(GQA, **options, new_tokens=count) for count in (2, 3000))
    assert len(long.stages[0].blocks) < len(short.stages[0].blocks)
    assert all(stage.weight_bytes + stage.cache_bytes < stage.peak_bytes <= stage.budget_bytes for stage in long.stages)
    with pytest.raises(ValueError, match=r"64 x 512 tokens and 6000 new ones does not fit.*cuda.*1 more device"):
        make_plan(GQA, **options, new_tokens=6000)


def test_a_peak_is_the_greater_of_the_two_calls():
    options = {"stages": [("cuda:0", range(16)), ("cuda:1", range(16, 32))], "max_memory": GPUS, "prompt_length": 8}
    none, few, many = (
        [stage.peak_bytes for stage in make_plan(GQA, **options, new_tokens=count).stages] for count in (0, 2, 20_000)
    )
    assert none == few
    assert all(greater > less for greater, less in zip(many, few, strict=True))


@pytest.mark.parametrize(("prompt_length", "cause"), [(0, "nothing is trained"), (8, "a backward to the prompt")])
def test_a_frozen_model_is_not_refused_for_a_backward(prompt_length, cause):
    options = {"max_memory": dict.fromkeys(GPUS, "12GiB"), "batch_size": 2, "seq_len": 8192}
    with pytest.raises(ValueError, match="does not fit"):
        make_plan(GQA, **options, prompt_length=prompt_length)
    assert cause in make_plan(GQA, **options, prompt_length=prompt_length, new_tokens=64).notes[0]


def test_training_that_is_asked_for_must_fit():
    with pytest.raises(ValueError, match="does not fit"):
        make_plan(GQA, max_memory=dict.fromkeys(GPUS, "12GiB"), trainable=True, new_tokens=64)


def test_a_model_that_was_never_frozen_keeps_its_step_of_generation():
    model, step = tiny_model("llama").requires_grad_(True), {"batch_size": 2, "seq_len": 8, "new_tokens": 4}
    frozen = make_plan(model, stages=["cpu"], **step)
    plan = ShardedModel(model, stages=["cpu"], max_memory=frozen.stages[0].peak_bytes, step=step).plan
    assert (plan.step, cache_bytes(plan)) == (frozen.step, cache_bytes(frozen))
    assert "training the weights that require a gradient would not fit" in plan.notes[0]


def test_a_saved_plan_keeps_its_cache(tmp_path):
    plan = make_plan(GQA, max_memory=GPUS, new_tokens=64)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan and cache_bytes(plan)


@pytest.mark.parametrize("step", [{"new_tokens": -1}, {"new_tokens": 2.0}, {"prefix_len": 513}])
def test_a_wrong_count_is_named(step):
    with pytest.raises(ValueError, match=f"`{next(iter(step))}` is"):
        make_plan(GQA, max_memory=GPUS, **step)
