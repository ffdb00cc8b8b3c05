import json

import pytest
import torch
from tokenizers import processors

from shardpipe import search_prompt
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.encoding import Encoder
from shardpipe.prompts.layout import Layout
from shardpipe.prompts.text_prompt import TextPrompts
from tests.prompts.tiny_lm import PAIRS, mean_loss, train_tokenizer

SMALL = {"prompt_length": 4, "steps": 4, "batch_size": len(PAIRS), "candidates": 6}


def loss_as_text(unsplit, tokenizer, prompt):
    return mean_loss(unsplit, tokenizer, [(f"{prompt}\n{text}", target) for text, target in PAIRS]).item()


def test_the_text_found_has_the_loss_reported_and_beats_the_start(model, tokenizer, unsplit, tmp_path):
    result = search_prompt(model, tokenizer, PAIRS, eval=PAIRS, out=tmp_path, **SMALL)
    assert tokenizer(result.text).input_ids == result.ids
    assert len(result.ids) == 4
    assert result.text.isprintable()
    loss = loss_as_text(unsplit, tokenizer, result.text)
    assert [result.losses[-1], result.after.loss] == pytest.approx([loss, loss], rel=1e-5)
    assert result.losses[-1] < result.losses[0]
    assert (tmp_path / "prompt.txt").read_text() == result.text + "\n"
    assert json.loads((tmp_path / "metrics.json").read_text())["eval_loss"] == result.after.loss
    assert search_prompt(model, tokenizer, PAIRS, **SMALL).ids == result.ids


def test_a_step_takes_the_best_of_the_swaps_that_the_one_hot_gradient_ranks_first(model, tokenizer, unsplit):
    start, table = tokenizer("The the the").input_ids, unsplit.get_input_embeddings().weight
    one_hot = torch.nn.functional.one_hot(torch.tensor(start), len(table)).float().requires_grad_()
    mean_loss(unsplit, tokenizer, [(f"\n{text}", target) for text, target in PAIRS], one_hot @ table).backward()
    readable = torch.tensor(TextPrompts(Encoder(tokenizer), Example("a", "a")).readable_ids(len(table)))
    best = readable[one_hot.grad[:, readable].topk(3, largest=False).indices].tolist()
    swaps = [[*start[:at], token, *start[at + 1 :]] for at, tokens in enumerate(best) for token in tokens]
    surviving = [ids for ids in swaps if tokenizer(tokenizer.decode(ids)).input_ids == ids]
    expected = min(surviving, key=lambda ids: loss_as_text(unsplit, tokenizer, tokenizer.decode(ids)))
    options = {"init_text": "The the the", "steps": 1, "batch_size": len(PAIRS), "top_k": 3, "candidates": 99}
    assert search_prompt(model, tokenizer, PAIRS, **options).ids == expected


def test_under_a_chat_template_the_prompt_opens_the_users_turn(model, tokenizer):
    result = search_prompt(model, tokenizer, PAIRS, eval=PAIRS, chat=True, **SMALL)
    assert result.losses[-1] == pytest.approx(result.after.loss, rel=1e-5)
    assert (
        tokenizer.decode(TextPrompts(Encoder(tokenizer, Layout(chat=True)), Example("a", "a")).opening) == "<end>user\n"
    )


@pytest.mark.parametrize("byte_level", [True, False])
def test_tokens_that_their_text_would_not_give_back_are_rejected(byte_level):
    tokenizer = train_tokenizer(byte_level=byte_level)
    start = processors.TemplateProcessing(single="<end> $A", special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = start
    prompts = TextPrompts(Encoder(tokenizer), Example("Toast", "a"))
    assert prompts.opening == [0]
    assert prompts.text_of(ids := prompts.ids_of("The soup")) == "The soup"
    assert prompts.survives(ids)
    assert len(prompts.filler(5)) == 5
    assert not prompts.survives([*ids, *tokenizer.convert_tokens_to_ids(list("ing"))])
    readable = {tokenizer.decode(i).strip() for i in prompts.readable_ids(len(tokenizer))}
    assert {"the", "."} <= readable
    assert not {"ing", "<end>", "", "\ufffd"} & readable
