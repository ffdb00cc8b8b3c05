"""Attention that reads a shared prefix, and a row's earlier chunks, where they are."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardpipe import FastPaths
from shardpipe.kernels import prefix_attention as kernel
from tests import layouts
from tests.forests import distinct_tokens, grown_rows, padded
from tests.oracle import (
    assert_close,
    assert_exact,
    assert_same_gradients,
    make_prompt,
    rows_alone,
    sharded_pair,
    take_gradients,
)

LONG = {"max_position_embeddings": 4096}


def tree(levels, side=None):
    rng = random.Random(0)
    rows = grown_rows(rng, levels)
    batch = padded(rng, rows, side=side)
    return batch | {"labels": batch["input_ids"]}, distinct_tokens(rows)


@contextmanager
def counting_calls():
    with mock.patch.object(kernel, "flash_forward", wraps=kernel.flash_forward) as forward:
        yield forward


def saved_bytes(model, batch):
    """Those of the distinct buffers that a forward keeps for backward, without the weights."""
    buffers = {}

    def note(x):
        buffers[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(**batch)
    weights = {x.data_ptr() for x in model.parameters()}
    return sum(buffer.nbytes() for address, buffer in buffers.items() if address not in weights)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "mistral"])
def test_it_is_exact_and_can_be_switched_off(model_type):
    (sharded, unsplit), (batch, _) = sharded_pair(model_type), tree([(1, 9), (2, 7), (3, range(1, 9))])
    batch["prompt_embeds"] = make_prompt(unsplit)
    for in_place, sharded.recompute in ((True, False), (True, True), (False, False)):
        sharded.fast_paths = FastPaths(in_place=in_place, pack=False)
        sharded.score(**batch)
        with counting_calls() as calls:
            assert_exact(sharded, unsplit, batch)
        assert calls.called == in_place


@pytest.mark.parametrize(
    ("levels", "most"),
    [([(1, 512), (16, 24)], 1.2), ([(1, 1024)], 1.2), ([(1, 256), (4, 128), (4, 64)], 1.3)],
    ids=["a prefix", "one row", "three levels"],
)
def test_a_call_saves_little_more_than_one_unsplit_row_of_its_distinct_tokens(levels, most):
    (sharded, unsplit), (batch, tokens) = sharded_pair("llama", config=LONG, return_logits=False), tree(levels)
    ids = torch.ones(1, tokens, dtype=torch.long)
    with sharded.profile() as profile:
        saved = saved_bytes(sharded, batch)
    assert "shared start" in str(profile) or "later chunk" in str(profile)
    assert saved <= most * saved_bytes(unsplit, {"input_ids": ids, "labels": ids, "use_cache": False})


def test_a_model_that_changes_its_keys_takes_the_masked_form():
    (sharded, unsplit), (batch, _) = sharded_pair("diffllama"), tree([(1, 40), (3, 5)])
    with sharded.profile() as profile, layouts.forced(layouts.single_rows):
        assert_exact(sharded, unsplit, batch)
    assert "no in_place" in str(profile)


def test_second_derivatives_are_the_unsplit_models():
    (sharded, unsplit), (batch, _) = sharded_pair("llama", fast_paths=FastPaths(pack=False)), tree([(1, 9), (2, 4)])
    prompt, found = make_prompt(unsplit), []
    with sdpa_kernel(SDPBackend.MATH):
        for out in (sharded(**batch, prompt_embeds=prompt), rows_alone(unsplit, **batch, prompt_embeds=prompt)):
            (gradient,) = torch.autograd.grad(out.loss, prompt, create_graph=True)
            found += torch.autograd.grad(gradient.square().sum(), prompt)
    assert_close(*found)
    with counting_calls() as calls:  # The kernels that the user had switched off do not decide for later calls.
        sharded.score(**batch, prompt_embeds=prompt)
    assert calls.called


def test_under_autocast_it_is_as_near_as_the_masked_form():
    (sharded, unsplit), (batch, _), errors = sharded_pair("llama"), tree([(1, 30), (4, 9)]), []
    prompt = make_prompt(unsplit)
    (expected,) = torch.autograd.grad(rows_alone(unsplit, **batch, prompt_embeds=prompt).loss, prompt)
    for in_place in (True, False):
        sharded.fast_paths = FastPaths(in_place=in_place, pack=False)
        with torch.autocast("cpu"):
            loss = sharded(**batch, prompt_embeds=prompt).loss
        errors.append((torch.autograd.grad(loss, prompt)[0] - expected).norm())
    assert errors[0] < 2 * errors[1]


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_batched_backward_takes_the_plain_form(model_type):
    (sharded, unsplit), (batch, _) = sharded_pair(model_type), tree([(1, 20), (2, 7)])
    batch["prompt_embeds"], found = make_prompt(unsplit), []
    with layouts.forced(layouts.single_rows), counting_calls() as calls:
        for out in (sharded(**batch), rows_alone(unsplit, **batch)):
            found += torch.autograd.grad(out.row_losses, batch["prompt_embeds"], torch.eye(2), is_grads_batched=True)
    assert calls.call_count
    assert_close(*found)


def test_compiled_blocks_share_their_graphs_when_rows_share_a_prefix():
    (batch, _), counts = tree([(1, 9), (2, 7), (3, 5)]), []
    for blocks in (2, 10):  # torch gives up after eight graphs of one function.
        torch.compiler.reset()
        (sharded, unsplit), graphs, runs = sharded_pair("llama", config={"num_hidden_layers": blocks}), [], []

        def backend(graph, _inputs, graphs=graphs, runs=runs):
            graphs.append(graph)
            return lambda *inputs: runs.append(None) or graph(*inputs)

        for block in sharded.model.layers:
            block.compile(backend=backend)
        with layouts.forced(layouts.single_rows) as used:
            losses = sharded.forward_backward(**batch).token_losses
        expected = rows_alone(unsplit, **batch)
        expected.loss.backward()
        assert_close(losses, expected.token_losses)
        assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
        assert any(each.reads for each in used[-1].micro_batches)
        assert len(runs) == blocks * len(used[-1].micro_batches)
        torch.compiler.reset()
        prefix = sharded.prefill(ids := torch.arange(3, 12))
        assert torch.equal(*(model.generate(ids[None], max_new_tokens=3) for model in (sharded, unsplit)))
        runs.clear()
        with layouts.forced(layouts.single_rows) as used:
            logits = sharded.score(ids[None], prefix=prefix, loss_fn=lambda out, _: out.logits.sum((1, 2))).row_losses
        assert_close(logits, unsplit(ids.repeat(2)[None]).logits[:, 9:].sum((1, 2)))
        assert len(runs) == blocks * len(used[-1].micro_batches)
        counts.append(len(graphs))
    assert counts[0] == counts[1]
