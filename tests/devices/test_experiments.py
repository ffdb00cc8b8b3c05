"""`where`, several prompts and a kept prefix on devices, interleaved and offloaded."""

import copy
import random

import pytest
import torch

from shardpipe import Prefix, ShardedModel
from tests.experiments import assert_as_with_hooks, random_experiment
from tests.generating import WITH_LOGITS, assert_same_generation, left_padded
from tests.offloaded import deep_model, offloaded
from tests.oracle import cut, make_batch
from tests.tiny_models import tiny_model


@pytest.mark.parametrize(("seed", "model_type"), list(enumerate(["llama", "gemma3_text", "qwen3_5_text"] * 2)))
def test_random_experiments(devices, seed, model_type):
    unsplit, rng = tiny_model(model_type).requires_grad_(False), random.Random(seed)
    stages = {"stages": devices[:2], "virtual_stages": 2} if seed % 2 else {"stages": cut(rng.sample(devices, 3), 1, 3)}
    sharded = ShardedModel(copy.deepcopy(unsplit), **stages)
    for each in range(3):
        assert_as_with_hooks(sharded, unsplit, random_experiment(1000 * seed + each, sharded.block_names))


@pytest.mark.filterwarnings("ignore:the graph of this call is expected")
def test_offloaded(devices):
    unsplit = deep_model()
    sharded = offloaded(unsplit, devices[:2], 0.7)
    assert any(stage.visiting for stage in sharded.plan.stages)
    for seed in range(4):
        assert_as_with_hooks(sharded, unsplit, random_experiment(seed, sharded.block_names))


def test_a_prefix_stays_on_its_stages_and_a_loaded_one_is_brought_there(devices, tmp_path):
    unsplit, context, batch = tiny_model("llama").requires_grad_(False), torch.arange(5, 25), left_padded((4, 4))
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=cut(devices[:2], 2))
    prefix = sharded.prefill(context)
    assert [prefix.keys_1.device, prefix.values_2.device] == [torch.device(each) for each in devices[:2]]
    prefix.save_pretrained(tmp_path)
    expected = unsplit.generate(torch.cat([context.expand(2, -1), batch["input_ids"]], 1), **WITH_LOGITS)
    gradients = []
    for each in (prefix, Prefix.from_pretrained(tmp_path)):
        assert_same_generation(sharded.generate(**batch, prefix=each, **WITH_LOGITS), expected)
        sharded.forward_backward(**make_batch(), prefix=each.requires_grad_())
        gradients.append([x.grad.cpu() for x in each.parameters()])
    torch.testing.assert_close(*gradients)
