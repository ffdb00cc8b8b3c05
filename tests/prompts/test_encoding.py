from itertools import islice

import pytest
from tokenizers import processors

from shardpipe.prompts.batch_order import BatchOrder
from shardpipe.prompts.data.examples import Example, as_examples
from shardpipe.prompts.encoding import Encoded, Encoder, collate
from shardpipe.prompts.layout import Layout
from tests.prompts.tiny_lm import PAIRS, train_tokenizer


def encode(encoder, text, target):
    return encoder.encode(*as_examples([(text, target)]))


@pytest.mark.parametrize("byte_level", [True, False])
@pytest.mark.parametrize(("text", "target"), [("Topic:", "food"), ("Topic:", " food"), ("Topic: ", "food")])
def test_a_target_is_tokenised_as_after_its_text_wherever_the_space_was_typed(byte_level, text, target):
    tokenizer = train_tokenizer(byte_level=byte_level)
    expected = Encoded(tokenizer("Topic: food").input_ids, len(tokenizer("Topic:").input_ids))
    assert encode(Encoder(tokenizer), text, target) == expected


def test_no_space_follows_a_line_break(tokenizer):
    assert tokenizer.decode(encode(Encoder(tokenizer), "Topic:\n", " food").ids) == "Topic:\nfood"


def test_a_start_token_is_kept_and_an_end_token_comes_only_when_asked_for():
    tokenizer = train_tokenizer()
    bare = tokenizer("Topic: food").input_ids
    wrap = processors.TemplateProcessing(single="<end> $A <end>", special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = wrap
    assert encode(Encoder(tokenizer), "Topic:", "food").ids == [0, *bare]
    assert encode(Encoder(tokenizer, eos=True), "Topic:", "food").ids == [0, *bare, 0]


def test_chat_puts_the_target_in_the_models_turn():
    tokenizer = train_tokenizer()
    row = encode(Encoder(tokenizer, Layout(chat=True)), "Toast", " food")
    assert tokenizer.decode(row.ids[: row.target_start]) == "<end>user\nToast<end>model\n"
    assert tokenizer.decode(row.ids[row.target_start :]) == "food"
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        Encoder(tokenizer, Layout(chat=True))


def test_only_targets_are_labelled():
    batch = collate([Encoded([5, 6, 7], 1), Encoded([8, 9], 1)])
    assert batch["labels"].tolist() == [[-100, 6, 7], [-100, 9, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_a_row_that_just_fits_passes_and_a_longer_one_is_named(tokenizer, unsplit):
    encoder, example = Encoder(tokenizer), Example("The" + " the" * 50, "food", "a.csv", 7)
    room = unsplit.config.n_positions - len(encoder.encode(example).ids)
    encoder.check_lengths([example], unsplit, room)
    with pytest.raises(ValueError, match=r"a\.csv, line 7: .* exceed the model's 96 positions"):
        encoder.check_lengths([example], unsplit, room + 1)


def test_batches_cover_every_example_and_can_start_at_any_step():
    examples = as_examples(PAIRS)
    order = BatchOrder(examples, batch_size=3, seed=1)
    batches = list(islice(order.batches(), 9))
    taken = [example for batch in batches for example in batch]
    assert sorted(taken[:7]) == sorted(taken[7:14]) == sorted(examples)
    assert taken[:7] != taken[7:14]
    assert [next(order.batches(start_step=step)) for step in range(9)] == batches
    assert sorted(order.visited(steps=2)) == sorted(taken[:6])
