"""Errors and Ctrl-C are prompt and harmless, and nothing hangs."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.meddling import (
    PATIENCE,
    at,
    ctrl_c,
    fail,
    no_cycle_collector,
    raises,
    stage_threads,
    unchanged_gradients,
)
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    cut,
    make_batch,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)
from tests.tiny_models import HIDDEN

FOUR = cut(["cpu"] * 4, 1, 2, 3)
pytestmark = pytest.mark.timeout(60)


def test_a_hook_s_error_on_the_third_micro_batch_arrives_with_its_place():
    model, unsplit = sharded_pair("gpt2", FOUR)
    batch, calls, planted = make_batch((5,) * 30), [], LookupError("planted")

    def hook(*_):
        calls.append(1)
        if len(calls) == 3:
            raise planted

    for call in (model, model.forward_backward, model.score):
        calls.clear()
        with (
            model.transformer.h[2].mlp.register_forward_hook(hook),
            at(model.stages[0], "F", -1, None) as begun,
            unchanged_gradients(*model.parameters()),
            pytest.raises(LookupError) as caught,
        ):
            call(**batch, micro_batch_size=1)
        assert caught.value is planted and len(calls) == 3 and begun.count("F") <= 6
        assert planted.__notes__[-1] == "shardpipe: raised on stage 2 (cpu), in transformer.h.2.mlp."
    assert_exact(model, unsplit, make_batch())


@pytest.mark.parametrize(
    ("kind", "stage", "error"),
    [
        ("F", 0, ZeroDivisionError),
        ("F", 3, KeyboardInterrupt),
        ("B", 0, KeyboardInterrupt),
        ("B", 3, ZeroDivisionError),
    ],
)
def test_a_broken_step_stops_at_once_and_changes_no_gradient(kind, stage, error):
    model, unsplit = sharded_pair("gpt2", FOUR, micro_batch_size=1)
    prompt, vector = make_prompt(unsplit), torch.zeros(HIDDEN, requires_grad=True)
    with model.intervene("h.3", lambda x, _: x + vector):
        model.forward_backward(**make_batch((4, 3)), prompt_embeds=prompt)
        model.transformer.ln_f.weight.grad = None
        with (
            unchanged_gradients(*model.parameters(), prompt, vector),
            ctrl_c() as press,
            at(model.stages[stage], kind, 5, press if error is KeyboardInterrupt else fail) as begun,
        ):
            assert raises(error, model.forward_backward, **make_batch((5,) * 40), prompt_embeds=2 * prompt)
    assert 6 <= begun.count(kind) <= 8
    take_gradients(model, prompt=prompt)
    assert_exact(model, unsplit, {**make_batch((4, 3)), "prompt_embeds": prompt})


def test_an_error_in_the_caller_s_own_graph_changes_no_gradient():
    model, unsplit = sharded_pair("gpt2")
    prompt = make_prompt(unsplit)
    model.forward_backward(**make_batch(), prompt_embeds=prompt)
    scaled = 2 * prompt
    scaled.register_hook(lambda _: fail())
    with unchanged_gradients(*model.parameters(), prompt), pytest.raises(ZeroDivisionError):
        model.forward_backward(**make_batch(), prompt_embeds=scaled)


def test_an_error_in_backward_on_the_direct_path_changes_no_gradient():
    model, _ = sharded_pair("gpt2")
    model.forward_backward(**make_batch())
    model.transformer.wpe.weight.register_hook(lambda _: fail())
    with unchanged_gradients(*model.parameters()), pytest.raises(ZeroDivisionError):
        model.forward_backward(**make_batch(), use_cache=True)


def test_the_model_works_after_ctrl_c_in_a_connected_call():
    model, unsplit = sharded_pair("gpt2", FOUR, micro_batch_size=1)
    for kind in "FB":
        with ctrl_c() as press, at(model.stages[1], kind, 1, press):
            assert raises(KeyboardInterrupt, lambda: model(**make_batch()).loss.backward())
    model.zero_grad()
    assert_exact(model, unsplit, make_batch())


@pytest.mark.parametrize("lengths", [(5,), (5, 3), (5, 3, 4)])
def test_fewer_micro_batches_than_stages(lengths):
    model, unsplit = sharded_pair("gpt2", FOUR, micro_batch_size=1)
    assert_exact(model, unsplit, make_batch(lengths))


def test_two_threads_share_one_model():
    model, unsplit = sharded_pair("gpt2", micro_batch_size=2)
    batches, start = [make_batch(seed=seed) for seed in range(2)], threading.Barrier(2, timeout=PATIENCE)

    def work(batch):
        for _ in range(3):
            start.wait()
            model.forward_backward(**batch)
        return model.score(**batch).loss

    with ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(work, batches))
    for batch, loss in zip(batches, losses, strict=True):
        expected = rows_alone(unsplit, **batch).loss
        assert_close(loss, expected)
        (3 * expected).backward()
    assert_same_gradients(take_gradients(model), take_gradients(unsplit))


@pytest.mark.parametrize("kind", ["F", "B"])
def test_a_hook_may_call_the_model(kind):
    model, unsplit = sharded_pair("gpt2", FOUR, micro_batch_size=2)
    inner, seen = make_batch((4, 2), seed=5), []
    with at(model.stages[1], kind, 1, lambda: seen.append(model.score(**inner).loss)):
        assert_exact(model, unsplit, make_batch())
    assert_close(*seen, rows_alone(unsplit, **inner).loss)
    with (
        at(model.stages[1], kind, 1, lambda: model.forward_backward(**inner)),
        pytest.raises(RuntimeError, match="inside another call"),
    ):
        model.forward_backward(**make_batch())


def test_threads_end_on_close_and_on_dropping_the_model():
    with no_cycle_collector():
        others = stage_threads()
        model, _ = sharded_pair("gpt2")
        for _ in range(2):
            model.score(**make_batch())
        assert len(stage_threads() - others) == 2
        model.close()
        assert not stage_threads() - others
        with ctrl_c() as press, at(model.stages[0], "F", 0, press):
            assert raises(KeyboardInterrupt, model.score, **make_batch())
        assert len(stage_threads() - others) == 2
        del model
        assert not stage_threads() - others


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_another_threads_call_can_call_the_model():
    sharded, unsplit = sharded_pair("llama")
    batch, is_inside, may_end = make_batch(), threading.Event(), threading.Event()
    expected = rows_alone(unsplit, **batch).loss.detach()

    def wait(out, _rows):
        is_inside.set()
        assert may_end.wait(PATIENCE)
        return out.token_losses.sum(1)

    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: assert_close(sharded.score(**batch).loss, expected), daemon=True)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(sharded.score, **batch, loss_fn=wait, micro_batch_size=5)
        assert is_inside.wait(PATIENCE)
        child.start()
        may_end.set()
        call.result(PATIENCE)
    child.join(PATIENCE)
    assert child.exitcode == 0
