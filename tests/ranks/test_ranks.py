import pytest

from tests.generating import scaled_rope
from tests.offloaded import deep_model
from tests.prompts.tiny_lm import save_tiny_lm
from tests.ranks import model_scenarios, scenarios
from tests.ranks.launch import Ranks
from tests.tiny_models import tiny_model

# The first has middle stages, and the second replicas. A scenario that needs neither runs on two ranks, for less.
by_shape = pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """GPT-2 has a tied head and dropout, and Mistral a sliding window.

    Qwen3-Next has recurrent layers, Mamba cannot share a prompt, and the cuts of GLM and Gemma carry more.
    """
    root = tmp_path_factory.mktemp("models")
    for model_type in ("gpt2", "mistral", "qwen3_next", "mamba", "glm_moe_dsa", "gemma3n_text"):
        tiny_model(model_type).save_pretrained(root / model_type)
    model_type, config = scaled_rope("longrope")
    tiny_model(model_type, **config).save_pretrained(root / "longrope")
    deep_model(num_hidden_layers=8).save_pretrained(root / "deep")
    save_tiny_lm(root / "with tokenizer")
    return root


@pytest.fixture(scope="module")
def run(tmp_path_factory, folders):
    with Ranks(2, tmp_path_factory.mktemp("store")) as two, Ranks(4, tmp_path_factory.mktemp("store")) as four:

        def run(scenario, model_type, shape, *args):
            return (two if shape == (2,) else four).run(scenario, folders / model_type, shape, *args)

        yield run


@pytest.mark.parametrize(("model_type", "shape"), [("gpt2", (4,)), ("mistral", (2, 2)), ("mamba", (2,))])
def test_every_rank_gets_the_unsplit_results_and_holds_only_its_stage(run, model_type, shape):
    results, held = zip(*run(scenarios.losses_and_gradients, model_type, shape), strict=True)
    assert all(each == results[0] for each in results)
    blocks = [name for names in held[: shape[-1]] for name in names if ".h." in name or ".layers." in name]
    assert blocks and len(blocks) == len(set(blocks))


def test_every_rank_makes_the_choices_of_a_search_in_one_process(run, folders):
    first, second = run(scenarios.search, "with tokenizer", (2,))
    assert first == second
    ids, losses = scenarios.search(folders / "with tokenizer", None)
    assert first == (ids, pytest.approx(losses, rel=1e-4))


def test_token_chunks_of_fewer_rows_than_replicas(run):
    run(scenarios.token_chunks, "mistral", (2, 2))


@by_shape
def test_lent_heads_with_single_rows_chunks_and_packs(run, shape):
    run(scenarios.lent_heads_and_packs, "gpt2", shape)


def test_trees_groups_and_a_row_that_is_not_finite(run):
    shares = run(scenarios.trees_groups_and_a_row_that_is_not_finite, "mistral", (2, 2))
    assert sum(shares) / 2 <= 1.2  # Of the distinct tokens, computed by all replicas together.


@pytest.mark.parametrize(("shape", "stage"), [((2,), 0), ((4,), 3)], ids=str)
def test_a_head_replaced_on_one_rank(run, shape, stage):
    run(scenarios.a_head_replaced_on_one_rank, "gpt2", shape, stage)


@by_shape
def test_three_clipped_steps_and_the_checkpoint(run, shape, tmp_path):
    run(scenarios.three_steps, "gpt2", shape, tmp_path / "saved")


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_dropout_is_that_of_one_process(run, shape):
    run(scenarios.dropout, "gpt2", shape)


@pytest.mark.parametrize(("shape", "lengths"), [((4,), (5, 9, 3)), ((2, 2), (5, 9, 3)), ((2, 2), (6,))], ids=str)
def test_loss_fn_capture_and_intervene(run, shape, lengths):
    names = run(scenarios.custom_loss_and_taps, "gpt2", shape, lengths)
    assert [name for own in names[: shape[-1]] for name in own] == [f"transformer.h.{i}.mlp" for i in range(4)]


@pytest.mark.parametrize(("model_type", "shape"), [("qwen3_next", (2,)), ("glm_moe_dsa", (4,)), ("gemma3n_text", (4,))])
def test_recurrent_state_and_what_cuts_carry(run, model_type, shape):
    run(model_scenarios.in_fp64, model_type, shape)


@pytest.mark.parametrize(("model_type", "shape"), [("gpt2", (4,)), ("mistral", (2, 2)), ("qwen3_next", (2,))], ids=str)
def test_generation(run, model_type, shape):
    run(scenarios.generation, model_type, shape)


@pytest.mark.parametrize(("model_type", "shape"), [("mistral", (2, 2)), ("qwen3_next", (2,))], ids=str)
def test_where_several_prompts_and_a_prefix(run, model_type, shape):
    run(scenarios.experiments, model_type, shape)


def test_generation_past_a_switch_of_the_rotary_table(run):
    run(scenarios.greedy_past_a_switch_of_the_rotary_table, "longrope", (2,))


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
def test_a_tensor_used_on_several_stages_gets_its_whole_gradient(run, shape):
    run(scenarios.one_tensor_on_several_stages, "gpt2", shape)


def test_a_new_adapter_trains_and_saves(run, tmp_path):
    run(scenarios.lora, "mistral", (2, 2), tmp_path / "adapter")


@pytest.mark.parametrize(("shape", "is_quantized"), [((2,), False), ((2, 2), True)], ids=str)
def test_blocks_that_wait_on_disk(run, shape, is_quantized, tmp_path):
    run(model_scenarios.offloaded, "deep", shape, is_quantized, tmp_path)


@pytest.mark.parametrize("shape", [(2,), (4,)], ids=str)
def test_interleaved_stages(run, shape):
    run(model_scenarios.interleaved, "deep", shape)


def test_a_reward_model_with_a_new_head(run, tmp_path):
    run(model_scenarios.reward_model, "mistral", (2, 2), tmp_path)


def test_what_cannot_span_ranks_names_the_alternative(run):
    run(scenarios.what_cannot_work, "gpt2", (2,))


@pytest.mark.parametrize(("shape", "culprit"), [((2,), 0), ((4,), 2), ((2, 2), 3)], ids=str)
def test_a_fault_on_one_rank_stops_all(run, shape, culprit):
    for rank, errors in enumerate(run(scenarios.one_rank_goes_wrong, "gpt2", shape, culprit)):
        for fault, cause in (("forward", "on purpose"), ("backward", "on purpose"), ("bad input", "vocabulary")):
            is_rank_error, message = errors[fault]
            assert cause in message and is_rank_error == (rank != culprit)
            assert rank == culprit or f"rank {culprit} failed" in message
        assert "differ in `labels`" in errors["other batch"][1]


@pytest.mark.parametrize(("shape", "culprit"), [((2,), 0), ((4,), 3)], ids=str)
def test_out_of_memory_while_receiving_raises_on_all(run, shape, culprit):
    everyone = run(scenarios.no_room_to_receive, "gpt2", shape, culprit)
    own = ("OutOfMemoryError", "no room")
    others = ("RankError", f"rank {culprit} failed with OutOfMemoryError: no room")
    count = len(everyone[culprit])
    assert count >= 3  # Two micro-batches, and a lent head or its gradient.
    assert everyone == [[own if rank == culprit else others] * count for rank in range(shape[0])]


def test_every_new_group_has_the_job_s_timeout(tmp_path):
    with Ranks(2, tmp_path, timeout_seconds=3 * 3600) as ranks:
        assert ranks.run(scenarios.group_timeouts, (2,)) == [[3 * 3600] * 7] * 2


def test_a_killed_rank_stops_all(folders, tmp_path):
    shape, victim = (2, 2), 1  # One rank is its neighbour, one its replica, and one neither.
    with Ranks(4, tmp_path) as ranks:
        messages = ranks.run(scenarios.one_rank_is_killed, folders / "gpt2", shape, victim)
    assert messages.pop(victim) is None
    assert all(f"rank {victim} is gone" in message for message in messages)
