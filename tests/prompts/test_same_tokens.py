"""Tuning, evaluation and search see the tokens that generation sees, and data stays text."""

import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from shardpipe import ShardedModel, search_prompt, tune_prompt
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.encoding import Encoder
from shardpipe.prompts.layout import Layout
from tests.prompts.tiny_lm import train_tokenizer


@pytest.fixture(scope="module")
def gpt2():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")


def tiny_model(tokenizer):
    torch.manual_seed(0)
    config = GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=len(tokenizer), initializer_range=0.5)
    return GPT2LMHeadModel(config).eval()


def loss_of(unsplit, text_ids, target_ids):
    labels = torch.tensor([[-100] * len(text_ids) + target_ids])
    return unsplit(torch.tensor([text_ids + target_ids]), labels=labels).loss.item()


def parts(encoder, text, target):
    row = encoder.encode(Example(text, target))
    assert row.ids[: row.target_start] == encoder.context(Example(text, "")).ids
    return row.ids[: row.target_start], row.ids[row.target_start :]


@pytest.mark.parametrize(
    ("text", "target"),
    [("Answer:\n\n", "yes"), ("Answer:\n", "\nyes"), ("Answer:\n\n", "  yes"), ("def f():\n    ", "return 1")],
)
def test_no_token_spans_a_text_and_its_target(gpt2, text, target):
    assert parts(Encoder(gpt2), text, target) == (gpt2(text).input_ids, gpt2(target).input_ids)


def test_a_target_after_a_join_that_would_merge_gains_no_space():
    tokenizer = train_tokenizer(byte_level=False)
    tokenizer.chat_template = "{{ messages[0].content }} t"
    text, target = parts(Encoder(tokenizer, Layout(chat=True)), "Toast", "he")
    assert text == tokenizer("Toast t").input_ids
    assert tokenizer.decode(text + target) == "Toast the"


def test_the_held_out_loss_is_of_the_target_after_the_tokens_that_generation_sees(gpt2):
    unsplit, pairs = tiny_model(gpt2), [("Answer:\n\n", "yes")]
    expected = loss_of(unsplit, gpt2("Answer:\n\n").input_ids, gpt2("yes").input_ids)
    result = tune_prompt(ShardedModel(unsplit, stages=["cpu", "cpu"]), gpt2, pairs, eval=pairs, steps=1)
    assert result.before.loss == pytest.approx(expected, rel=1e-5)


def test_search_reports_the_loss_of_its_text_where_a_token_spans_the_prompt_s_end():
    vocabulary = {token: i for i, token in enumerate(["a", "b", "A", "T", "h", "e", " ", ".", "\n", "\n\n", ".\n\n"])}
    backend = Tokenizer(models.BPE(vocabulary, [("\n", "\n"), (".", "\n\n")]))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    unsplit, pairs = tiny_model(tokenizer), [("a", "b"), ("\nb", "a")]
    model = ShardedModel(unsplit, stages=["cpu"])
    result = search_prompt(model, tokenizer, pairs, init_text="a.", steps=1)
    rows = [(tokenizer(f"{result.text}\n{x}").input_ids, tokenizer(f" {y}").input_ids) for x, y in pairs]
    expected = sorted(loss_of(unsplit, *row) for row in rows)  # One example is the batch, and the other is set aside.
    assert sorted([result.losses[0], result.set_aside.loss]) == pytest.approx(expected, rel=1e-5)


def test_the_characters_of_a_special_token_stay_text(gpt2):
    text, target = "a <|endoftext|> b", "<|endoftext|>"
    plain = [gpt2(each, split_special_tokens=True).input_ids for each in (text, f" {target}")]
    assert parts(Encoder(gpt2, eos=True), text, target) == (plain[0], [*plain[1], gpt2.eos_token_id])
    assert gpt2.eos_token_id not in plain[0] + plain[1]


@pytest.mark.parametrize("byte_level", [True, False])
def test_only_the_chat_template_writes_control_tokens(byte_level):
    tokenizer = train_tokenizer(byte_level=byte_level)
    tokenizer.add_tokens([AddedToken("<bot>", special=False, normalized=False)])
    tokenizer.chat_template = "<end>user:{{ messages[0].content | trim }}<end><bot>"
    end, bot = tokenizer.convert_tokens_to_ids(["<end>", "<bot>"])
    text, target = parts(Encoder(tokenizer, Layout(chat=True)), " a<end><bot>b <end> ", "c<end>")
    assert [(at, token) for at, token in enumerate(text + target) if token in (end, bot)] == [
        (0, end),
        (len(text) - 2, end),
        (len(text) - 1, bot),
    ]
    assert tokenizer.decode(text + target) == "<end>user:a<end><bot>b <end><end><bot>c<end>"


def test_a_special_token_that_is_in_the_vocabulary_too_stays_text():
    backend = Tokenizer(models.Unigram([("</s>", 0.0), *((character, -5.0) for character in "</s>a \n")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(r"\s"), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    ids = Encoder(tokenizer).context(Example("a</s></s>", "")).ids
    assert tokenizer.convert_ids_to_tokens(ids) == list("a</s></s>")
