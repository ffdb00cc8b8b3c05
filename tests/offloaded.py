"""Tiny models that are deep enough to be offloaded, and budgets as a share of their weights."""

import copy

from shardpipe import ShardedModel
from tests.tiny_models import tiny_model

DEEP = {"num_hidden_layers": 12, "intermediate_size": 512}


def deep_model(model_type="llama", **config):
    return tiny_model(model_type, **DEEP | config).requires_grad_(False)


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def offloaded(unsplit, stages, share, **options):
    budget = int(share * weight_bytes(unsplit))
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=list(stages), max_memory=budget, offload="cpu", **options)
    assert sharded.plan.offload == "cpu"
    return sharded


def from_disk(folder, unsplit, stages, share, **options):
    """`unsplit` is saved in `folder` first, unless it is there."""
    if not (folder / "config.json").exists():
        unsplit.save_pretrained(folder, max_shard_size="1MB")
    budget = int(share * weight_bytes(unsplit))
    sharded = ShardedModel.from_pretrained(folder, stages=list(stages), max_memory=budget, offload="disk", **options)
    assert sharded.plan.offload == "disk"
    return sharded
