"""Each mistake raises, with its cause, before any stage runs."""

import pytest
import torch
from transformers import BertConfig, BertModel

from shardpipe import ShardedModel
from tests.oracle import make_batch, sharded_pair
from tests.tiny_models import tiny_model

IDS = torch.tensor([[5, 6, 7], [8, 9, 10]])


@pytest.fixture(scope="module")
def sharded():
    model, _ = sharded_pair("gpt2")
    model.stages[0].register_forward_pre_hook(lambda *_: pytest.fail("a stage ran"))
    return model


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt_embeds": torch.zeros(3, 32)}, r"shape \(3, 32\) but must be \[length, 64\]"),
        ({"prompt_embeds": torch.zeros(1, 3, 64)}, "without a batch axis"),
        ({"prompt_embeds": IDS}, "model.embed"),
        ({"input_ids": IDS + 118}, "128 in row 1, column 2, outside the vocabulary"),
        ({"input_ids": -IDS}, "-5 in row 0, column 0, outside the vocabulary"),
        ({"input_ids": IDS.float()}, "tensor of integers"),
        ({"input_ids": IDS[0]}, r"must be \[rows, tokens\]"),
        ({"input_ids": "a text"}, "pass a tensor"),
        ({"input_ids": [[3, 4], [5]]}, "rows of one length"),
        ({"input_ids": IDS[:0]}, "not empty"),
        ({"inputs_embeds": torch.zeros(2, 3, 64)}, "exactly one"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(2, 3, 8)}, r"\[rows, tokens, 64\]"),
        ({"labels": IDS + 200}, "`labels` has 206.*use -100"),
        ({"labels": IDS[:, 1:]}, "the inputs' shape"),
        ({"labels": torch.full_like(IDS, -100)}, "no labelled token"),
        ({"labels": torch.tensor([[5, -100, -100]] * 2)}, "no labelled token"),
        ({"attention_mask": torch.ones(2, 5)}, "without columns for the prompt"),
        ({"attention_mask": torch.zeros(2, 3)}, "no token"),
        ({"attention_mask": torch.full((2, 3), -1e9)}, "1 at tokens and 0 at padding"),
        ({"atention_mask": torch.ones(2, 3)}, "Did you mean `attention_mask`"),
        ({"prompt_embeds": torch.zeros(94, 64)}, "97 positions, the prompt's 94 included.*has 96"),
        ({"position_ids": IDS + 90}, "101 positions"),
        ({"micro_batch_size": 0}, "from 1 up"),
        ({"num_items_in_batch": 0}, "must be positive"),
        ({"row_seeds": torch.arange(3)}, "row_seeds"),
        ({"logits_to_keep": -1}, "count of last columns"),
    ],
)
@pytest.mark.parametrize("method", ["forward", "forward_backward", "score"])
def test_bad_calls(sharded, method, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(sharded, method)(**{"input_ids": IDS, "labels": IDS, **given})


@pytest.mark.parametrize("model_type", ["gpt2", "gptj", "opt"])
def test_a_row_may_fill_a_position_table_but_not_pass_it(model_type):
    model, _ = sharded_pair(model_type)
    assert model.score(**make_batch((96,))).loss > 0
    with pytest.raises(ValueError, match=r"97 positions.*shorten the row"):
        model.score(**make_batch((97,)))


def test_a_call_with_nothing_to_compute_says_so():
    model, _ = sharded_pair("gpt2")
    with pytest.raises(ValueError, match="pass `labels`, or a `loss_fn`"):
        model.score(IDS)
    with pytest.raises(ValueError, match="one loss a row"):
        model.score(IDS, loss_fn=lambda out, rows: out.logits.mean())
    with torch.no_grad(), pytest.raises(RuntimeError, match="use `score`"):
        model.forward_backward(IDS, labels=IDS)
    with pytest.raises(RuntimeError, match="nothing in this call needs a gradient"):
        model.requires_grad_(False).forward_backward(IDS, labels=IDS)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (
            [("cpu", range(2)), ("cpu", range(3, 4))],
            "stage 1 starts at block 3 but stage 0 ends at block 1: add block 2",
        ),
        ([("cpu", range(3)), ("cpu", range(1, 4))], "remove blocks 1 to 2"),
        ([("cpu", range(2, 4)), ("cpu", range(2))], "in the order of their blocks"),
        ([("cpu", range(1, 4))], "must start at block 0"),
        ([("cpu", range(3))], "must end at block 3"),
        ([("cpu", range(5))], "must end at block 3"),
        ([("cpu", range(4)), ("cpu", range(4, 4))], "stage 1 has no block"),
        ([("cpu", range(0, 4, 2))], "consecutive"),
        ([("cpu", range(2)), "cpu"], "stage 1 has no blocks"),
        ([("cpu", torch.nn.Linear(2, 2))], "must be a range"),
        (["cpu"] * 5, "name at most 4"),
        (["gpu0"], "is not a device"),
        (["cuda:99"], "not on this machine"),
        ("cpu,cpu", "must be a list"),
        ([], "must be a list"),
    ],
)
def test_bad_stages(stages, message):
    with pytest.raises(ValueError, match=message):
        ShardedModel(tiny_model("gpt2"), stages=stages)


def test_a_slice_of_blocks_stands_for_its_range():
    model = tiny_model("gpt2")
    sharded = ShardedModel(model, stages=[("cpu", model.transformer.h[:3]), ("cpu", model.transformer.h[3:])])
    assert [stage.blocks for stage in sharded.plan.stages] == [range(3), range(3, 4)]


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="not a causal LM"):
        ShardedModel(BertModel(BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=8, intermediate_size=8)))
    with pytest.raises(TypeError, match="hand-built"):
        ShardedModel(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="from_pretrained"):
        ShardedModel("gpt2")


def test_a_step_that_cannot_fit_is_not_dropped_silently():
    with pytest.warns(UserWarning, match="does not fit"):
        ShardedModel(tiny_model("llama"), stages=["cpu"] * 2, max_memory="3MB", step={"seq_len": 8000})
    step = {"batch_size": 3, "seq_len": 9, "labels_per_row": 1}
    assert ShardedModel(tiny_model("llama"), stages=["cpu"] * 2, step=step).plan.step.seq_len == 9
