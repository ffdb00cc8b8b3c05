"""Patching, steering, attribution and many prompts equal plain hooks on the unsplit model, and still share tokens."""

import random
from contextlib import ExitStack, nullcontext
from functools import cache, wraps
from unittest import mock

import pytest
import torch

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from tests import forests, layouts
from tests.experiments import Change, Experiment, assert_as_with_hooks, opened, random_experiment
from tests.generating import DIRECT, WITH_LOGITS, assert_same_generation
from tests.oracle import assert_close, make_batch, rows_alone, sharded_pair

TYPES = ["llama", "gemma3_text", "qwen3_5_text", "gpt2"]


@cache
def frozen(model_type, blocks=4):
    models = sharded_pair(model_type, config={"num_hidden_layers": blocks})
    return [model.requires_grad_(False) for model in models]


@pytest.mark.parametrize("seed", range(48))
def test_random_experiments(seed):
    (sharded, unsplit), rng = frozen(TYPES[seed % 4]), random.Random(seed)
    experiment = random_experiment(seed, sharded.block_names)
    layout = rng.choice((None, layouts.one_pack, layouts.two_packs, layouts.chunks_of_three, layouts.single_rows))
    sharded.recompute = rng.random() < 0.3
    with layouts.forced(layout) if layout else nullcontext():
        assert_as_with_hooks(sharded, unsplit, experiment)
    sharded.recompute = False


@pytest.mark.parametrize("seed", range(100, 106))
def test_with_trained_weights(seed):
    sharded, unsplit = sharded_pair(TYPES[seed % 2])
    assert_as_with_hooks(sharded, unsplit, random_experiment(seed, sharded.block_names, has_prefix=False))


@DIRECT
@pytest.mark.parametrize("seed", range(200, 209))
def test_on_the_direct_path(seed):
    sharded, unsplit = frozen(TYPES[seed % 3])
    experiment = random_experiment(seed, sharded.block_names)
    prefix = experiment.context is not None and sharded.prefill(experiment.context)
    hook = sharded.lm_head.register_forward_hook(lambda *_: None)
    with hook, mock.patch.object(ShardedModel, "prefill", return_value=prefix), sharded.profile() as profile:
        assert_as_with_hooks(sharded, unsplit, experiment)
    assert "direct path" in str(profile)


def common_start(rows=16, shared=48, own=4):
    rng = random.Random(0)
    rows = forests.grown_rows(rng, [(1, shared), (rows, range(own, own + 3))])
    batch = forests.padded(rng, rows, side="left")
    return rows, batch | {"labels": batch["input_ids"]}


def computed(sharded, unsplit, experiment, way="forward_backward"):
    with sharded.profile() as profile:
        assert_as_with_hooks(sharded, unsplit, experiment, [way])
    return profile.tokens_computed


@pytest.mark.parametrize("model_type", TYPES[:3])
def test_a_steering_vector_and_attribution_share_the_common_start(model_type):
    (sharded, unsplit), (rows, batch) = frozen(model_type), common_start()
    steer, most = torch.zeros(64, requires_grad=True), 1.2 * forests.distinct_tokens(rows)
    change = Change("model.layers.1", lambda x, _: x + steer, by_row=False)
    assert computed(sharded, unsplit, Experiment(batch, [change], leaves={"steer": steer})) <= most
    answers = (torch.arange(batch["labels"].shape[1]) >= batch["labels"].shape[1] - 3).expand(16, -1)
    assert computed(sharded, unsplit, Experiment(batch, captured=("model.layers.1", answers))) <= most


@pytest.mark.parametrize("model_type", TYPES[:3])
def test_each_of_many_prompts_is_computed_once(model_type):
    (sharded, unsplit), batch = frozen(model_type), make_batch((4, 5, 6) * 8)
    prompts = torch.randn(4, 20, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    batch |= {"prompt_embeds": prompts, "prompt_index": torch.arange(24) % 4, "labels": batch["input_ids"]}
    assert computed(sharded, unsplit, Experiment(batch, leaves={"prompts": prompts})) <= 1.2 * (4 * 20 + 24 * 5)


def sweep(sharded, context, tokens, suffix=""):
    """A row for each block and each of the last `tokens`."""
    blocks, generator = sharded.block_names, torch.Generator().manual_seed(0)
    ids = torch.randint(3, 100, (context + tokens,), generator=generator).expand(len(blocks) * tokens, -1)
    patches, changes = torch.randn(len(blocks), context + tokens, 64, generator=generator), []
    for i, name in enumerate(blocks):
        where = torch.zeros(ids.shape, dtype=torch.bool)
        where[i * tokens : (i + 1) * tokens, context:] = torch.eye(tokens, dtype=torch.bool)
        changes.append(Change(name + suffix, lambda x, _, i=i: patches[i].expand_as(x), where))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    return Experiment(batch, changes, captured=(blocks[-1], torch.ones_like(ids).bool()))


@pytest.mark.parametrize(
    ("model_type", "context", "suffix", "most"),
    [
        ("llama", 0, "", 0.35),
        ("gpt2", 0, "", 0.35),
        ("gemma3_text", 0, "", 0.35),
        ("llama", 0, ".mlp", 0.45),
        ("llama", 64, "", 0.07),
        ("qwen3_5_text", 0, "", 0.5),
    ],
)
def test_a_patching_sweep_shares_tokens_and_blocks(model_type, context, suffix, most):
    sharded, unsplit = frozen(model_type)
    experiment, seen = sweep(sharded, context, 12, suffix), []
    kind = type(sharded.get_submodule(sharded.block_names[0]).mlp)
    own = kind.forward

    def counting(self, x):  # A hook would turn sharing off.
        seen.append(x.shape[:2].numel())
        return own(self, x)

    with mock.patch.object(kind, "forward", wraps(own)(counting)):
        assert_as_with_hooks(sharded, unsplit, experiment, ["no_grad"])
        seen.clear()
        with ExitStack() as stack, sharded.profile() as profile, torch.no_grad():
            opened(sharded, experiment, stack)
            sharded(**experiment.batch)
    batched = experiment.batch["input_ids"].numel() * 4
    assert sum(seen) <= most * batched
    assert abs(profile.tokens_computed - sum(seen) / 4) < 1


def test_blocks_are_shared_only_if_the_switch_is_on():
    sharded, unsplit = sharded_pair("llama")
    tokens = []
    for sharded.fast_paths in (FastPaths(), FastPaths(share_blocks=False)):
        tokens.append(computed(sharded, unsplit, sweep(sharded, 0, 8), "no_grad"))
    assert tokens[0] < 0.7 * tokens[1]


def test_one_head_is_patched_before_the_output_projection():
    (sharded, unsplit), batch = frozen("llama"), make_batch()
    where = batch["attention_mask"].bool() & (torch.arange(12) == 2)

    def without_head(x, _rows):
        x[..., 16:32] = 0
        return x

    change = Change("model.layers.1.self_attn.o_proj", without_head, where, inputs=True)
    experiment = Experiment(batch | {"labels": batch["input_ids"]}, [change], ("model.layers.2", where))
    assert_as_with_hooks(sharded, unsplit, experiment)


@pytest.mark.parametrize("model_type", TYPES[:3])
@pytest.mark.parametrize("kind", ["prompt", "intervention", "own contexts"])
def test_no_backward_runs_before_the_first_token_that_needs_one(model_type, kind):
    (sharded, unsplit), (_, batch) = sharded_pair(model_type), common_start(4, 40, 2)
    for model in (sharded, unsplit):
        model.requires_grad_(False)
    trained, back = torch.randn(1, 3, 64, requires_grad=True), []
    experiment = Experiment(batch, leaves={"trained": trained})
    if kind == "intervention":
        where = batch["attention_mask"].cumsum(1) == 41
        experiment.changes = [Change("model.layers.0", lambda x, rows: x + trained[0, 0], where)]
    else:
        batch |= {"prompt_embeds": trained, "prompt_index": torch.zeros(4).long(), "prompt_at": torch.full((4,), 40)}
    if kind == "own contexts":
        batch["input_ids"][:, 5] = torch.arange(4, 8)

    def count(_stage, args):
        if args[0].requires_grad:
            args[0].register_hook(lambda grad: back.append(grad.shape[:2].numel()))

    sharded.stages[-1].register_forward_pre_hook(count)
    for way in ("forward_backward", "forward"):
        for sharded.fast_paths in (FastPaths(), FastPaths(skip_backward=False)):
            assert_as_with_hooks(sharded, unsplit, experiment, [way])
            if sharded.fast_paths.skip_backward:
                assert 0 < sum(back) <= 4 * (3 + 4)
            elif kind == "own contexts":
                assert sum(back) > 4 * 30
            back.clear()


@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("kind", ["last", "by column", "mean"])
def test_a_function_that_does_not_treat_each_token_alone_gets_whole_rows(kind, start):
    (sharded, unsplit), (_, batch) = sharded_pair("llama"), common_start(3, 20)
    steer = torch.full((batch["labels"].shape[1], 64), start, requires_grad=True)

    def change(x, rows):
        assert rows is None
        if kind == "last":
            x[:, -1] += steer[0]
        return x if kind == "last" else x + (steer[: x.shape[1]] if kind == "by column" else steer[0] * x.mean(1, True))

    experiment = Experiment(batch, [Change("model.layers.1", change, by_row=False)], leaves={"steer": steer})
    with pytest.warns(SlowPathWarning, match="does not treat each token alone"):
        assert_as_with_hooks(sharded, unsplit, experiment)


@DIRECT
@pytest.mark.parametrize("tree_cache", [True, False])
def test_where_and_many_prompts_in_generate(tree_cache):
    sharded, unsplit = sharded_pair("llama", fast_paths=FastPaths(tree_cache=tree_cache))
    ids, prompts, index = torch.tensor([[5, 6, 7, 8]] * 3), torch.tensor([[9, 10], [11, 12]]), torch.tensor([1, 0, 1])
    where, steer = torch.eye(4, dtype=torch.bool)[1:], torch.randn(3, 1, 64)
    options = WITH_LOGITS | {"num_beams": 2}

    def hook(_module, _args, x):
        mask = torch.nn.functional.pad(where, (2, 0))[..., None]
        return x + (steer * mask).repeat_interleave(2, 0) if x.shape[1] > 1 else x

    with unsplit.model.layers[1].register_forward_hook(hook):
        expected = unsplit.generate(torch.cat([prompts[index], ids], 1), **options)
    with (
        sharded.intervene("layers.1", lambda x, rows: x + steer[rows], where),
        sharded.capture("layers.1", where=where, steps=True) as acts,
    ):
        assert_same_generation(
            sharded.generate(ids, prompt_embeds=sharded.embed(prompts), prompt_index=index, **options), expected
        )
    assert torch.equal(acts.steps[0]["model.layers.1"].any(2), where.repeat_interleave(2, 0))
    assert not acts["model.layers.1"].any()


def test_a_loss_fn_gets_each_rows_own_columns():
    (sharded, unsplit), batch = frozen("llama"), make_batch(side="left")
    kept = torch.tensor([[-1, -1], [10, 11], [0, 5], [8, 7], [11, 6]])
    expected = rows_alone(unsplit, **batch).logits.take_along_dim(kept[..., None] % 12, 1)
    weights = torch.tensor([1.0, 3.0])
    out = sharded.score(**batch, logits_to_keep=kept, loss_fn=lambda out, _: out.logits[..., 0] @ weights)
    assert_close(out.row_losses, expected[..., 0] @ weights)


PROMPTS = {"prompt_embeds": torch.zeros(2, 3, 64)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (PROMPTS, r"`prompt_embeds` has shape \(2, 3, 64\).*with `prompt_index`"),
        ({"prompt_embeds": torch.zeros(3, 64), "prompt_index": torch.zeros(5).long()}, "`prompt_embeds` has shape"),
        ({"prompt_index": torch.zeros(5).long()}, "`prompt_index` is set, but there are no prompts"),
        (PROMPTS | {"prompt_index": torch.zeros(4).long()}, r"`prompt_index` has shape \(4,\)"),
        (PROMPTS | {"prompt_index": torch.tensor([0, 1, 2, 0, 0])}, "`prompt_index` is 2 for row 2"),
        (PROMPTS | {"prompt_index": torch.tensor([0, -1, 0, 0, 0])}, "`prompt_index` is -1 for row 1"),
        (PROMPTS | {"prompt_index": torch.zeros(5)}, "`prompt_index` must be a tensor of integers"),
        ({"logits_to_keep": torch.zeros(4, 2).long()}, r"`logits_to_keep` has shape \(4, 2\)"),
        ({"logits_to_keep": torch.full((5, 2), 12)}, "`logits_to_keep` is"),
        ({"prefix": torch.zeros(3, 64)}, "`prefix` is a Tensor"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        frozen("llama")[0](**make_batch(), **arguments)


@pytest.mark.parametrize("kind", ["capture", "intervene"])
def test_a_bad_where_is_named(kind):
    sharded, batch = frozen("llama")[0], make_batch()
    real, others = batch["attention_mask"].bool(), [lambda x, _: x] * (kind == "intervene")
    for where in (real.long(), real[0], real.tolist()):
        with pytest.raises(TypeError, match="`where` must be a boolean tensor"):
            getattr(sharded, kind)("mlp", *others, where=where)
    del batch["labels"]
    for where, message in ((real[:, :5], r"`where` has shape \(5, 5\)"), (~real, "row 0, column 9, which is padding")):
        for call in (sharded, sharded.generate):
            with getattr(sharded, kind)("mlp", *others, where=where), pytest.raises(ValueError, match=message):
                call(**batch)
    with pytest.raises(TypeError, match="hand-built"):
        getattr(ShardedModel(stages=[("cpu", torch.nn.Linear(2, 2))]), kind)("*", *others, where=real)
