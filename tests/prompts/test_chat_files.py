"""Conversations and other records in the forms that data sets have, and Parquet."""

import csv
import json
import sys
from datetime import date
from functools import partial

import numpy as np
import pytest

from shardpipe import read_examples
from shardpipe.prompts.data import parquet_files
from shardpipe.prompts.data.examples import as_examples, digest, label_counts, replies
from tests.prompts.chats import TOOLS, messages

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

TALK = messages("Toast", "food", "She sang", "music", system="Sort")
USER, REPLY = messages("Toast", "food")["messages"]


@pytest.fixture
def read(tmp_path):
    def read(name, rows, **options):
        path = tmp_path / name
        if path.suffix == ".parquet":
            pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, row_group_size=2)
        else:
            path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
        return read_examples(path, **options)

    return read


@pytest.fixture(params=["a.jsonl", "a.parquet", "Python"])
def records(request, read):
    return as_examples if request.param == "Python" else partial(read, request.param)


def contents(example):
    return [turn.content for turn in example.turns] + [example.target]


def in_parts(turn):
    return {**turn, "content": [{"type": "text", "text": part} for part in (turn["content"][:2], turn["content"][2:])]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        TALK,
        {"id": 7, "text": "as a template wrote it", "Messages": TALK["messages"]},
        {"messages": [in_parts(turn) for turn in TALK["messages"]]},
        {"messages": [{**turn, "role": turn["role"].title(), "tool_calls": None} for turn in TALK["messages"]]},
    ],
)
def test_a_conversation_reads_the_same_in_every_form(read, name, row):
    examples = read(name, [row] * 3)
    assert digest(examples) == digest(as_examples([TALK, TALK["messages"], {"messages": np.array(TALK["messages"])}]))
    assert (examples[0].text, contents(examples[0])) == ("She sang", ["Sort", "Toast", "food", "She sang", "music"])
    assert label_counts(examples) == {"food": 3, "music": 3}


def test_json_inside_parquet_reads_as_the_json_lines_that_datasets_made_it_from(read):
    def in_json(values):
        return pa.array(map(json.dumps, values), pa.json_())

    turns = TALK["messages"]
    roles = pa.array([turn["role"] for turn in turns])
    mixed = in_json([in_parts(turns[0])["content"], *(turn["content"] for turn in turns[1:])])
    for stored in (in_json(turns), pa.StructArray.from_arrays([roles, mixed], ["role", "content"])):
        table = pa.table({"chat": pa.ListArray.from_arrays([0, len(turns)], stored)})
        assert contents(*read("a.parquet", table, text_column="chat")) == [turn["content"] for turn in turns]
    table = pa.table({"text": ["a", "b"], "target": in_json(["food", 2.5])})
    assert [each.target for each in read("a.parquet", table)] == ["food", "2.5"]
    with pytest.raises(ValueError, match=r"a\.parquet, row 1: not valid JSON"):
        read("a.parquet", pa.table({"text": ["a"], "target": pa.array(["{"], pa.json_())}))


def test_an_earlier_turn_changes_the_digest():
    assert digest(as_examples([TALK])) != digest(as_examples([messages("Toast", "food", "She sang", "music")]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_flags_of_a_table_apply_to_each_turn(read, name):
    row = {"chat": messages("Toast", "0", "She sang", "1", system="Sort")["messages"], "by": "Ann"}
    (example,) = read(name, [row], text_column="chat", template="{by}: {text}", labels={0: "food", 1: "music"})
    assert contents(example) == ["Sort", "Ann: Toast", "food", "Ann: She sang", "music"]
    for reply in ("food", [REPLY]):
        (example,) = read(
            name, [{"prompt": [USER], "completion": reply}], text_column="prompt", target_column="completion"
        )
        assert contents(example) == ["Toast", "food"]
    with pytest.raises(ValueError, match=r"put \{text\} in --template"):
        read(name, [{**TALK, "by": "Ann"}], template="{by}")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_target_column_answers_the_last_turn_and_is_the_only_target(read, name):
    shots = TALK["messages"][:-1]
    rows = [{"messages": shots, "target": "music"}]
    for examples in (
        read(name, rows),
        as_examples(rows),
        as_examples([{"messages": shots, "target": TALK["messages"][-1:]}]),
        read(name, [{"text": shots, "target": "music"}]),
        read(name, [{"messages": shots, "completion": TALK["messages"][-1:]}], target_column="completion"),
    ):
        assert [contents(each) for each in replies(examples)] == [["Sort", "Toast", "food", "She sang", "music"]]
    complete = [{**TALK, "target": "ignored"}, {**TALK, "target": None}]
    assert digest(read(name, complete)) == digest(as_examples(complete)) == digest(as_examples([TALK, TALK]))
    with pytest.raises(ValueError, match="1: the conversation ends with a reply already"):
        read(name, [{**TALK, "label": 1}], target_column="label")


@pytest.mark.parametrize("target", [None, float("nan"), {"a": 1}])
def test_an_unreadable_target_is_not_passed_over_for_an_earlier_reply(target):
    with pytest.raises(ValueError, match=r"example 1: 'target' is .*: it must be a string"):
        as_examples([{"messages": [USER, REPLY, USER], "target": target}])


def test_a_text_and_a_target_are_read_even_beside_messages(read):
    assert contents(*read("a.jsonl", [{"text": "a", "target": "b", **TALK}])) == ["b"]


SHARE_GPT = [{"from": "human", "value": "Toast"}, {"from": "gpt", "value": "food"}]
ALPACA = {"instruction": "Sort", "input": "Toast", "output": "food"}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Sort", "messages": [USER, REPLY]},
        {"system": "Sort", **messages("Toast", "food", system="Sort")},
        {"system": None, "tools": None, "label": True, "weight": 1.0, **messages("Toast", "food", system="Sort")},
        {"conversations": [{"from": "system", "value": "Sort"}, *SHARE_GPT]},
        {"conversations": SHARE_GPT, "system": "Sort", "tools": "[]", "mask": "User"},
        {
            "system": "Sort",
            "conversation": [{**t, "content": [{"type": "text", "value": t["content"]}]} for t in (USER, REPLY)],
        },
        {"system": "Sort", "instruction": "Toast", "input": "", "output": "food"},
        {"system_prompt": "Sort", "text": "Toast", "target": "food"},
        {"system": "Sort", "prompt": [USER], "completion": [REPLY]},
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_form_of_chat_data_gives_the_same_turns(records, row):
    assert digest(records([row])) == digest(as_examples([messages("Toast", "food", system="Sort")]))


def test_a_system_column_that_contradicts_the_turns_is_refused(records):
    with pytest.raises(ValueError, match="1: the column 'system' differs from the system turn"):
        records([{"system": "Guess", **TALK}])


@pytest.mark.parametrize("written", [list, json.dumps])
def test_tools_keep_their_types_and_only_their_own_keys(records, written):
    other = [{"type": "function", "function": {"name": "wait", "parameters": {"properties": {"s": {"minimum": 1}}}}}]
    examples = records([{**TALK, "tools": written(tools)} for tools in (TOOLS, other)])
    assert [json.loads(example.tools) for example in examples] == [TOOLS, other]
    assert digest(examples[:1]) != digest(examples[1:])


def test_an_instruction_is_read_with_its_input(records):
    rows = [{**ALPACA, "text": "all of it"}, {**ALPACA, "input": "", "text": "all"}, {**ALPACA, "input": None}]
    assert [each[:2] for each in records(rows)] == [("Sort\n\nToast", "food"), ("Sort", "food"), ("Sort", "food")]
    assert records([{"instruction": "Sort", "context": "Toast", "response": "food"}])[0].text == "Sort\n\nToast"
    (example,) = records([{**ALPACA, "history": [["She sang", "music"]]}])
    assert [contents(each)[-2:] for each in replies([example])] == [["She sang", "music"], ["Sort\n\nToast", "food"]]


def test_an_instruction_s_input_is_written_once_whatever_the_flags(read, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ALPACA, ALPACA.values()])
    for reader in (partial(read, "a.json", [ALPACA]), partial(read_examples, tmp_path / "a.csv")):
        assert reader()[0].text == "Sort\n\nToast"
        assert reader(text_column="instruction", target_column="output")[0].text == "Sort\n\nToast"
        assert reader(template="{input}: {text}")[0].text == reader(template="{input}: {instruction}")[0].text
        assert reader(template="{input}: {text}")[0].text == "Toast: Sort"


@pytest.mark.parametrize("form", [TALK, ALPACA, {"prompt": "a", "completion": "b"}, {"text": "a", "target": "b"}])
@pytest.mark.parametrize(
    "said",
    [
        {"label": False},
        {"kto_tag": False},
        {"weight": 0},
        {"sample_weight": 0.5},
        {"train": False},
        {"labels": [True, False]},
        {"completion_mask": [0, 1]},
        {"loss_mask": [0, 1]},
        {"rejected": "c"},
        {"non_preferred_output": [REPLY]},
    ],
    ids=lambda said: next(iter(said)),
)
def test_a_row_that_says_what_not_to_learn_is_refused(records, form, said):
    with pytest.raises(ValueError, match=f"1: the column '{next(iter(said))}'"):
        records([form | said])


@pytest.mark.parametrize(
    "said", [{"label": 0}, {"mask": "Assistant"}, {"images": ["a.png"]}, {"chat_template_kwargs": {"think": False}}]
)
def test_what_else_would_change_a_conversation_is_refused(records, said):
    with pytest.raises(ValueError, match=f"1: the column '{next(iter(said))}'"):
        records([TALK | said])


def test_a_column_that_the_flags_name_is_data(read, tmp_path):
    assert read("a.jsonl", [{"text": "a", "label": False}], target_column="label")[0].target == "false"
    assert read("a.jsonl", [{"text": "a", "target": "no", "label": 0}])[0].target == "no"
    (example,) = read("a.jsonl", [{"text": "a", "target": "b", "system": "Linux"}], template="{system}: {text}")
    assert (example.text, example.turns) == ("Linux: a", ())
    liked = {"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "rejected": {"from": "gpt", "value": "music"}}
    assert contents(*read("a.jsonl", [liked], target_column="chosen")) == ["Toast", "food"]
    (tmp_path / "a.csv").write_text("prompt,completion,label\na,b,TRUE\nc,d,FALSE\n")
    with pytest.raises(ValueError, match="line 3: the column 'label'"):
        read_examples(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [
        *((key, 0.0, 1.0) for key in ("weight", "loss_weight", "loss_mask")),
        *((key, False, True) for key in ("train", "training", "loss", "label")),
        ("masked", True, False),
    ],
)
def test_a_turn_says_whether_it_is_learned(records, key, no, yes):
    def marked(*marks):
        return [{"messages": [{**turn, key: mark} for turn, mark in zip([USER, REPLY] * 2, marks, strict=True)]}]

    assert len(list(replies(records(marked(no, no, no, yes))))) == 1
    assert len(list(replies(records(marked(no, yes, None, None))))) == 2
    with pytest.raises(ValueError, match=f"turn 3 has '{key}' .* only a reply"):
        records(marked(no, yes, yes, yes))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [USER, {**REPLY, "train_detail": [{"train": False}]}]}, "turn 2 has 'train_detail'"),
        ({"messages": [USER, {**REPLY, "weight": 1, "train": False}]}, "turn 2 .* disagree"),
        ({"messages": [USER, {**REPLY, "content": [{"text": "a", "train": False}]}]}, "turn 2 .* part .* 'train'"),
        ({"messages": [{**REPLY, "weight": 1}, USER, REPLY]}, "turn 1 has 'weight' .* only a reply"),
        ({"messages": [USER, {**REPLY, "weight": 1}, USER], "target": "a"}, "turn 2 has 'weight' .* target column"),
    ],
)
def test_a_mark_that_cannot_be_obeyed_is_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        as_examples([row])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_field_may_be_nested(read, name):
    question = {"stem": "Toast?", "choices": [{"text": "food"}, {"text": "music"}]}
    rows = [{"question": question, "answer": {"key": 1}, "input": {"messages": [USER, REPLY]}}]
    template = "{question.stem} {question.choices.0.text}, {question.choices[1].text}"
    assert read(name, rows, template=template, target_column="answer.key")[0][:2] == ("Toast? food, music", "1")
    assert contents(*read(name, rows, text_column="input.messages")) == ["Toast", "food"]
    for field in ("question.steam", "question.choices.2", "question.stem.upper"):
        with pytest.raises(ValueError, match=f"1: there is no '{field}'"):
            read(name, rows, template=f"{{{field}}}", target_column="answer.key")


def test_a_conversation_has_a_limit_of_replies():
    assert as_examples([messages(*["a", "b"] * 500)])
    with pytest.raises(ValueError, match=r"example 1: .* 501 replies .* limit of 500"):
        as_examples([messages(*["a", "b"] * 501)])


def test_bare_lists_of_turns_are_told_to_become_messages(read):
    with pytest.raises(ValueError, match=r'line 1: the row is one turn: write each conversation as \{"messages"'):
        read("a.jsonl", [[USER, REPLY]] * 2)


def test_turns_after_the_last_reply_are_warned_of_once(read):
    with pytest.warns(UserWarning, match=r"a\.jsonl, line 2: nothing is learned from the turns after") as caught:
        examples = read("a.jsonl", [TALK, *[messages("Toast", "food", "Thanks")] * 2])
    assert (len(caught), contents(examples[-1])) == (1, ["Toast", "food"])


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([USER, {"role": "bot", "content": "a"}], "turn 2 has the unknown role 'bot'"),
        ([USER], "the conversation has no assistant turn"),
        ([], "the conversation has no assistant turn"),
        ([REPLY, USER], "no assistant turn follows a user's"),
        (None, "the conversation is null"),
        ([USER, {"role": "assistant", "content": None}], "the content of turn 2 is null"),
        ([{"role": "user", "content": " "}, REPLY], "the content of turn 1 is empty"),
    ],
)
def test_a_faulty_conversation_is_named_by_its_place(read, turns, cause):
    rows = [TALK, TALK, {"messages": turns}]
    for name, place in (("a.jsonl", "line"), ("a.parquet", "row")):
        with pytest.raises(ValueError, match=f"{name}, {place} 3: {cause}"):
            read(name, rows)
    with pytest.raises(ValueError, match=f"example 3: {cause}"):
        as_examples(rows)


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        (json.dumps([USER, REPLY]), "the conversation is a string"),
        ([{"speaker": "human", "value": "a"}], "turn 1 is an object with no role"),
        ([{"role": "user", "content": [{"type": "image"}]}, REPLY], "turn 1 has the part 'image'"),
        ([USER, {**REPLY, "content": [{"type": "text", "words": "a"}]}], "turn 2 has a text part .*'words'"),
        ([USER, {"from": "function_call", "value": "{}"}], "turn 2 has the unknown role 'function_call'"),
        ([USER, {**REPLY, "tool_calls": [{"id": "1"}]}], "turn 2 has 'tool_calls'"),
        ([USER, {**REPLY, "weight": 0.5}], "turn 2 has the weight '0.5'"),
        ([USER, {"role": "assistant", "content": "\ud83d"}], "the content of turn 2 holds half of a character"),
    ],
)
def test_no_part_of_a_turn_is_dropped(read, turns, cause):
    with pytest.raises(ValueError, match=f"line 1: {cause}"):
        read("a.jsonl", [{"messages": turns}])


def test_a_table_with_messages_is_told_which_formats_hold_them(tmp_path):
    (tmp_path / "a.csv").write_text("id,messages\n1,[]\n")
    with pytest.raises(ValueError, match="use JSON Lines or Parquet"):
        read_examples(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("column", "targets"),
    [
        (pa.array([1, 0, 2**62]), ["1", "0", str(2**62)]),
        (pa.array([1.0, 0.0, 1.0]), ["1", "0", "1"]),
        (pa.array([0.1, 2.5, 3], pa.float32()), ["0.1", "2.5", "3"]),
        (pa.array([True, False, True]), ["true", "false", "true"]),
        (pa.array(["NA", "3.0", "NA"]).dictionary_encode(), ["NA", "3.0", "NA"]),
        (pa.array(["é".encode()] * 3), ["é"] * 3),
        (pa.array([date(2024, 2, 1)] * 3), ["2024-02-01"] * 3),
    ],
)
def test_parquet_s_types_read_as_they_are_written(read, column, targets):
    table = pa.table({"Target": column, "image": [b"\xff"] * 3, "text": pa.array(list("abc"), pa.large_string())})
    assert [each[:2] for each in read("a.parquet", table)] == list(zip("abc", targets, strict=True))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"text": "a", "target": 1.0}, {"text": "b", "target": float("nan")}], ", row 2: 'target' is NaN"),
        ([{"text": "a", "target": 1}, {"text": None, "target": 1}], ", row 2: 'text' is null"),
        ([{"text": ["a"], "target": 1}], ", row 1: 'text' is a list"),
        ([{"sentence": "a", "target": 1}], ": no column 'text' among 'sentence', 'target'"),
        (pa.table({"text": [], "target": []}), ": the file has no examples"),
        ([{"text": "a" * 600, "target": 1}] * 2, ": unpacked, the columns are over the limit"),
    ],
)
def test_a_fault_in_parquet_is_named(read, monkeypatch, rows, cause):
    monkeypatch.setattr(parquet_files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ValueError, match=f"a.parquet{cause}"):
        read("a.parquet", rows)


def test_a_cut_file_and_a_missing_extra_are_named(read, tmp_path, monkeypatch):
    read("a.parquet", [TALK])
    path = tmp_path / "a.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"a\.parquet: not readable as Parquet"):
        read_examples(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"shardpipe\[parquet\]"):
        read_examples(path)


@pytest.mark.parametrize("history", ["history", "Chat history"])
@pytest.mark.parametrize("pair", [("prompt", "completion"), ("query", "response"), ("text", "target")])
def test_a_history_comes_before_any_pair(read, pair, history):
    row = {pair[0]: "She sang", pair[1]: "music", history: [["Toast", "food"]]}
    (example,) = read("a.jsonl", [row], text_column=pair[0], target_column=pair[1])
    assert contents(example) == ["Toast", "food", "She sang", "music"]


def test_a_history_that_has_no_place_is_refused(read):
    history = {"history": [["Toast", "food"]]}
    for row, template in ((TALK, "{text}"), ({"a": "b", "target": "c"}, "{a}")):
        with pytest.raises(ValueError, match="line 1: the column 'history'"):
            read("a.jsonl", [row | history], template=template)


def test_an_input_that_the_flags_name_is_read_with_its_instruction(read):
    reader = partial(read, "a.json", text_column="input", target_column="output")
    assert [each.text for each in reader([ALPACA, {**ALPACA, "input": ""}])] == ["Sort\n\nToast", "Sort"]
    assert reader([ALPACA], template="{text}: {instruction}")[0].text == "Toast: Sort"


@pytest.mark.parametrize("key", ["system_message", "systemInstruction", "sys_prompt"])
def test_a_system_column_is_read_by_any_of_its_names(key):
    row = {key: "Sort", "system_fingerprint": "fp_1", "messages": [USER, REPLY]}
    assert contents(*as_examples([row])) == ["Sort", "Toast", "food"]


@pytest.mark.parametrize(
    "said",
    [
        *({key: False} for key in ("training", "loss", "learn", "useForTraining", "is_correct", "enable_thinking")),
        *({key: True} for key in ("masked", "skip", "no_loss")),
        *({key: [0]} for key in ("labels", "label", "weights", "loss-weights")),
        {"step_loss_mask": 0},
        {"train_on": "last"},
        {"label": "bad"},
        {"rejected_conversations": [USER, REPLY]},
    ],
    ids=str,
)
def test_a_row_s_mark_is_refused_however_it_is_spelt(said):
    with pytest.raises(ValueError, match=f"1: the column '{next(iter(said))}'"):
        as_examples([TALK | said])


def test_marks_that_change_nothing_and_plain_metadata_pass():
    row = {"training": True, "masked": False, "weights": [1, 1.0], "id": 0, "score": 0.5, "constraint": False}
    turns = [{**turn, "id": 0, "turn_index": 1, "toxic": False, "language": "en"} for turn in TALK["messages"]]
    assert digest(as_examples([{"messages": turns, **row}])) == digest(as_examples([TALK]))


@pytest.mark.parametrize("said", [{"Weight": 0}, {"trainable": False}, {"step_loss_mask": 0}, {"ignore": True}])
def test_a_turn_s_mark_is_obeyed_however_it_is_spelt(said):
    examples = as_examples([[USER, REPLY | said, USER, {**REPLY, "content": "music"}]])
    assert [each.target for each in replies(examples)] == ["music"]


@pytest.mark.parametrize("said", [{"active": False}, {"importance": 0.5}, {"mask_loss": True}, {"train_on": "eos"}])
def test_a_turn_s_key_that_may_be_a_mark_is_refused(read, said):
    with pytest.raises(ValueError, match=f"turn 2 has '{next(iter(said))}'"):
        read("a.jsonl", [{"messages": [USER, REPLY | said]}])
