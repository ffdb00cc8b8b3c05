import pytest
import torch

from tests.looking import BACKWARDS, activations_alone, backward_by, changed_alone, hook_count
from tests.oracle import (
    assert_close,
    assert_same_gradients,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)

BLOCK = "transformer.h.2"


@pytest.fixture(scope="module")
def wrapped_once():
    return sharded_pair("gpt2", micro_batch_size=2)


@pytest.fixture
def models(wrapped_once):
    for model in wrapped_once:
        model.zero_grad()
    wrapped_once[0].recompute = False
    return wrapped_once


def leaf(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(2)).mul(0.3).requires_grad_()


def expected_step(unsplit, name, function, batch, **leaves):
    with changed_alone(unsplit, name, function, batch):
        loss = rows_alone(unsplit, **batch).loss
    loss.backward()
    return loss, take_gradients(unsplit, **leaves)


@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize(
    ("name", "recompute"), [("transformer.wte", False), ("transformer.h.1.attn", True), (BLOCK, False), (BLOCK, True)]
)
def test_a_change_by_row_and_column_gives_the_loss_and_every_gradient(models, how, recompute, name):
    sharded, unsplit = models
    sharded.recompute = recompute
    prompt, steer = make_prompt(unsplit), leaf(5, 12, 64)
    batch = make_batch(side="left") | {"prompt_embeds": prompt}

    def change(x, rows):
        return x * (1 + steer[rows]) + steer[rows]

    loss, gradients = expected_step(unsplit, name, change, batch, steer=steer, prompt=prompt)
    with sharded.intervene(name, change):
        assert_close(backward_by(sharded, how, batch), loss)
    assert_same_gradients(take_gradients(sharded, steer=steer, prompt=prompt), gradients)


def test_it_holds_under_recomputation_after_the_with_has_ended(models):
    sharded, unsplit = models
    sharded.recompute = True
    batch, steer, name = make_batch(), leaf(64), f"{BLOCK}.mlp.c_fc"

    def change(x, rows):
        return x * steer.repeat(4)

    _, gradients = expected_step(unsplit, name, change, batch, steer=steer)
    with sharded.intervene(name, change):
        loss = sharded(**batch).loss
    assert_close(sharded(**batch).loss, rows_alone(unsplit, **batch).loss)
    with sharded.intervene(name, lambda x, rows: 0 * x):  # For later calls, and not for this backward.
        loss.backward()
    assert_same_gradients(take_gradients(sharded, steer=steer), gradients)
    assert hook_count(sharded) == 0


@pytest.mark.parametrize("how", BACKWARDS)
@pytest.mark.parametrize("indexed", ["inside", "outside"])
def test_a_computed_tensor_goes_through_replicate_and_its_backward_runs_once(models, how, indexed):
    sharded, unsplit = models
    batch, source, arrivals = make_batch(), leaf(64), []
    _, gradients = expected_step(unsplit, BLOCK, lambda x, rows: x + source.exp(), batch, source=source)
    steer = source.exp()
    steer.register_hook(arrivals.append)
    replicas = sharded.replicate(steer)
    early = replicas[sharded.device_of(BLOCK)]
    with sharded.intervene(BLOCK, lambda x, rows: x + (replicas[x.device] if indexed == "inside" else early)):
        backward_by(sharded, how, batch)
    assert len(arrivals) == 1
    assert_same_gradients(take_gradients(sharded, source=source), gradients)


def test_loss_fn_closes_over_leaves_and_replicas(models):
    sharded, unsplit = models
    batch, probe, source = make_batch(), leaf(128), leaf(128)
    (rows_alone(unsplit, **batch).logits @ (probe * source.exp())).sum(1).mean().backward()
    gradients = take_gradients(unsplit, probe=probe, source=source)
    replicas = sharded.replicate(source.exp())
    sharded.forward_backward(**batch, loss_fn=lambda out, rows: (out.logits @ (probe * replicas["cpu"])).sum(1))
    assert_same_gradients(take_gradients(sharded, probe=probe, source=source), gradients)


def test_a_computed_tensor_without_replicate_raises_and_changes_no_gradient(models):
    sharded, _ = models
    source = leaf(64)
    steer = source.exp()
    with pytest.raises(RuntimeError, match=r"model\.replicate"), sharded.intervene(BLOCK, lambda x, rows: x + steer):
        sharded.forward_backward(**make_batch())
    assert take_gradients(sharded, source=source) == {}


def test_patching_in_place_from_another_run(models):
    sharded, unsplit = models
    clean, corrupt = make_batch((6, 6, 6)), make_batch((6, 6, 6), seed=1)
    with sharded.capture(BLOCK) as acts:
        sharded.score(**clean)
    with sharded.intervene(BLOCK, lambda x, rows: x.copy_(acts[BLOCK][rows])):
        assert_close(sharded(**corrupt).logits, rows_alone(unsplit, **clean).logits)


def test_captures_and_interventions_act_in_the_order_they_were_entered(models):
    sharded, unsplit = models
    batch = make_batch()
    with (
        sharded.capture(BLOCK) as before,
        sharded.intervene(BLOCK, lambda x, rows: 2 * x),
        sharded.capture(BLOCK) as after,
    ):
        sharded.score(**batch)
    expected = activations_alone(unsplit, [BLOCK], batch)[0][BLOCK]
    assert_close(before[BLOCK], expected)
    assert_close(after[BLOCK], 2 * expected)


@pytest.mark.parametrize("function", [lambda x, rows: None, lambda x, rows: x[:, -1]])
def test_a_result_of_the_wrong_shape_is_refused(models, function):
    sharded, _ = models
    with pytest.raises(ValueError, match="return a tensor"), sharded.intervene(BLOCK, function):
        sharded(**make_batch())
    assert hook_count(sharded) == 0


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


UNDEFINED_AT_ZERO = {
    "a norm": lambda gain, x: gain * unit(x),
    "a fused norm": lambda gain, x: torch.nn.functional.layer_norm(unit(x), (64,), gain),
    "a root, whose slope is infinite": lambda gain, x: x * (gain * x).square().sum(-1, keepdim=True).sqrt(),
    "in place": lambda gain, x: gain * x.div_(x.detach().std(-1, keepdim=True)),
    "by row": lambda gain, x: torch.stack([gain * unit(row) for row in x]),
}


@pytest.mark.parametrize(("how", "recompute"), list(zip(BACKWARDS, (True, False), strict=True)))
@pytest.mark.parametrize("kind", UNDEFINED_AT_ZERO)
def test_what_the_function_makes_of_padding_reaches_no_gradient(models, kind, how, recompute):
    sharded, unsplit = models
    sharded.recompute, batch, gain, function = recompute, make_batch(side="left"), leaf(64), UNDEFINED_AT_ZERO[kind]
    with unsplit.get_submodule(BLOCK).register_forward_hook(lambda *hook: function(gain, hook[2].clone())):
        rows_alone(unsplit, **batch).loss.backward()
    expected = take_gradients(unsplit, gain=gain)
    with sharded.intervene(BLOCK, lambda x, _: function(gain, x)):
        backward_by(sharded, how, batch)
    assert_same_gradients(take_gradients(sharded, gain=gain), expected)


@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (lambda gain, x: x + gain, 1),
        (lambda gain, x: (x * gain).relu() + x.sum(1, keepdim=True), 1),
        (lambda gain, x: gain * x / (x.square().sum((1, 2), keepdim=True) + 1).sqrt(), 2),
    ],
)
def test_a_function_that_is_finite_at_zero_keeps_the_zeros_at_padding(models, function, runs):
    (sharded, unsplit), batch, gain, seen = models, make_batch((5, 3)), leaf(64), []
    _, expected = expected_step(unsplit, BLOCK, lambda x, _: function(gain, x), batch, gain=gain)
    with sharded.intervene(BLOCK, lambda x, _: seen.append(x) or function(gain, x)):
        sharded.forward_backward(**batch)
    assert len(seen) == runs
    assert_same_gradients(take_gradients(sharded, gain=gain), expected)


def test_one_that_is_not_and_reads_other_columns_is_refused(models):
    gain = leaf(64)
    with (
        models[0].intervene(BLOCK, lambda x, _: gain * unit(x) + x.sum(1, keepdim=True)),
        pytest.raises(ValueError, match="add an epsilon"),
    ):
        models[0].forward_backward(**make_batch((5, 3)))
