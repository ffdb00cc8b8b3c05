"""`generate` computes a context once, holds it once, and drops the rows that have ended."""

import copy
import gc
import random
import weakref
from functools import cache
from unittest import mock

import pytest
import torch
from accelerate.utils import send_to_device

from shardpipe import DirectPathWarning, FastPaths, ShardedModel
from shardpipe.engine.generation import tree_step
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.partition.model import line_cache
from shardpipe.partition.planning.sizing import Sizer
from tests import forests
from tests.generating import DIRECT, SETTINGS, WITH_LOGITS, assert_rows_generate_alone, assert_same_generation
from tests.oracle import assert_close, sharded_pair
from tests.tiny_models import skip_if_absent

pair = cache(sharded_pair)
STEPS = SETTINGS["max_new_tokens"] - 1  # The last new token is never fed.
THREE_LEVELS = [(1, 24), (3, range(16, 21)), (3, range(3, 8))]


def tree(levels=THREE_LEVELS, side="left", seed=0):
    rng = random.Random(seed)
    rows = forests.grown_rows(rng, levels)
    return rows, forests.padded(rng, rows, side=side)


@pytest.fixture
def lines():
    """The groups of lines of each context that is kept."""
    made, real = [], tree_step.lines_after

    def noted(*args, **kwargs):
        groups, rows = real(*args, **kwargs)
        made.append(list(groups))
        return groups, rows

    with mock.patch.object(tree_step, "lines_after", noted):
        yield made


@pytest.fixture
def kept_lines(lines):
    with mock.patch.object(line_cache.Lines, "clear"):
        yield lines


def held_tokens(groups):
    """In the cache of the first layer's keys, with any room for later ones."""
    entry = next(iter(groups[0].shared[0]))
    return groups[0].shared[0][entry].shape[-2] + sum(x.own[0][entry][:, 0, :, 0].numel() for x in groups)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gptj", "gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_a_tree_of_three_levels_is_computed_and_held_once(model_type, kept_lines):
    skip_if_absent(model_type)
    sharded, unsplit = pair(model_type)
    for side in ("left", "right"):
        rows, batch = tree(side=side)
        with sharded.profile() as profile:
            assert_rows_generate_alone(sharded, unsplit, batch)
        needed = forests.distinct_tokens(rows) + STEPS * len(rows)
        assert profile.tokens_given == sum(map(len, rows)) + STEPS * len(rows)
        assert needed <= profile.tokens_computed <= needed * (1.35 if model_type == "qwen3_5_text" else 1.2)
        assert model_type == "qwen3_5_text" or held_tokens(kept_lines[-1]) <= 1.25 * needed


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_steps_read_shared_keys_without_a_copy(model_type, in_place):
    sharded, unsplit = sharded_pair(model_type, fast_paths=FastPaths(in_place=in_place))
    sharded.generate(tree()[1]["input_ids"][:1, -3:], **SETTINGS)  # The probes come first.
    with mock.patch.object(line_cache, "_by_line", wraps=line_cache._by_line) as copied:
        assert_rows_generate_alone(sharded, unsplit, tree()[1], max_new_tokens=24)
    assert copied.called != in_place


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_with_rows_that_end(seed):
    rng = random.Random(seed)
    sharded, unsplit = pair(["llama", "gemma3_text", "gptj", "qwen3_5_text"][seed % 4])
    rows = forests.grown_rows(rng, [(range(1, 3), range(1, 30)), (range(1, 4), range(20)), (range(1, 3), range(20))])
    rows += forests.comb(rng, 5, 6) + [row[:n] for row, n in zip(rows, (99, 2, 25), strict=False)]
    batch, ends = forests.padded(rng, rows), list(range(3, 23))
    with mock.patch.object(Sizer, "groups_in_flight", return_value=1 + seed % 3), sharded.profile() as profile:
        out = sharded.generate(**batch, **WITH_LOGITS | {"eos_token_id": ends})
    fed = 0
    for i, row in enumerate(rows):
        expected = unsplit.generate(torch.tensor([row]), **WITH_LOGITS | {"eos_token_id": ends})
        assert_close(torch.stack(out.logits)[: len(expected.logits), i], torch.cat(expected.logits))
        fed += len(expected.logits) - 1
    assert profile.tokens_given == sum(map(len, rows)) + fed < sum(map(len, rows)) + STEPS * len(rows)


@pytest.mark.parametrize("options", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_beams_and_samples_share_their_context(model_type, options):
    (sharded, unsplit), (rows, batch) = pair(model_type), tree([(2, range(30, 40))])
    results = []
    with sharded.profile() as profile:
        for model in (sharded, unsplit):
            torch.manual_seed(0)
            results.append(model.generate(**batch, **WITH_LOGITS, **options))
    assert_same_generation(*results)
    assert profile.tokens_computed <= 1.1 * (sum(map(len, rows)) + 8 * STEPS)


def test_one_long_row_does_not_pad_the_cache_of_the_others(kept_lines):
    rng = random.Random(0)
    rows = forests.grown_rows(rng, [(1, 80)]) + forests.grown_rows(rng, [(15, 4)])
    assert_rows_generate_alone(*pair("llama"), forests.padded(rng, rows, side="left"))
    assert held_tokens(kept_lines[0]) <= 1.2 * (80 + 15 * 4 + 16 * STEPS)


def test_nested_rows_take_few_calls_of_attention(lines):
    rng = random.Random(0)
    assert_rows_generate_alone(*pair("llama"), forests.padded(rng, forests.comb(rng, 20, 4), side="left"))
    assert len(lines[0][0].stacks) <= 4


def test_rows_that_are_steered_apart_share_only_among_their_samples():
    (sharded, unsplit), ids = pair("llama"), tree([(1, 30)])[1]["input_ids"].expand(3, -1)
    steer, options = torch.randn(3, 1, 64), WITH_LOGITS | {"do_sample": True, "num_return_sequences": 2}
    torch.manual_seed(0)
    with unsplit.model.layers[1].register_forward_hook(lambda _, a, x: x + steer.repeat_interleave(2, 0)):
        expected = unsplit.generate(ids, **options)
    torch.manual_seed(0)
    steered = sharded.intervene("layers.1", lambda x, rows: x + steer[rows])
    with steered, sharded.profile() as profile, sharded.capture("layers.2", steps=True) as acts:
        assert_same_generation(sharded.generate(ids, **options), expected)
    assert profile.tokens_computed == 3 * 30 + 6 * STEPS
    assert [step["model.layers.2"].shape[:2] for step in acts.steps] == [(6, 30), *[(6, 1)] * STEPS]


def test_a_row_that_is_not_finite_spoils_no_other():
    (sharded, unsplit), rng = pair("llama"), random.Random(0)
    batch = forests.padded(rng, forests.comb(rng, 8, 6), side="left")
    embeds = sharded.embed(batch["input_ids"]).detach()
    embeds[-1, -8] = embeds[-2, -2] = torch.nan
    out = sharded.generate(inputs_embeds=embeds, attention_mask=batch["attention_mask"], **WITH_LOGITS)
    expected = unsplit.generate(**{name: x[:-2] for name, x in batch.items()}, **WITH_LOGITS)
    assert_close(torch.stack(out.logits)[:, :-2], torch.stack(expected.logits))


SAMPLING = SETTINGS | {"do_sample": True, "top_k": 0}


@DIRECT
@pytest.mark.parametrize("options", [{}, {"num_return_sequences": 3}, {"num_beams": 2}, {"top_p": 0.8}], ids=str)
def test_a_rows_samples_depend_only_on_its_seed(options):
    (sharded, unsplit), (rows, batch), seeds = pair("llama"), tree([(4, range(3, 9))]), torch.tensor([7, -1, 2**40, 3])
    before = torch.get_rng_state()
    out = sharded.generate(
        **batch, **SAMPLING | options, row_seeds=seeds, return_dict_in_generate=True, output_scores=True
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert {type(x) for x in (out.sequences, *out.scores)} == {torch.Tensor}
    new = out.sequences[:, -6:].unflatten(0, (4, -1))
    other = ShardedModel(copy.deepcopy(unsplit), stages=["cpu"] * 3, fast_paths=FastPaths(tree_cache=False))
    for i, row in enumerate(rows):
        for model in (sharded, other):
            alone = model.generate(torch.tensor([row]), **SAMPLING | options, row_seeds=seeds[i : i + 1])
            assert torch.equal(alone[:, -6:], new[i])
    assert len(new.flatten(0, 1).unique(dim=0)) == len(out.sequences)
    assert not torch.equal(sharded.generate(**batch, **SAMPLING | options, row_seeds=seeds + 1), out.sequences)


def test_seeded_samples_follow_the_probabilities():
    sharded, probs = pair("llama")[0], torch.tensor([0.5, 0.3, 0.15, 0.05])
    fixed = [lambda _, scores: torch.nn.functional.pad(probs, (0, 124)).log().expand_as(scores)]
    options = SAMPLING | {"max_new_tokens": 2, "logits_processor": fixed}
    new = sharded.generate(torch.full((4000, 1), 5), **options, row_seeds=torch.arange(4000))[:, 1:]
    shares = torch.bincount(new[:, 0] * 4 + new[:, 1], minlength=16) / 4000
    assert (shares - probs.outer(probs).flatten()).abs().max() < 0.025


def test_seeds_are_refused_where_they_would_not_decide():
    sharded, ids = sharded_pair("gpt2")[0], torch.tensor([[4, 5, 6]])
    with pytest.raises(ValueError, match="`row_seeds` has shape"):
        sharded.generate(ids, **SAMPLING, row_seeds=torch.arange(2))
    with pytest.raises(ValueError, match="assisted decoding"):
        sharded.generate(ids, **SAMPLING, row_seeds=torch.arange(1), prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="dropout is active"):
        sharded.train().generate(ids, **SAMPLING, row_seeds=torch.arange(1))


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 8}], ids=str)
def test_the_direct_path_warns_and_takes_padding_on_the_right(options):
    sharded, unsplit = sharded_pair("mistral")
    with pytest.warns(DirectPathWarning, match=next(iter(options))), sharded.profile() as profile:
        assert_rows_generate_alone(sharded, unsplit, tree([(3, range(2, 12))], "right")[1], only_sharded=options)
    assert "direct path" in str(profile)
    assert profile.tokens_computed >= profile.tokens_given > 0


@DIRECT
def test_observers_keep_the_callers_columns_on_the_direct_path():
    (sharded, _), batch, steps = sharded_pair("llama"), tree([(3, range(2, 12))], "right")[1], []
    for sharded.fast_paths in (FastPaths(), FastPaths(tree_cache=False)):
        with sharded.capture("layers.1", steps=True) as acts:
            sharded.generate(**batch, **SETTINGS, prompt_embeds=torch.ones(2, 64), prompt_at=1)
        steps.append(torch.cat([step["model.layers.1"] for step in acts.steps], 1))
    assert_close(*steps)


@DIRECT
def test_the_returned_cache_has_the_interventions_as_they_were_made():
    (sharded, unsplit), batch = pair("llama"), tree([(2, 5)])[1]

    def last_only(x):
        return x + (torch.arange(x.shape[1]) == x.shape[1] - 1)[:, None]

    with sharded.intervene("layers.1", lambda x, rows: last_only(x)):
        actual = cache_in(sharded.generate(**batch, **WITH_LOGITS))
    with unsplit.model.layers[1].register_forward_hook(lambda _, a, x: last_only(x)):
        expected = cache_in(unsplit.generate(**batch, **WITH_LOGITS))
    with pytest.warns(UserWarning, match="its cache is wanted"):
        assert_close(actual.layers[3].keys, expected.layers[3].keys)
    assert type(actual) is type(expected)


@DIRECT
@pytest.mark.parametrize("change", ["a fused step", "a vector"])
def test_a_returned_cache_that_would_be_wrong_raises(change):
    sharded, steer = sharded_pair("llama")[0], torch.zeros(64)
    with sharded.intervene("layers.1", lambda x, _: x + steer):
        out = sharded.generate(**tree([(2, 5)])[1], **WITH_LOGITS)
    if change == "a fused step":
        sharded.forward_backward(out.sequences, labels=out.sequences)
        torch.optim.AdamW(sharded.parameters(), 0.01, fused=True).step()
    steer += torch.linspace(-1, 1, 64) * (change == "a vector")
    with pytest.raises(RuntimeError, match="other logits" if change == "a vector" else "have changed"):
        cache_in(out).get_seq_length()


@DIRECT
def test_the_returned_cache_is_checked_for_rows_that_have_ended():
    sharded, steer, ids = pair("llama")[0], torch.zeros(2, 1, 64), torch.tensor([[5, 6, 7], [8, 9, 10]])
    options = WITH_LOGITS | {"eos_token_id": int(sharded.generate(ids, **SETTINGS)[0, 4])}
    with sharded.intervene("layers.1", lambda x, rows: x + steer[rows]):
        one, other = (sharded.generate(ids, **options) for _ in range(2))
    assert cache_in(one).get_seq_length() == 8
    steer[0] += torch.linspace(-1, 1, 64)
    with pytest.raises(RuntimeError, match="other logits"):
        cache_in(other).get_seq_length()


@DIRECT
def test_the_returned_cache_may_end_in_a_prompt():
    options = WITH_LOGITS | {"max_new_tokens": 1, "prompt_embeds": torch.ones(3, 64), "prompt_at": 2}
    assert cache_in(pair("llama")[0].generate(torch.tensor([[5, 6]]), **options)).get_seq_length() == 5


@pytest.mark.parametrize("cause", ["beam search", "prefix"])
def test_an_output_with_no_cache_can_be_copied_and_moved(cause):
    sharded, ids = pair("llama")[0], torch.tensor([[5, 6]])
    options = {"prefix": sharded.prefill(ids)} if cause == "prefix" else {"num_beams": 2}
    out = copy.deepcopy(send_to_device(sharded.generate(ids, **WITH_LOGITS, **options), "cpu"))
    with pytest.raises(ValueError, match=f"{cause}.*without the cache"):
        sharded(ids, past_key_values=cache_in(out))


@pytest.mark.parametrize("mask", [[0, 0, 0, 0, 1], [1, 0, 0, 0, 0]], ids=["left", "right"])
def test_min_length_does_not_count_the_padding_of_embeddings(mask):
    (sharded, unsplit), mask = pair("llama"), torch.tensor([mask, [1] * 5])
    embeds, options = sharded.embed(mask * 9), SETTINGS | {"min_length": 5, "eos_token_id": list(range(3, 120))}
    found = sharded.generate(inputs_embeds=embeds, attention_mask=mask, **options)
    for row in range(2):
        expected = unsplit.generate(inputs_embeds=embeds[row, mask[row].bool()][None], **options)[0]
        assert torch.equal(found[row, : len(expected)], expected)


@pytest.mark.parametrize("id_columns", [slice(None), slice(-1, None)], ids=["all", "last"])
def test_ids_beside_embeddings_are_only_the_start_of_the_result(id_columns):
    (sharded, unsplit), batch = pair("llama"), tree([(2, range(3, 9))])[1]
    given = batch | {"input_ids": batch["input_ids"][:, id_columns], "inputs_embeds": sharded.embed(batch["input_ids"])}
    actual, expected = (model.generate(**given, **WITH_LOGITS) for model in (sharded, unsplit))
    assert_same_generation(actual, expected)
    assert torch.equal(actual.sequences, expected.sequences)
    assert cache_in(actual).get_seq_length() == cache_in(expected).get_seq_length()


def test_a_penalty_after_padded_embeddings_counts_every_new_token():
    (sharded, unsplit), ids = pair("llama"), torch.tensor([[1, 1, 1, 22, 33], [11, 22, 33, 44, 55]])
    embeds, options = sharded.embed(ids), SETTINGS | {"repetition_penalty": 1.5}
    actual = sharded.generate(inputs_embeds=embeds, attention_mask=(ids != 1).long(), **options)
    assert torch.equal(actual[:1], unsplit.generate(inputs_embeds=embeds[:1, 3:], **options))


def test_a_streamer_gets_the_input_as_it_was_padded():
    sharded, ids = (
        sharded_pair("llama", fast_paths=FastPaths(tree_cache=False))[0],
        torch.tensor([[5, 6, 1], [7, 8, 9]]),
    )
    sharded.generate(ids, attention_mask=(ids != 1).long(), **SETTINGS, streamer=(streamer := mock.Mock()))
    assert torch.equal(streamer.put.call_args_list[0].args[0], ids)
    assert (streamer.put.call_count, streamer.end.call_count) == (7, 1)


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["block", "processor"])
def test_the_cache_is_freed_however_generation_ends(error, place, lines):
    (sharded, unsplit), held = pair("llama"), []

    def fail(x, *_):
        if lines and lines[0][0].steps == 2:
            groups = lines.pop()
            held.extend(weakref.ref(x) for states in (groups[0].shared, groups[0].own) for x in states[1].values())
            del groups
            if error:
                raise error
        return x

    options = {"logits_processor": [lambda _, scores: fail(scores)]} if place == "processor" else {}
    gc.disable()
    try:
        with sharded.intervene("layers.3", fail if place == "block" else lambda x, _: x):
            sharded.generate(**tree()[1], **SETTINGS, **options)
        caught = None
    except BaseException as raised:
        caught = raised  # A notebook keeps it.
    finally:
        alive = [each() is not None for each in held]
        gc.enable()
    assert type(caught) is (error or type(None))
    assert alive
    assert not any(alive)
    assert_rows_generate_alone(sharded, unsplit, tree([(2, 5)])[1])


def test_a_model_that_scales_a_query_by_its_column_pads_no_line():
    models = sharded_pair("llama4_text", config={"floor_scale": 16, "attn_scale": 5.0, "no_rope_layers": [0] * 4})
    assert_rows_generate_alone(*models, tree([(1, 2), (3, range(2, 30))])[1])


def test_compiled_blocks_generate_on_the_tree():
    sharded, unsplit = sharded_pair("llama")
    sharded.get_submodule(sharded.block_names[1]).compile(backend="eager")
    assert_rows_generate_alone(sharded, unsplit, tree([(1, 20), (2, 3)])[1], max_new_tokens=3)
