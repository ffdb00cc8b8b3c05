import pytest

from tests.oracle import sharded_pair

PAIRS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is", " Rome"),
    ("", "No context at all."),
    ("Water boils at one hundred degrees, and it freezes at", " zero degrees"),
    ("One", " two three"),
]


def test_hflm_gives_the_unsplit_models_results(client, stages, tokenizer):
    hflm, instance = client("lm_eval.models.huggingface").HFLM, client("lm_eval.api.instance").Instance
    models = sharded_pair("gpt2", stages, {"vocab_size": len(tokenizer)}, micro_batch_size=2)
    sharded, unsplit = (hflm(model, tokenizer=tokenizer, batch_size=3) for model in models)

    def both(kind, arguments):
        requests = [instance(kind, {}, each, i) for i, each in enumerate(arguments)]
        return getattr(sharded, kind)(requests), getattr(unsplit, kind)(requests)

    actual, expected = both("loglikelihood", PAIRS)
    assert [x for x, _ in actual] == pytest.approx([x for x, _ in expected], rel=1e-5)
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]
    actual, expected = both("loglikelihood_rolling", [("".join(pair) * 9,) for pair in PAIRS[2:]])
    assert actual == pytest.approx(expected, rel=1e-5)
    actual, expected = both("generate_until", [(text, {"until": ["\n"], "max_gen_toks": 5}) for _, text in PAIRS])
    assert actual == expected
    assert all(actual)
