import copy

import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel
from tests.classifiers import assert_classifies, assert_gives_states, ragged, tiny_backbone, tiny_classifier


def test_a_classifier(pair):
    unsplit, labels = tiny_classifier("gpt2"), torch.tensor([2, 0, -100, 1, 1])
    sharded = ShardedModel(copy.deepcopy(unsplit), stages=list(pair))
    assert_classifies(sharded, unsplit, ragged("left"), labels)
    with sharded.transformer.h[0].register_forward_hook(lambda *_: None), pytest.warns(DirectPathWarning):
        assert_classifies(sharded, unsplit, ragged(), labels)


def test_a_backbone(pair):
    unsplit = tiny_backbone("llama")
    assert_gives_states(ShardedModel(copy.deepcopy(unsplit), stages=list(pair)), unsplit, ragged())
