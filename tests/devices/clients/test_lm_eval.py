import sys

import pytest
import torch

import shardpipe
from tests.oracle import sharded_pair

SHOTS = "Q: Is water wet?\nA: Yes\n\nQ: Is fire cold?\nA: No\n\n" * 2
PAIRS = [
    *((f"{SHOTS}Q: Is {thing} big?\nA:", answer) for thing in ("a whale", "an ant") for answer in (" Yes", " Not so")),
    ("The capital of France is", " Paris"),
    ("", "No context at all."),
    ("Water boils at one hundred degrees, and it freezes at", " zero degrees"),
    ("One", " two three four five six seven"),
]


@pytest.fixture
def models(stages, tokenizer):
    return sharded_pair("gpt2", stages, {"vocab_size": len(tokenizer)})


@pytest.fixture
def ask(client):
    instance = client("lm_eval.api.instance").Instance
    return lambda lm, kind, given: getattr(lm, kind)([instance(kind, {}, each, i) for i, each in enumerate(given)])


def assert_same_answers(actual, expected):
    assert [x for x, _ in actual] == pytest.approx([x for x, _ in expected], rel=1e-5)
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]


@pytest.mark.parametrize("through", ["HFLM", "as_lm_eval"])
def test_the_harness_gives_the_unsplit_models_results(client, ask, models, tokenizer, through):
    hflm = client("lm_eval.models.huggingface").HFLM
    make = hflm if through == "HFLM" else shardpipe.as_lm_eval
    sharded, unsplit = make(models[0], tokenizer=tokenizer, batch_size=3), hflm(models[1], tokenizer=tokenizer)

    def both(kind, given):
        return ask(sharded, kind, given), ask(unsplit, kind, given)

    assert_same_answers(*both("loglikelihood", PAIRS))
    actual, expected = both("loglikelihood_rolling", [("".join(PAIRS[-2]) * 9,), ("One",)])
    assert actual == pytest.approx(expected, rel=1e-5)
    actual, expected = both("generate_until", [(text, {"until": ["\n"], "max_gen_toks": 3}) for text, _ in PAIRS[-2:]])
    assert actual == expected
    assert all(actual)


def test_as_lm_eval_computes_the_shots_once_and_knows_a_greedy_answer(client, ask, models, tokenizer):
    sharded, unsplit = shardpipe.as_lm_eval(models[0], tokenizer), client("lm_eval.models.huggingface").HFLM
    with models[0].profile() as profile:
        ask(sharded, "loglikelihood", PAIRS[:4])
    assert profile.tokens_computed < 0.4 * profile.tokens_given
    context = tokenizer(SHOTS).input_ids
    greedy = models[1].generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    requests = [(None, context, greedy), (None, context, [*greedy[:2], greedy[2] + 1]), (None, context * 3, greedy)]
    with pytest.warns(UserWarning, match="1 requests are longer than `max_length`"):
        answers = sharded._loglikelihood_tokens(requests)
    assert [is_greedy for _, is_greedy in answers[:2]] == [True, False]
    assert_same_answers(answers, unsplit(models[1], tokenizer=tokenizer)._loglikelihood_tokens(requests))


def test_what_as_lm_eval_needs(models, tokenizer, monkeypatch):
    with pytest.raises(TypeError, match="is not sharded"):
        shardpipe.as_lm_eval(models[1], tokenizer)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(ImportError, match=r"shardpipe\[lm-eval\]"):
        shardpipe.as_lm_eval(models[0], tokenizer)


def test_as_lm_eval_refuses_keywords_that_would_have_no_effect(client, models, tokenizer):
    client("lm_eval")
    assert shardpipe.as_lm_eval(models[0], tokenizer, max_length=8).max_length == 8
    with pytest.raises(TypeError, match="would ignore max_len, peft, revision "):
        shardpipe.as_lm_eval(models[0], tokenizer, peft="adapter", max_len=8, revision="step1000")
