"""`messages` rows, and Parquet."""

import json
import sys
from datetime import date

import numpy as np
import pytest

from shardpipe import read_examples
from shardpipe.prompts.data import parquet_files
from shardpipe.prompts.data.examples import as_examples, digest, label_counts, replies
from tests.prompts.chats import messages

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


@pytest.mark.parametrize("target", [None, 0.5, REPLY])
def test_an_unreadable_target_is_not_passed_over_for_an_earlier_reply(target):
    with pytest.raises(ValueError, match=r"example 1 has the target .*: give a string"):
        as_examples([{"messages": [USER, REPLY, USER], "target": target}])


def test_a_text_and_a_target_are_read_even_beside_messages(read):
    assert contents(*read("a.jsonl", [{"text": "a", "target": "b", **TALK}])) == ["b"]


@pytest.mark.parametrize(("column", "value"), [("system", "Sort"), ("tools", [{"name": "look_up"}])])
def test_a_part_of_the_conversation_in_a_column_of_its_own_is_warned_of(read, column, value):
    with pytest.warns(UserWarning, match=f"a.jsonl: the model does not see the column '{column}'"):
        read("a.jsonl", [{"messages": [USER, REPLY], column: value}])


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
        ([{"from": "human", "value": "a"}], "turn 1 is an object with no role"),
        ([{"role": "user", "content": [{"type": "image"}]}, REPLY], "turn 1 has the part 'image'"),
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
