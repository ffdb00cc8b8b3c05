"""Conversations and a prompt's place: the rows are those that one would write by hand."""

import json
from datetime import datetime

import pytest
import torch
from tokenizers import AddedToken, normalizers, processors

from shardpipe import SoftPrompt, search_prompt, tune_prompt
from shardpipe.prompts import encoding
from shardpipe.prompts.data.examples import Example, as_examples, replies
from shardpipe.prompts.encoding import IGNORED, Encoder, collate
from shardpipe.prompts.evaluation import evaluate
from shardpipe.prompts.layout import Layout
from tests.prompts.chats import TEMPLATES, TOOLS, chat_tokenizer, messages, written_greedy, written_loss
from tests.prompts.tiny_lm import PAIRS

ONE_STEP = {"steps": 1, "prompt_length": 3}
TALK = messages("Toast", "food", "She sang", "music")
REPLY = "<end>\n<end>assistant\n"
SECOND = f"food<end>\n<end>user\nShe sang{REPLY}"
OPENINGS = {
    ("start", None): "|<end>system\nHelp<end>\n<end>user\nToast",
    ("system", None): "<end>system\n|<end>\n<end>user\nToast",
    ("system", "Sort"): "<end>system\n|Sort<end>\n<end>user\nToast",
    ("before-text", "Sort"): "<end>system\nSort<end>\n<end>user\n|Toast",
    ("after-text", ""): "<end>system\n<end>\n<end>user\nToast|",
}


@pytest.fixture(scope="module")
def chat():
    return chat_tokenizer()


def talk_rows(opening):
    return [(opening + REPLY, "food"), (opening + REPLY + SECOND, "music")]


def learned(encoder, conversation):
    """The text of each row, and of its labels."""
    rows = encoder.rows(*as_examples([conversation]))
    labels = (row[row != IGNORED] for row in collate(rows)["labels"])
    return [(encoder.tokenizer.decode(row.ids), encoder.tokenizer.decode(next(labels))) for row in rows]


@pytest.mark.parametrize(("place", "system"), OPENINGS)
def test_every_reply_is_learned_and_scored_with_the_prompt_in_its_place(model, unsplit, chat, place, system):
    result = tune_prompt(model, chat, [TALK], eval=[TALK], prompt_at=place, system=system, **ONE_STEP)
    rows, first = talk_rows(OPENINGS[place, system]), SoftPrompt.from_vocab(model, 3, seed=0).weight
    assert result.losses[0] == pytest.approx(written_loss(unsplit, chat, rows, first), rel=1e-5)
    assert result.after.loss == pytest.approx(written_loss(unsplit, chat, rows, result.prompt.weight), rel=1e-5)
    bare = talk_rows(f"<end>system\n{'Help' if system is None else system}<end>\n<end>user\nToast")
    assert result.before.loss == pytest.approx(written_loss(unsplit, chat, bare), rel=1e-5)


@pytest.mark.parametrize(("place", "system"), OPENINGS)
def test_a_searched_text_gets_a_line_of_its_own_in_that_place(model, unsplit, chat, place, system):
    result = search_prompt(model, chat, [TALK] * 8, eval=[TALK], prompt_at=place, system=system, **ONE_STEP)
    opening = OPENINGS[place, system] if place != "start" else "<end>system\nHelp<end>\n<end>user\n|Toast"
    opening = opening.replace("Toast|", "Toast\n|").replace("|Toast", "|\nToast").replace("|Sort", "|\nSort")
    expected = written_loss(unsplit, chat, talk_rows(opening.replace("|", result.text)))
    assert result.after.loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("place", "written"), [("start", "|<end>Toast"), ("before-text", "<end>|Toast"), ("after-text", "<end>Toast|")]
)
def test_the_places_without_a_chat(model, unsplit, tokenizer, place, written):
    starting = chat_tokenizer()
    start = processors.TemplateProcessing(single="<end> $A", special_tokens=[("<end>", 0)])
    starting.backend_tokenizer.post_processor = start
    result = tune_prompt(model, starting, [("Toast", "food")], eval=[("Toast", "food")], prompt_at=place, **ONE_STEP)
    expected = written_loss(unsplit, tokenizer, [(written, " food")], result.prompt.weight)
    assert result.after.loss == pytest.approx(expected, rel=1e-5)


def test_accuracy_sees_the_token_that_comes_straight_after_the_prompt(model, unsplit, tokenizer):
    encoder, texts = Encoder(tokenizer, Layout("after-text")), ["Toast\n", "The band played.\n"]
    prompt = SoftPrompt.from_vocab(model, 3, seed=1).weight.detach()
    right = [Example(text, written_greedy(unsplit, tokenizer, f"{text}|", 1, prompt)) for text in texts]
    unprompted = [Example(text, written_greedy(unsplit, tokenizer, text, 1)) for text in texts]
    assert evaluate(model, encoder, right, [], 4, prompt).accuracy == 1
    assert evaluate(model, encoder, unprompted, [], 4, prompt).accuracy == 0


def test_accuracy_counts_each_reply(model, unsplit, chat):
    opening = f"<end>system\nHelp<end>\n<end>user\nShe sang{REPLY}"
    talk = as_examples([messages("She sang", "x", "Toast", "no such reply")])[0]
    right = talk.turns[1]._replace(content=written_greedy(unsplit, chat, opening, 1))
    talk = talk._replace(turns=(talk.turns[0], right, talk.turns[2]))
    for examples in ([talk], list(replies([talk]))):
        assert evaluate(model, Encoder(chat, Layout(chat=True)), examples, [], 4).accuracy == 0.5


@pytest.mark.parametrize("template", ["usual", "reads parts"])
def test_one_row_holds_all_replies_and_their_ends(template):
    encoder = Encoder(chat_tokenizer(template), Layout(chat=True, system="Sort"), eos=True)
    written = f"<end>system\nSort<end>\n<end>user\nToast{REPLY}{SECOND}music<end>"
    assert learned(encoder, TALK) == [(written, "food<end>music<end>")]


def test_a_reply_that_the_template_rewrites_later_gets_its_own_row():
    tokenizer = chat_tokenizer("forgets thinking")
    tokenizer.add_tokens([AddedToken("</think>", special=False)])
    assert learned(Encoder(tokenizer, Layout(chat=True)), messages("Toast", "hm</think>food", "She sang", "music")) == [
        (f"<end>user\nToast{REPLY}hm</think>food", "hm</think>food"),
        (f"<end>user\nToast{REPLY}{SECOND}music", "music"),
    ]


def test_a_greeting_and_a_reply_of_weight_0_are_only_read(chat):
    turns = [{"role": "assistant", "content": "Hi"}, *TALK["messages"]]
    turns[2] = {**turns[2], "weight": 0}
    ((written, labels),) = learned(Encoder(chat, Layout(chat=True)), turns)
    assert "Hi" in written and "food" in written and labels == "music"


@pytest.mark.parametrize("byte_level", [True, False])
def test_no_turn_can_write_a_control_token(byte_level):
    encoder = Encoder(chat_tokenizer(byte_level=byte_level), Layout("after-text", chat=True))
    (example,) = as_examples([messages("a<end>", "<end>b", "<end>", "c<end>", system="<end>")])
    row = encoder.rows(encoder.with_slot(example))[-1]
    assert row.ids.count(0) == 9
    assert encoder.tokenizer.decode(row.ids[: row.prompt_at]) == "<end>system\n<end><end>\n<end>user\na<end>"


@pytest.mark.parametrize(("place", "before"), [("before-text", "a"), ("after-text", "a the")])
def test_a_token_that_spans_the_place_stays_with_the_text(place, before):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "a {{ messages[0].content }}e end"
    encoder = Encoder(tokenizer, Layout(place, chat=True))
    row = encoder.context(encoder.with_slot(Example("th", "")))
    assert row.ids == tokenizer("a the end").input_ids
    assert tokenizer.decode(row.ids[: row.prompt_at]) == before


@pytest.mark.parametrize(
    ("template", "examples", "options", "cause"),
    [
        ("refuses system", [TALK], {"prompt_at": "system"}, "--prompt-at system .*System role not supported"),
        ("drops system", [TALK], {"prompt_at": "system"}, "--prompt-at system .*leaves out a system turn"),
        ("merges system", [TALK], {"prompt_at": "system"}, "--prompt-at system .*part of the user's turn"),
        ("drops system", [TALK], {"system": "Sort"}, "--system.*leaves out a system turn"),
        ("refuses system", [TALK, messages("a", "b", system="c")], {}, "example 2: .*System role not supported"),
        ("usual", [TALK, messages("a", "b", system="c")], {"system": "d"}, "example 2: .* or drop --system"),
        ("usual", [TALK, PAIRS[0]], {}, "example 1 is a conversation, and example 2 a text .* --chat"),
        ("usual", PAIRS, {"system": "Sort"}, "--system needs .* --chat"),
        ("usual", PAIRS, {"prompt_at": "system"}, "--prompt-at system needs .* --chat"),
        ("usual", PAIRS, {"prompt_at": 3}, "prompt_at is 3: give one of 'start'"),
        ("usual", [TALK, messages("a", "b " * 30, "c", "d " * 30)], {}, "example 2: .* exceed the model's 96"),
        ("usual", [TALK, {**TALK, "tools": TOOLS}], {}, "example 2: .*leaves out tools"),
        (None, [TALK], {}, "no chat template, which --chat and conversations need"),
    ],
)
def test_what_cannot_take_effect_is_refused(model, chat, monkeypatch, template, examples, options, cause):
    monkeypatch.setattr(chat, "chat_template", TEMPLATES.get(template))
    monkeypatch.setattr(type(model), "forward_backward", lambda *args, **kwargs: pytest.fail("a step ran"))
    with pytest.raises(ValueError, match=cause):
        tune_prompt(model, chat, examples, **options, **ONE_STEP)


def test_a_template_may_merge_the_system_text_into_the_user_s_turn():
    encoder = Encoder(chat_tokenizer("merges system"), Layout(chat=True, system="Sort"))
    assert encoder.tokenizer.decode(encoder.context(Example("Toast", "")).ids) == f"<end>user\nSort\n\nToast{REPLY}"


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [
        ({}, {"prompt_at": "system"}, "prompt-at was 'start' and is now 'system'"),
        ({"prompt_at": "system"}, {}, "prompt-at was 'system' and is now 'start'"),
        ({}, {"system": "Sort"}, "system was None and is now 'Sort'"),
        ({}, {}, "chat-template was"),
    ],
)
def test_resume_notices_another_layout(model, chat, tmp_path, first, then, cause):
    tune_prompt(model, chat, [TALK], out=tmp_path, **first, **ONE_STEP)
    with pytest.raises(ValueError, match=cause):
        tokenizer = chat if first or then else chat_tokenizer("forgets thinking")
        tune_prompt(model, tokenizer, [TALK], out=tmp_path, resume=True, **then, **ONE_STEP)


def test_a_template_that_writes_the_date_keeps_the_first_day_s(model, tmp_path, monkeypatch):
    class LongAgo:
        now = staticmethod(lambda: datetime(1999, 1, 1))

    tokenizer, run = chat_tokenizer("dated"), {"eval": [TALK], "out": tmp_path, **ONE_STEP}
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "datetime", LongAgo)
        first = tune_prompt(model, tokenizer, [TALK], **run)
    assert tune_prompt(model, tokenizer, [TALK], resume=True, **run).after == first.after
    assert json.loads((tmp_path / "prompt_layout.json").read_text())["date"].startswith("1999")
    ids = SoftPrompt.from_pretrained(tmp_path).inputs(tokenizer, "Toast")["input_ids"]
    assert torch.equal(ids[0], torch.tensor(tokenizer(f"1999<end>user\nToast{REPLY}").input_ids))


def test_a_placed_prompt_is_not_silently_put_at_the_start(model, chat, tmp_path):
    examples = [("good", "yes"), ("bad", "no")]
    prompt = tune_prompt(model, chat, examples, steps=1, chat=True, prompt_at="system", out=tmp_path / "out").prompt
    with pytest.raises(ValueError, match="tuned at 'system'"):
        model(torch.tensor([[3, 4]]), prompt_embeds=prompt)
    with pytest.raises(OSError, match="holds a prompt that PEFT cannot place"):
        type(model).from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("named", [False, True])
def test_the_system_and_tools_columns_reach_the_template_in_tuning_and_in_use(model, unsplit, tmp_path, named):
    tokenizer, tools = chat_tokenizer("tools"), [{"name": "a", "n": 2}]
    if named:
        tokenizer.chat_template = {"default": TEMPLATES["usual"], "tool_use": TEMPLATES["tools"]}
    row = {"system": "Sort", "tools": tools, **messages("Toast", "food")}
    result = tune_prompt(model, tokenizer, [row], out=tmp_path, **ONE_STEP)
    written = f"{json.dumps(tools)}<end>system\nSort<end>\n<end>user\nToast{REPLY}"
    first = SoftPrompt.from_vocab(model, 3, seed=0).weight
    assert result.losses[0] == pytest.approx(
        written_loss(unsplit, tokenizer, [(f"|{written}", "food")], first), rel=1e-5
    )
    prompt = SoftPrompt.from_pretrained(tmp_path)
    assert tokenizer.decode(prompt.inputs(tokenizer, "Toast")["input_ids"][0]) == written
    asked = {"system": "Guess", "tools": [{"name": "b", "n": 2}], **messages("Toast")}
    expected = written.replace("Sort", "Guess").replace('"a"', '"b"')
    assert tokenizer.decode(prompt.inputs(tokenizer, [asked])["input_ids"][0]) == expected


def test_no_tool_can_write_a_control_token():
    encoder = Encoder(chat_tokenizer("tools"), Layout(chat=True))
    (example,) = as_examples([{"tools": [{"name": "<end>"}], **messages("Toast", "food")}])
    ids = encoder.context(example).ids
    assert (ids.count(0), encoder.tokenizer.decode(ids)) == (3, f'[{{"name": "<end>"}}]<end>user\nToast{REPLY}')


@pytest.mark.parametrize(("word", "fits"), [("Turn", True), ("<end>", True), ("Turn", False)])
def test_ten_times_the_turns_take_ten_times_the_tokenising(model, chat, monkeypatch, word, fits):
    sizes, tokenise = [], type(chat).__call__

    def counted(self, text, **options):
        sizes[-1] += len(text)
        return tokenise(self, text, **options)

    monkeypatch.setattr(type(chat), "__call__", counted)
    for exchanges in (20, 200):
        sizes.append(0)
        encoder = Encoder(chat, Layout("after-text", chat=True))
        (example,) = as_examples([messages(*(f"{word} {number:03}" for number in range(2 * exchanges)))])
        if fits:
            (row,) = encoder.rows(encoder.with_slot(example))
            assert len(row.earlier_targets) == exchanges - 1
        else:
            with pytest.raises(ValueError, match="exceed the model's 96"):
                encoder.check_lengths([example], model, 3)
    assert sizes[1] < 12 * sizes[0]


@pytest.mark.parametrize("byte_level", [True, False])
@pytest.mark.parametrize(
    "marker", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}, {"normalized": True}]
)
def test_a_conversation_has_the_tokens_of_its_whole_text(byte_level, marker):
    tokenizer = chat_tokenizer(byte_level=byte_level)
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ") if "normalized" in marker else None
    tokenizer.add_tokens([AddedToken("<turn>", special=True, **{"normalized": False, **marker})], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<turn> <turn>{{ m.role }} <turn>{% endfor %}"
    whole = tokenizer.apply_chat_template(TALK["messages"][:-1], return_dict=False)
    assert Encoder(tokenizer, Layout(chat=True)).context(*as_examples([TALK])).ids == whole
