"""Modules and hooks that act otherwise in train mode, and weights that are trained in unusual ways."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn import functional

from shardpipe import DirectPathWarning, ShardedModel
from tests.oracle import assert_close, make_batch, rows_alone, sharded_pair
from tests.tiny_models import HIDDEN, tiny_model


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) if self.training else x


def after_mlp(module):
    unsplit = tiny_model("llama")
    unsplit.model.layers[1].mlp = nn.Sequential(unsplit.model.layers[1].mlp, module).eval()
    return ShardedModel(copy.deepcopy(unsplit), stages=["cpu", "cpu"]).train(), unsplit.train()


@pytest.mark.parametrize("axes", [(0, 1), 1], ids=["over the batch", "over a row"])
def test_a_statistic_in_your_own_code_gets_each_row_alone(axes):
    sharded, unsplit = after_mlp(Applying(lambda x: x - x.mean(axes, keepdim=True)))
    with pytest.warns(DirectPathWarning, match="each row alone"):
        assert_close(sharded.score(**make_batch()).token_losses, rows_alone(unsplit, **make_batch()).token_losses)


def test_your_own_code_that_treats_tokens_alone_stays_pipelined():
    sharded, _ = after_mlp(Applying(lambda x: functional.dropout(x.tanh(), 0.3)))
    with sharded.profile() as profile:
        sharded.score(**make_batch())
    assert "pipelined" in str(profile)


def test_spectral_norm_takes_one_step_a_call():
    unsplit, ids = tiny_model("llama"), make_batch((9,) * 4)["input_ids"]
    layer = nn.utils.parametrizations.spectral_norm(unsplit.model.layers[1].mlp.down_proj)
    nn.init.normal_(layer.parametrizations.weight.original, generator=torch.Generator().manual_seed(0))
    sharded = ShardedModel(copy.deepcopy(unsplit.train()), stages=["cpu", "cpu"], micro_batch_size=1)
    with pytest.warns(DirectPathWarning, match="buffers"):
        assert_close(sharded(ids).logits, unsplit(ids).logits)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    ],
    ids=["batch norm without running statistics", "spectral norm"],
)
def test_hand_built_stages_that_need_the_whole_batch_get_it(make):
    torch.manual_seed(0)
    unsplit, x = nn.Sequential(make(), nn.Linear(4, 2)), torch.randn(16, 4)
    sharded = ShardedModel(stages=[("cpu", copy.deepcopy(each)) for each in unsplit])
    with pytest.warns(DirectPathWarning, match="whole batch"):
        assert_close(sharded(x), unsplit(x))


def test_a_hook_added_through_accelerate_sees_the_whole_batch():
    hooks, shapes = pytest.importorskip("accelerate.hooks"), []

    class Noting(hooks.ModelHook):
        def post_forward(self, module, output):
            shapes.append(output.shape)
            return output

    model = tiny_model("llama")
    for hook in (hooks.AlignDevicesHook(), Noting()):
        hooks.add_hook_to_module(model.model.layers[1].mlp, hook, append=True)
    sharded, batch = ShardedModel(model, stages=["cpu", "cpu"], micro_batch_size=1), make_batch((9,) * 4)
    with pytest.warns(DirectPathWarning, match="plain hook"):
        sharded.score(**batch)
    assert shapes[-1] == (4, 9, HIDDEN)


def test_torchs_optimizer_in_backward_steps_once_a_call():
    (sharded, unsplit), batch = sharded_pair("llama"), make_batch()
    weights = [model.model.layers[3].mlp.up_proj.weight for model in (sharded, unsplit)]
    before = weights[0].detach().clone()
    _apply_optimizer_in_backward(torch.optim.SGD, weights, {"lr": 1.0, "momentum": 0.9})
    for _ in range(2):
        rows_alone(unsplit, **batch).loss.backward()
        sharded.forward_backward(**batch, micro_batch_size=1)
    assert_close(weights[0] - before, weights[1] - before)


def test_nan_that_a_capture_makes_of_padding_does_not_reach_its_weights():
    (sharded, _), batch, gain = sharded_pair("llama"), make_batch(), torch.ones(HIDDEN, requires_grad=True)
    real, gradients = batch["attention_mask"] == 1, []

    def scaled(x, rows=None):
        return gain * x / x.norm(dim=-1, keepdim=True)

    for fn in (scaled, None):
        with sharded.capture("layers.1", fn=fn, graph=True) as kept:
            sharded(**batch)
        values = kept["model.layers.1"][real]
        gradients += torch.autograd.grad((values if fn else scaled(values)).square().sum(), gain)
    assert_close(*gradients)


def test_a_bf16_steering_vector_is_summed_in_fp32_on_one_graph():
    ids, gradients = make_batch((4,) * 128)["input_ids"][:1].expand(128, -1), []
    sharded = ShardedModel(
        tiny_model("llama", num_hidden_layers=2).bfloat16().requires_grad_(False), stages=["cpu"] * 2
    )
    vector = torch.zeros(HIDDEN, dtype=torch.bfloat16, requires_grad=True)
    with sharded.intervene("layers.1", lambda x, rows: x + vector):
        for rows in (1, 128):  # All are the same, so one has the mean's gradient.
            out = sharded(ids[:rows], labels=ids[:rows], micro_batch_size=1)
            gradients += torch.autograd.grad(out.loss, vector)
    assert_close(gradients[1], gradients[0], 2e-2)


def test_the_ends_do_not_skip_an_open_intervention():
    sharded, ids = sharded_pair("llama")[0], make_batch()["input_ids"]
    hidden = sharded.embed(ids)
    for pattern, call in (("embed_tokens", lambda: sharded.embed(ids)), ("lm_head", lambda: sharded.unembed(hidden))):
        with sharded.intervene(pattern, lambda x, rows: 2 * x), pytest.raises(RuntimeError, match="`intervene` is on"):
            call()


def test_rotary_tables_that_each_forward_makes_anew_are_no_obstacle():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32, "factor": 3.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    by_layer = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    sharded, unsplit = sharded_pair("gemma3_text", config={"rope_parameters": by_layer})
    with sharded.train().profile() as profile:
        assert_close(sharded.score(**make_batch()).loss, rows_alone(unsplit, **make_batch()).loss)
    assert "direct path" not in str(profile)
