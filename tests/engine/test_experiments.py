"""Patching, steering, attribution and many prompts equal plain hooks on the unsplit model, and still share tokens."""

import random
from contextlib import ExitStack, nullcontext
from functools import cache, wraps
from unittest import mock

import pytest
import torch

from shardpipe import FastPaths, ShardedModel, SlowPathWarning
from shardpipe.engine.observers.by_token import check_by_token
from shardpipe.engine.runtime.restart import NeedsRows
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
    with pytest.warns(SlowPathWarning, match="not known to treat each token alone"):
        assert_as_with_hooks(sharded, unsplit, experiment)


ZERO = torch.zeros(64)
NOT_BY_TOKEN = {
    "all but the first": lambda x, _: torch.cat([x[:, :1], x[:, 1:] + ZERO], 1),
    "a clamp that seldom acts": lambda x, _: x.index_copy(1, torch.tensor([0]), x[:, :1].clamp(max=1e9)),
    "a count": lambda x, _: x + ZERO * (torch.arange(x.shape[1]) > 3)[:, None],
    "the input only": lambda x, _: x + ZERO if x.shape[1] > 1 else x,
    "an index": lambda x, _: x.index_add(1, torch.tensor([0]), ZERO.expand(len(x), 1, -1)),
    "the token before": lambda x, _: x + ZERO * x.roll(1, 1),
    "attention": lambda x, _: x + ZERO * (x @ x.mT @ x),
    "the caller's width": lambda x, _: x + ZERO if x.shape[1] == 12 else x,
    "a share of the length": lambda x, _: x + ZERO / x.shape[1],
    "a moving mean": lambda x, _: x + ZERO * torch.nn.functional.avg_pool1d(x.mT, 3, 1, 1).mT,
    "a triangle": lambda x, _: x + ZERO * x.tril(),
    "noise": lambda x, _: x + ZERO * torch.randn_like(x),
}
SAE = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 64))
BY_TOKEN = {
    "in place": lambda x, _: x.add_(ZERO + 1),
    "a projection": lambda x, _: x - (x @ (ZERO + 0.1))[..., None] * (ZERO + 0.1),
    "a norm": lambda x, _: x + x.norm(dim=-1, keepdim=True) * ZERO.expand_as(x),
    "features": lambda x, _: x.index_fill(2, torch.tensor([3, 5]), 0).softmax(-1),
    "top k": lambda x, _: torch.zeros_like(x).scatter(-1, x.topk(3).indices, x.topk(3).values),
    "a product": lambda x, _: torch.einsum("btd,d->bt", x, ZERO + 1)[..., None].repeat(1, 1, 64),
    "a network": lambda x, _: SAE(x),
}


@pytest.mark.parametrize("name", NOT_BY_TOKEN | BY_TOKEN)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_trial_tells_by_a_functions_operations(name, mode):
    with mode(), pytest.raises(NeedsRows) if name in NOT_BY_TOKEN else nullcontext():
        check_by_token((NOT_BY_TOKEN | BY_TOKEN)[name], torch.randn(5, 64), 12)


def test_the_trial_sends_no_gradient_into_the_users_graph():
    sharded, (_, batch), norms = frozen("llama")[0], common_start(3, 20), []
    for by_row in (True, False):
        steer = torch.ones(64, requires_grad=True)
        steer.register_hook(lambda grad: norms.append(grad.norm()))
        with sharded.intervene("layers.0", lambda x, _, steer=steer: x + 0.1 * steer, by_row=by_row):
            sharded.forward_backward(**batch)
    assert len(norms) == 2
    assert_close(*norms)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_trial_leaves_a_function_as_it_was(is_compiled):
    """One keeps a copy of its vector, which must stay in the graph. The other must still compile."""
    sharded, (_, batch), found = frozen("llama")[0], common_start(3, 20), []
    for by_row in (True, False):
        steer = torch.zeros(64, dtype=torch.float64, requires_grad=True)
        copy_in = cache(steer.to)
        plain, kept = (lambda x, _, v=steer: x + v.to(x)), (lambda x, _, on=copy_in: x + on(x.dtype))
        function = torch.compile(plain, backend="aot_eager", fullgraph=True) if is_compiled else kept
        with sharded.intervene("layers.0", function, by_row=by_row), sharded.profile() as profile:
            sharded(**batch).loss.backward()
        found.append(steer.grad.float())
    assert_close(*found)
    assert profile.tokens_computed < profile.tokens_given


def test_a_where_that_selects_nothing_gives_zeros_and_changes_nothing():
    sharded, batch = frozen("llama")[0], make_batch()
    none = torch.zeros_like(batch["labels"]).bool()
    with sharded.intervene("mlp", lambda x, _: -x, none), sharded.capture("norm", grad=True, where=none) as acts:
        loss = sharded.forward_backward(**batch).loss
    assert_close(loss, sharded.score(**batch).loss)
    for found in (acts, acts.grads):
        assert torch.equal(found["model.norm"], torch.zeros(5, 12, 64))


def test_under_dropout_where_equals_a_function_that_selects():
    sharded, batch = sharded_pair("gpt2", config={"resid_pdrop": 0.2})[0].train(), make_batch()
    where, losses = batch["attention_mask"].cumsum(1) == 2, []
    where &= batch["attention_mask"].bool()
    selecting = (lambda x, rows: x.where(~where[rows, :, None], -x),)
    for arguments in (selecting, (lambda x, _: -x, where), (lambda x, _: -x, where, False)):
        with sharded.intervene("h.1", *arguments):
            losses.append(sharded.score(**batch, row_seeds=torch.arange(5)).row_losses)
    assert_close(torch.stack(losses[1:]), losses[0].expand(2, -1))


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
