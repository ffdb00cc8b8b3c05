"""`torch.func`, forward-mode AD, batched backward and `torch.compile` give the unsplit model's results."""

import copy
from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from shardpipe import DirectPathWarning, ShardedModel, SlowPathWarning
from tests.adapted import ORDERS, adapted_pair
from tests.oracle import assert_close, assert_same_gradients, make_batch, make_prompt, rows_alone, sharded_pair
from tests.transformed import TRANSFORMS, assert_transform_matches

EAGER = {"attn_implementation": "eager"}  # torch's fused attention has no forward-mode rule.


@pytest.fixture(scope="module")
def models():
    return sharded_pair("gpt2", config=EAGER)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_the_unsplit_models_result(name):
    assert_transform_matches(name, *sharded_pair("gpt2", config=EAGER))


def test_a_transform_reaches_rows_that_run_apart():
    assert_transform_matches("jvp", *sharded_pair("roberta", config=EAGER))


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_of_a_functional_call(recompute):
    sharded, unsplit = sharded_pair("gpt2", recompute=recompute)
    batch = make_batch((5, 3))
    weights = {name: 1.1 * x.detach() for name, x in unsplit.named_parameters()}
    with pytest.warns(DirectPathWarning, match="torch.func"):
        actual = func.grad(lambda w: func.functional_call(sharded, w, (), batch).loss)(weights)
    assert_close(sharded(**batch).loss, rows_alone(unsplit, **batch).loss)
    unsplit.load_state_dict(weights, strict=False)
    rows_alone(unsplit, **batch).loss.backward()
    assert_same_gradients(actual, {name: x.grad for name, x in unsplit.named_parameters()})


@pytest.mark.parametrize("return_logits", [False, True])
def test_a_batched_backward(models, return_logits):
    sharded, unsplit = models
    batch = make_batch((5, 3)) | {"prompt_embeds": make_prompt(unsplit)}
    actual, expected = (
        torch.autograd.grad(
            out.row_losses, [batch["prompt_embeds"], model.lm_head.weight], torch.eye(2), is_grads_batched=True
        )
        for model, out in [
            (sharded, sharded(**batch, return_logits=return_logits)),
            (unsplit, rows_alone(unsplit, **batch)),
        ]
    )
    assert_same_gradients(dict(enumerate(actual)), dict(enumerate(expected)))


def test_what_no_transform_can_follow_is_refused(models):
    sharded, unsplit = models
    batch = make_batch((4, 4))
    with pytest.raises(ValueError, match="cannot map over `input_ids`"):
        func.vmap(lambda ids: sharded(ids[None]).logits)(batch["input_ids"])
    with pytest.raises(RuntimeError, match=r"cannot follow: use `model"):
        func.grad(lambda p: sharded.forward_backward(**batch, prompt_embeds=p).loss)(make_prompt(unsplit))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        sharded.forward_backward(**batch)


def test_hand_built_stages_under_a_transform():
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(4, 3)
    sharded = ShardedModel(stages=[("cpu", module) for module in copy.deepcopy(whole)])
    with pytest.warns(DirectPathWarning, match="torch.func"):
        assert_close(func.jacrev(sharded)(x), func.jacrev(whole)(x))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_checkpoint_around_the_call(recompute):
    sharded, unsplit = sharded_pair("llama", recompute=recompute, micro_batch_size=1)
    batch, prompt = make_batch(), make_prompt(unsplit)
    sharded.config.is_causal = True  # So that the probes run inside the checkpoint, and only in its first pass.
    with pytest.warns(DirectPathWarning, match="torch.utils.checkpoint"):
        loss = checkpoint(lambda p: sharded(**batch, prompt_embeds=p).loss, prompt, use_reentrant=False)
    expected = rows_alone(unsplit, **batch, prompt_embeds=prompt).loss
    assert_close(*(torch.autograd.grad(x, prompt)[0] for x in (loss, expected)))


@pytest.mark.parametrize("change", [False, True])
def test_a_selective_checkpoint_around_a_student_and_its_teacher(change):
    sharded, unsplit = sharded_pair("llama", micro_batch_size=1)
    batch, prompt = make_batch(), make_prompt(unsplit)
    if change:
        sharded.config.is_causal = True

    def distance(model, p):
        with torch.no_grad():
            teacher = model(**batch).logits
        return (model(**batch, prompt_embeds=p).logits - teacher).square().sum()

    keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with pytest.warns(DirectPathWarning, match="torch.utils.checkpoint"):
        loss = checkpoint(distance, sharded, prompt, use_reentrant=False, context_fn=keeping)
    expected = distance(partial(rows_alone, unsplit), prompt)
    assert_close(*(torch.autograd.grad(x, prompt)[0] for x in (loss, expected)))


def test_a_checkpoint_around_hand_built_stages():
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(64, 3, requires_grad=True)
    sharded = ShardedModel(stages=[("cpu", module) for module in copy.deepcopy(whole)], micro_batch_size=1)
    with pytest.warns(DirectPathWarning, match="torch.utils.checkpoint"):
        y = checkpoint(sharded, x, use_reentrant=False)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, whole(x))))


def test_compiling_the_whole_model_keeps_the_result_and_says_that_it_does_nothing():
    sharded, unsplit = sharded_pair("gpt2")
    batch = make_batch((5, 3)) | {"prompt_embeds": make_prompt(unsplit)}
    with pytest.warns(SlowPathWarning, match="compile each block"):
        loss = torch.compile(sharded, backend="eager")(**batch).loss
    expected = rows_alone(unsplit, **batch).loss
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(x, batch["prompt_embeds"])[0] for x in (loss, expected)))


@pytest.mark.parametrize("order", ORDERS)
def test_a_compiled_step_keeps_a_peft_models_prompt(order):
    sharded, unsplit = adapted_pair("prompt", order)
    batch = make_batch((5, 3))
    expected = rows_alone(unsplit.get_base_model(), **batch, prompt_embeds=unsplit.get_prompt(1)[0]).loss
    torch.compiler.reset()
    assert_close(torch.compile(lambda: sharded.forward_backward(**batch).loss, backend="eager")(), expected)


def test_a_gradient_passes_through_vmap():
    sharded, unsplit = sharded_pair("gpt2", config={"attn_implementation": "eager"})
    ids, chain = make_batch((4,))["input_ids"], nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 1)).eval()
    hand_built = ShardedModel(stages=[("cpu", each) for each in copy.deepcopy(chain)])
    x = unsplit.get_input_embeddings()(ids).detach().expand(2, -1, -1, -1)
    losses = [lambda x, model=model: model(inputs_embeds=x, labels=ids).loss for model in (sharded, unsplit)]
    for pair in (losses, (hand_built, chain)):
        with pytest.warns(DirectPathWarning):
            assert_close(*(torch.func.grad(lambda x, f=f: torch.vmap(f)(x).sum())(x) for f in pair))
