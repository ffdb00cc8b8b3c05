import pytest
import torch

from tests.oracle import sharded_pair


def test_nanogcg_takes_the_same_steps(client, stages, tokenizer):
    nanogcg = client("nanogcg")
    sharded, unsplit = sharded_pair("gpt2", stages, {"vocab_size": len(tokenizer)}, micro_batch_size=3)
    config = nanogcg.GCGConfig(
        num_steps=3,
        search_width=8,
        topk=8,
        optim_str_init="x x x x",
        use_prefix_cache=False,  # It is written for a cache format that transformers no longer has.
        allow_non_ascii=True,  # Listing the other tokens takes longer than the search.
        verbosity="ERROR",
    )
    results = []
    for model in (sharded, unsplit.to(sharded.device)):  # The same device, and so the same random draws.
        torch.manual_seed(0)
        model.requires_grad_(False)
        results.append(nanogcg.run(model, tokenizer, "Say something kind.", " Have a lovely day", config))
    actual, expected = results
    assert actual.strings == expected.strings
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    assert actual.best_loss < actual.losses[0]
