import csv
import io
import json
import subprocess
import sys

import pytest

from shardpipe import read_examples
from shardpipe.prompts.data import examples as examples_module
from shardpipe.prompts.data.examples import as_examples, builtin_task, digest, label_counts, spelt_alike
from shardpipe.prompts.data.rows import MAX_ROW_CHARS

CLEAN = [("Fine, café", "1"), ("NA", "0"), ("null", "1")]
CSV = 'text,target\n"Fine, café",1\nNA,0\nnull,1\n'
RECORDS = [{"text": text, "target": int(target)} for text, target in CLEAN]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [example[:2] for example in read_examples(path, **options)]

    return read


SAME_AS_CLEAN = {
    "clean.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "text;target\nFine, café;1\nNA;0\nnull;1",
    "header-case.CSV": CSV.replace("text,target", " Text , TARGET "),
    "spaces.csv": 'text, target\n "Fine, café", 1 \nNA , 0\nnull, 1\n',
    "blank-rows.csv": "\n" + CSV.replace("NA", ",\n\n  \nNA") + ",,\n",
    "quoted-title.csv": '"Reviews" of the spring\n' + CSV,
    "quoted-title.tsv": '"Reviews" of the spring\ntext\ttarget\nFine, café\t1\nNA\t0\nnull\t1\n',
    "title.csv": '"Reviews, spring",\nsep=,\n\n' + CSV,
    "other-columns.csv": ',target,note,text,\n0,1,x,"Fine, café",\n1,0,,NA,\n2,1,y,null,\n',
    "joined.csv": CSV.replace("NA", "text,target\nNA"),
    "joined-exports.csv": CSV.replace("NA", '\ufeff"Text",TARGET\nNA'),
    "optional-note.csv": 'text,target,note\n"Fine, café",1\nNA,0,odd\nnull,1\n',
    "floats.csv": CSV.replace(",1", ",1.0").replace(",0", ",0.0"),
    "clean.tsv": "text\ttarget\nFine, café\t1\nNA\t0\nnull\t1\n",
    "tabs.csv": "text\ttarget\nFine, café\t1\nNA\t0\nnull\t1\n",
    "no-header.tsv": "Fine, café\t1\nNA\t0\nnull\t1\n",
    "aligned-numbers.csv": 'text,target\n"Fine, café",  1\nNA,            0\nnull,          1\n',
    "no-header.csv": "Fine, café;1\nNA;0\nnull;1\n",
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "key-case.jsonl": JSONL.replace('"text"', '"Text "', 1),
    "leading-space.jsonl": "".join(json.dumps({"target": f" {y}", "text": x}) + "\n" for x, y in CLEAN),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": JSONL,
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
@pytest.mark.filterwarnings("ignore:.*every target is a whole number")
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name):
    assert read(name, SAME_AS_CLEAN[name]) == CLEAN


REFUSED = {
    "shuffled.csv": (
        "a,1\nb,0\ntext,target\nc,1\n",
        "line 1: this row looks like an example, but the header is on line 3",
    ),
    "reordered.csv": (
        "text,target\na,1\ntarget,text\n0,b\n",
        "line 3: a second header has the columns in another order",
    ),
    "shifted.csv": ("text,target,note\na,1,\nb,0,\ngood, but long,0,\n", "line 4: the row has 4 columns, not 3"),
    "no-id.csv": ("id,text,target,score\n1,a,x,3\n2,b,y,1\ngood,x,4\n", "line 4: the row 'good' has 3 of 4 columns"),
    "titled.csv": ("Reviews,\ntext,lable\na,1\n", "line 2: no column 'target' among 'text', 'lable'"),
    "cut.tsv": ('text\ttarget\na\t1\n"b\nc', "line 3: .*--quotes"),
    "wrapped.json": (
        json.dumps({"data": RECORDS * 20_000}),
        "line 1: the row is longer .* save their array on its own",
    ),
    "comma.csv": ("text,target\na,1\nb, c,0\n", "line 3: the row has 3 columns, not 2: quote"),
    "short.csv": ('text,target\n"a\nb",1\nc\n', "line 4: the row 'c' has 1 of 2 columns"),
    "open-quote.csv": ('text,target\na,1\n"b,0\nc,1\n', "line 3: a quoted value is not closed"),
    "no-target.csv": ("text,target\na,\n", "line 2: the target is empty"),
    "no-text.csv": ("text,target\n ,1\n", "line 2: the text is empty"),
    "names.csv": ("sentence,label\na,1\nb,1\n", "line 1: no column 'text' among 'sentence', 'label'.*--text-column"),
    "twice.csv": ("text,Text,target\na,b,1\n", "line 1: 2 columns are named 'text'"),
    "total.csv": (CSV + "Total,2\n", "line 5: the last row looks like a spreadsheet's total"),
    "header-or-not.tsv": ("Paris\tFrance\nRome\tItaly\n", "line 1: .*--no-header"),
    "pandas.csv": ("0,1\ngood,1\nbad,0\n", "line 1: .*--no-header.*--header-line 1"),
    "from-one.tsv": ("1\t2\ngood\t2\nbad\t1\n", "line 1: .*--no-header.*--header-line 1"),
    "two-cell-title.csv": ('"Reviews","2024"\n' + CSV, "line 1: .*--header-line 2"),
    "tabs-or-commas.csv": ("a\tb,1\nc\tb,1\n", "could separate the columns: pass --delimiter"),
    "ambiguous.csv": ("a, b;1\nc, d;1\n", "both ',' and ';' could separate"),
    "only-header.csv": ("text,target\n", "no examples"),
    "empty.csv": ("", "no examples"),
    "commas.csv": (",\n,\n", "no examples"),
    "cp1252.csv": (("text,target\n" + "a,1\n" * 9000 + "é,1\n").encode("cp1252"), "line 9002: not utf-8.*--encoding"),
    "utf16.jsonl": (JSONL.encode("utf-16"), "line 1: not utf-8"),
    "long.csv": (f"text,target\na,1\n{'x' * (MAX_ROW_CHARS + 1)},1\n", "line 3: the row is longer than the limit"),
    "long.jsonl": (JSONL + json.dumps({"text": "x" * MAX_ROW_CHARS}), "line 4: the row is longer than the limit"),
    "broken.jsonl": (JSONL + '{"text": "a", target: 1}\n', "line 4: not valid JSON at column 15"),
    "cut.json": (json.dumps(RECORDS)[:-1], "line 1: the array has no closing"),
    "two-arrays.json": (json.dumps(RECORDS) * 2, "more follows the array"),
    "null.json": ('[\n{"text": "a", "target": 1},\n{"text": "b", "target": null}]', "line 3: 'target' is null"),
    "nan.jsonl": ('{"text": "b", "target": NaN}', "line 1: 'target' is NaN"),
    "list.jsonl": ('{"text": ["a"], "target": 1}', "line 1: 'text' is a list"),
    "key.jsonl": (JSONL + '{"text": "a"}', "line 4: no column 'target' among 'text'"),
    "key-twice.jsonl": ('{"text": "a", "target": 1, "target": 0}', "line 1: 2 columns are named 'target'"),
    "scalar.jsonl": (JSONL + '"a"', "line 4: expected an object"),
    "surrogate.jsonl": ('{"text": "a\\ud83d", "target": 1}', "line 1: the text holds half of a character"),
    "deeper.json": ("[" * 200_000, "line 1: the row is nested deeper"),
    "book.xlsx": (b"PK\x03\x04", "unknown format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_faulty_file_is_refused_with_its_name_line_and_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_missing_or_huge_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no such file"):
        read_examples(tmp_path / "absent.csv")
    monkeypatch.setattr(examples_module, "MAX_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="over the limit"):
        read("big.csv", CSV)


def test_a_long_row_inside_the_limit_is_whole_and_the_csv_module_is_left_as_it_was(read):
    limit = csv.field_size_limit()
    assert read("a.csv", f"text,target\n{'x' * 900_000},y\n") == [("x" * 900_000, "y")]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("rows", "quoted", "plain"),
    [
        ('"We leave at dawn."\t1\n', ["We leave at dawn."], ['"We leave at dawn."']),
        ('"We leave at dawn."\t1\n"Wow" he said\t0\n', None, ['"We leave at dawn."', '"Wow" he said']),
        ('"so it\t1\nb\t0\nends"\t1\n', ["so it\t1\nb\t0\nends"], ['"so it', "b", 'ends"']),
        ('"over two\tcells"\n', None, ['"over two']),
        ('"say ""hi"""\t1\r\n"two\r\nlines"\t0\r\n', ['say "hi"', "two\nlines"], None),
    ],
)
@pytest.mark.parametrize("start", ["text\ttarget\n", "A fine film.\t1\nA good film.\t1\n"])
def test_a_tsv_whose_quotes_may_be_text_needs_the_flag_that_says_so(read, start, rows, quoted, plain):
    line = start.count("\n") + 1
    with pytest.raises(ValueError, match=f"line {line}: .*--quotes.*--no-quotes"):
        read("a.tsv", start + rows)
    for quotes, texts in ((True, quoted), (False, plain)):
        if texts:
            assert [text for text, _ in read("a.tsv", start + rows, quotes=quotes)][-len(texts) :] == texts


def test_quotes_that_enclose_no_value_of_a_tsv_are_text(read):
    assert read("a.tsv", 'text\ttarget\n"Wow" he said\t5" nail\n') == [('"Wow" he said', '5" nail')]


@pytest.mark.parametrize("header", ["text,spam", "message,spam", "Email text,spam"])
@pytest.mark.parametrize("labels", [None, {"spam": "yes", "ham": "no"}])
def test_a_header_that_is_named_like_a_label_is_no_example(read, header, labels):
    rows = "Win a prize now!,spam\nSee you at noon,ham\nYou have won again,spam\n"
    with pytest.raises(ValueError, match=r"line 1: .*--target-column.*--no-header"):
        read("a.csv", f"{header}\n{rows}", labels=labels)
    assert len(read("a.csv", f"{header}\n{rows}", text_column=header.split(",")[0], target_column="spam")) == 3
    assert len(read("a.csv", rows, labels=labels, no_header=True)) == 3


def test_a_template_and_labels_turn_a_table_into_a_task(read):
    options = {"template": "Review: {text}\nSentiment:", "labels": {0: "negative", 1: " positive"}}
    task = [("Review: {dull}\nSentiment:", "negative"), ("Review: fun\nSentiment:", "positive")]
    assert read("a.tsv", "{dull}\t0\nfun\t1.0\n", **options) == task
    named = {"text_column": "sentence", "target_column": "gold_label"}
    assert read("a.csv", "Gold Label,Sentence\n0,{dull}\n1,fun\n", **named, **options) == task
    assert read("a.csv", "7,0,{dull}\n8,1,fun\n", text_column="3", target_column="2", **options) == task
    with pytest.raises(ValueError, match=r"line 2: the label '2' is not in --labels \(0, 1\)"):
        read("a.tsv", "{dull}\t0\nfun\t2\n", **options)


def test_a_template_takes_any_columns_and_evaluates_nothing(read):
    row = '{"a.b": "x", "q": 2.50, "target": true}'
    assert read("a.jsonl", row, template="{{{a.b}}} {q}") == [("{x} 2.50", "true")]
    for template in ("no field", "{text", "{}", "{text!r}"):
        with pytest.raises(ValueError, match="--template"):
            read("a.jsonl", JSONL, template=template)


def test_options_settle_what_a_file_leaves_open(read):
    assert read("a.tsv", "Paris\tFrance\n", no_header=True) == [("Paris", "France")]
    assert read("a.csv", "a, b;1\nc, d;1\n", delimiter=";") == [("a, b", "1"), ("c, d", "1")]
    assert read("a.csv", CSV.encode("utf-16"), encoding="utf-16") == CLEAN
    with pytest.raises(ValueError, match="as numbers from 1 to 3"):
        read("a.csv", "a,b,c\n", no_header=True)


def test_numbers_that_are_not_all_whole_stay_as_typed(read):
    assert read("a.csv", "text,target\na,007\nb,4.0\nc,4.50\n") == [("a", "007"), ("b", "4.0"), ("c", "4.50")]


def test_python_values_become_examples():
    examples = as_examples([("a", " x"), {"text": "b", "target": 1}, ["c", "    indented"]])
    assert [example[:2] for example in examples] == [("a", "x"), ("b", "1"), ("c", "    indented")]
    assert digest(examples) != digest(examples[::-1])
    for items, message in [([], "no examples"), (["ab"], "example 1 is"), ([("a", "b"), ("a", "")], "example 2: ")]:
        with pytest.raises(ValueError, match=message):
            as_examples(items)


def test_the_builtin_task_is_balanced_and_its_parts_are_apart():
    train, held_out = builtin_task()
    assert label_counts(train) == {"food": 40, "music": 40, "sports": 40, "weather": 40}
    assert label_counts(held_out) == {"food": 15, "music": 15, "sports": 15, "weather": 15}
    assert not {example.text for example in train} & {example.text for example in held_out}


def test_a_cell_with_a_line_break_is_kept_whole_as_in_json(read):
    assert read("code.csv", 'text,target\n"def f():\n","    return 1\n"\n') == [("def f():\n", "    return 1\n")]


def test_a_column_may_be_named_by_a_year(read):
    assert read("years.csv", "text,2023,2024\na,x,y\n", target_column="2024") == [("a", "y")]


def test_labels_that_would_merge_are_refused(read):
    with pytest.raises(ValueError, match="differ only in case"):
        read("clean.csv", CSV, labels={"A": "x", "a": "y"})


def test_held_out_numbers_are_spelt_as_in_training_and_strings_are_not(tmp_path):
    (tmp_path / "a.csv").write_text("text,target\nc,4\nd,3\n")
    training, held_out = as_examples([("a", "4.0"), ("b", "4.5")]), read_examples(tmp_path / "a.csv")
    assert [each.target for each in spelt_alike(held_out, training)] == ["4.0", "3"]
    assert spelt_alike(as_examples([("c", "4")]), training)[0].target == "4"


def test_a_json_string_keeps_its_zeros_and_a_number_loses_them_aloud(read):
    assert read("a.jsonl", '{"text": "a", "target": "3.0"}\n{"text": "Sum", "target": "2"}') == [
        ("a", "3.0"),
        ("Sum", "2"),
    ]
    with pytest.warns(UserWarning, match=r"line 1: .* 3\.0 is read as 3\. .*--labels"):
        assert read("a.jsonl", '{"text": "a", "target": 3.0}') == [("a", "3")]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", "\t,;|")
@pytest.mark.parametrize(
    "cell", ["name\tage\nAnn\t3\nBob", "if a:\n\treturn 1\n", "\treturn 1", "  a,  b", '"a", b;c|d', "text,target\n"]
)
def test_what_the_csv_module_writes_reads_as_written(read, cell, delimiter, quoting):
    rows, file = [("The first.", "x"), (cell, "y"), ("last", "x")], io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("text", "target"), *rows])
    quotes = None if delimiter in ",;" else True
    assert read("a.csv", file.getvalue(), quotes=quotes) == rows
    assert read("a.csv", file.getvalue().partition("\n")[2], quotes=quotes, no_header=True) == rows


def test_a_header_of_numbers_and_a_title_are_settled_by_flags(read):
    rows = [("good", "1"), ("0", "1")]
    assert read("a.csv", "0,1\ngood,1\n0,1\n", text_column="0", target_column="1") == rows
    assert read("a.csv", "0,1\ngood,1\n0,1\n", no_header=True) == [("0", "1"), *rows]
    assert read("a.csv", "1,2\ngood,1\n0,1\n", text_column=1, target_column=2, header_line=1) == rows
    assert read("a.csv", '"Open,title\n' + CSV, header_line=2) == CLEAN
    with pytest.raises(ValueError, match="--header-line 1"):
        read("a.csv", ",0,1\n0,good,1\n1,bad,0\n", text_column="2", target_column="3")
    for wrong in (
        {"header_line": 0},
        {"header_line": 1, "no_header": True},
        {"encoding": "utf-9"},
        {"delimiter": "\n"},
    ):
        with pytest.raises(ValueError, match=r"^--"):
            read("a.csv", CSV, **wrong)


def test_json_of_many_windows_is_whole_and_a_fault_keeps_its_place(read):
    records = [{"text": f"{i} " + "x" * 9000, "target": "y"} for i in range(500)]
    assert read("a.json", json.dumps(records)) == [tuple(record.values()) for record in records]
    broken = "\n" + json.dumps(records)[:-1] + ", oops]"
    with pytest.raises(ValueError, match=f"line 2: not valid JSON at column {broken.index('oops')}:"):
        read("a.json", broken)


@pytest.mark.parametrize(
    ("name", "start", "part"),
    [
        ("a.csv", "text,target\n", "x"),
        ("a.csv", "text,target\n", '"x\n",' + "x" * 999 + ","),
        ("a.jsonl", '{"text": "a", "target": "b"}\n{"text": "', "x"),
        ("a.json", '[{"text": "a", "target": "b"},\n{"text": [', "1,"),
    ],
    ids=["csv", "many-lines", "jsonl", "json"],
)
def test_a_huge_row_meets_the_row_limit_before_it_fills_the_memory(tmp_path, name, start, part):
    (tmp_path / name).write_text(start + part * (120_000_000 // len(part)))
    command = ["sh", "-c", 'ulimit -v 200000; exec "$0" -m shardpipe tune --data "$1"', sys.executable, tmp_path / name]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    (tmp_path / name).unlink()
    assert "line 2: the row is longer than the limit" in stderr


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("delimiter", "\t,")
def test_a_table_keeps_indentation(read, delimiter):
    rows = [("def f(x):", "    return x"), ("    if x:", "        return 1")]
    assert read("a.txt", "\n".join(map(delimiter.join, [("text", "target"), *rows]))) == rows


def test_spaces_that_align_a_table_under_its_header_are_no_indentation(read):
    assert read("a.csv", 'text,   target\nToast,  food\nif a:,  "  b"\n') == [("Toast", "food"), ("if a:", "  b")]


def test_an_example_is_a_plain_named_tuple(tmp_path):
    (tmp_path / "data.csv").write_text("text,target\nRain,wet\n")
    (example,) = read_examples(tmp_path / "data.csv", template="{text}?")
    assert type(example)(*example) == example
    assert example._asdict()["template"] == "{text}?"


@pytest.mark.parametrize(
    "first", ["Text of the message,spam", "Msg.,spam", "What did they write?,spam", "text,1", "Review text,1"]
)
def test_a_first_row_that_may_be_a_header_needs_a_flag(read, first):
    content = f"{first}\nWin a prize now!,{first.split(',')[1]}\n"
    with pytest.raises(ValueError, match=r"line 1: .*--no-header"):
        read("a.csv", content)
    assert len(read("a.csv", content, no_header=True)) == 2


@pytest.mark.parametrize(("name", "delimiter"), [("a.txt", "|"), ("a.csv", "|"), ("a.txt", ";"), ("a.txt", ",")])
def test_only_a_csv_is_taken_to_be_quoted(read, name, delimiter):
    content = 'text,target\n"so it begins,a\nmiddle,b\nand ends",c\n'.replace(",", delimiter)
    with pytest.raises(ValueError, match=r"line 2: .*--quotes.*--no-quotes"):
        read(name, content)
    assert read(name, content, quotes=False) == [('"so it begins', "a"), ("middle", "b"), ('and ends"', "c")]


@pytest.mark.parametrize("quote", ['"', ""])
def test_an_indented_number_among_code_keeps_its_indentation(read, quote):
    targets = ["    -1", "    ...", "    return x"]
    content = "text,target\n" + "".join(f"a,{quote}{target}{quote}\n" for target in targets)
    assert read("a.csv", content) == [("a", target) for target in targets]


@pytest.mark.parametrize("first", ["You have won.", "call this number now to claim your free prize"])
def test_a_first_row_with_a_sentence_is_an_example(read, first):
    assert read("a.csv", f"{first},spam\nWin now,spam\n") == [(first, "spam"), ("Win now", "spam")]
