"""Examples, each a text and its target or a conversation: from a file, from Python values, or built in."""

import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from shardpipe.prompts.data import rows
from shardpipe.prompts.data.conversations import USER, Turn
from shardpipe.prompts.data.example_maker import WHOLE_NUMBER, Example, ExampleMaker, WidenedExample, label_key, widened
from shardpipe.prompts.data.json_files import json_rows
from shardpipe.prompts.data.parquet_files import parquet_rows
from shardpipe.prompts.data.records import AnyRow, ChatRow, Choice, Columns
from shardpipe.prompts.data.rows import MAX_FILE_BYTES, DataError, Number, fold, is_list, shorten
from shardpipe.prompts.data.table_files import Table, table_rows
from shardpipe.prompts.data.template import PLAIN, Template

MAX_LABELS = 20

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_TOTALS = ("total", "totals", "grand total", "sum")


Messages = Sequence[Mapping[str, object]]
Examples = Iterable[Example | tuple[str, str] | Mapping[str, object] | Messages] | str | os.PathLike[str]  # Or a file.


def read_examples(
    path: str | os.PathLike[str],
    *,
    text_column: str = "text",
    target_column: str = "target",
    template: str = "{text}",
    labels: Mapping[str, str] | Mapping[int, str] | Mapping[float, str] | None = None,
    no_header: bool = False,
    header_line: int | None = None,
    delimiter: str | None = None,
    quotes: bool | None = None,
    encoding: str = "utf-8-sig",
) -> list[Example]:
    """Read a data file. A fault in it raises a `ValueError` that names the file, line and cause.

    Args:
        path: JSON Lines, a JSON array, Parquet, CSV or TSV. In the first three, a row may hold a conversation.
        text_column, target_column: The columns' names. In a table without a header, their numbers from 1.
        template: Builds the text. `{text}` is the text column or each user's turn, `{name}` any other column,
            and `{name.key}` a value nested in one.
        labels: A word for each label, such as {0: "negative", 1: "positive"}. A label that it lacks is an error.
        no_header: The table's first row is an example.
        header_line: The line of the table's header. Those above are skipped.
        delimiter: The character between cells. By default a tab, comma, semicolon or |.
        quotes: Whether quotes enclose values, or are plain text. By default they enclose values in a .csv file
            with commas or semicolons. Any other table in which they could be either is refused.
        encoding: The file's encoding.
    """
    path, form = Path(path), Template(template)
    words = {label_key(str(label)): word for label, word in (labels or {}).items()}
    if len(words) < len(labels or {}):
        raise ValueError(f"--labels has two labels that differ only in case or decimal zeros: {list(labels or {})}.")
    is_table = path.suffix.lower() in _TABLE_SUFFIXES
    columns = Columns(form.fields, str(text_column), str(target_column), is_table)
    _check_options(no_header, header_line, delimiter, encoding)
    _check_file(path)
    found: Iterator[AnyRow]
    if is_table:
        table = Table(path, encoding, delimiter or "", quotes, header_line, no_header)
        found = table_rows(table, columns, is_label=lambda cell: label_key(cell) in words)
    elif path.suffix.lower() in _JSON_SUFFIXES:
        found = json_rows(path, columns, encoding)
    else:
        found = parquet_rows(path, columns)
    try:
        examples = list(map(ExampleMaker(str(path), form, words, is_table).example, found))
    except UnicodeError:
        raise _encoding_error(path, encoding) from None
    if not examples:
        raise DataError(path, None, "the file has no examples.")
    if is_table:
        _refuse_total_row(path, examples, form)
    spelt = _without_decimal_zeros(examples)
    if spelt is not examples:
        dotted = next(example for example in examples if "." in example.target)
        cause = f"every target is a whole number, so {dotted.target} is read as {label_key(dotted.target)}"
        warnings.warn(f"{dotted.place}: {cause}. To keep the zeros, use --labels or JSON strings.", stacklevel=2)
    if WidenedExample not in map(type, examples):
        return spelt
    return list(map(widened, spelt, _without_decimal_zeros(as_first_read(examples))))


def builtin_task() -> tuple[list[Example], list[Example]]:
    """Model-written, model-labelled sentences to sort into four topics: the training and the held-out part."""
    folder = Path(__file__).parent / "builtin"
    return read_examples(folder / "train.jsonl"), read_examples(folder / "held_out.jsonl")


def as_examples(items: Examples) -> list[Example]:
    """Accept `Example`s, `(text, target)` pairs, mappings like the rows of a data file, or lists of turns."""
    if isinstance(items, str | os.PathLike):
        return read_examples(items)
    maker = ExampleMaker("", Template(PLAIN), {}, is_table=False)
    examples = [
        item if isinstance(item, Example) else maker.example(_as_row(item, n)) for n, item in enumerate(items, 1)
    ]
    if not examples:
        raise ValueError("there are no examples: give at least one (text, target) pair.")
    return examples


def questions(items: str | Iterable[str | Messages | Mapping[str, object]], template: str) -> list[Example]:
    """Texts or conversations for the model to answer, as examples without a target."""
    if isinstance(items, Mapping):
        raise ValueError("the texts are a mapping: give a list of texts or of conversations.")
    form = Template(template)
    fill = form.around if len(set(form.fields)) == 1 else str
    asked = []
    for number, item in enumerate([items] if isinstance(items, str) else items, 1):
        row = _as_row([{"role": USER, "content": item}] if isinstance(item, str) else item, number)
        try:
            if not (isinstance(row, ChatRow) and (turns := row.turns()) and turns[-1].role == USER):
                raise ValueError("the conversation must end with a user's turn.")
        except ValueError as error:
            raise ValueError(f"example {number}: {error}") from None
        turns = [Turn(role, fill(content) if role == USER else content) for role, content, _ in turns]
        kept = () if isinstance(item, str) else tuple(turns)
        asked.append(Example(turns[-1].content, "", line=number, turns=kept, tools=row.tools))
    if not asked:
        raise ValueError("there are no texts: give at least one.")
    return asked


def replies(examples: Iterable[Example]) -> Iterator[Example]:
    """An example for each reply that is learned, in which the turns before it are only read."""
    for example in examples:
        if not any(turn.learned for turn in example.turns):
            yield example
            continue
        text, read = "", tuple(turn._replace(learned=False) for turn in example.turns)
        for at, turn in enumerate(example.turns):
            text = turn.content if turn.role == USER else text
            if turn.learned:
                yield example._replace(text=text, target=turn.content, turns=read[:at])
        yield example._replace(turns=read)


def label_counts(examples: Sequence[Example]) -> dict[str, int] | None:
    """How often each target occurs, if they are a small set of labels rather than each example's own answer."""
    counts = Counter(example.target for example in examples)
    counts.update(turn.content for example in examples for turn in example.turns if turn.learned)
    return dict(sorted(counts.items())) if 2 <= len(counts) <= MAX_LABELS and len(counts) < counts.total() else None


def spelt_alike(held_out: list[Example], examples: list[Example]) -> list[Example]:
    """Whole numbers as the training examples have them: each file alone may have kept or lost its decimal zeros."""
    targets = {example.target for example in examples} if held_out else set()
    spelt = {label_key(target): target for target in sorted(targets) if WHOLE_NUMBER.fullmatch(target)}
    return [
        each._replace(target=spelt.get(label_key(each.target), each.target))
        if isinstance(each.target, Number) and each.target not in targets
        else each
        for each in held_out
    ]


def as_first_read(examples: list[Example]) -> list[Example]:
    """As the first two releases read them: see `first_reading.py`."""
    return [(each.as_first_read or each) if isinstance(each, WidenedExample) else each for each in examples]


def digest(examples: Sequence[Example]) -> str:
    """Names the examples and their order, whichever file or format they came from."""
    hashed = hashlib.sha256()
    for example in examples:
        hashed.update(f"{example.text}\0{example.target}\0".encode())
        for turn in example.turns:
            hashed.update(f"\1{turn.role}\0{turn.content}\0{turn.learned}".encode())
        if example.tools:
            hashed.update(f"\2{example.tools}".encode())
    return f"{len(examples):,} examples ({hashed.hexdigest()[:12]})"


def _check_options(no_header: bool, header_line: int | None, delimiter: str | None, encoding: str) -> None:
    if header_line is not None and (no_header or not isinstance(header_line, int) or header_line < 1):
        raise ValueError(f"--header-line {header_line!r}: give a line's number from 1, and no --no-header beside it.")
    if delimiter and set(delimiter) & set('"\r\n'):
        raise ValueError(f"--delimiter {delimiter!r} cannot separate columns: give one character such as ';'.")
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is not a text encoding: try utf-8, cp1252 or utf-16.") from None


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise DataError(path, None, "not a file: name one data file." if path.exists() else "no such file.")
    if path.suffix.lower() in rows.PARQUET_SUFFIXES:  # Its limit is on the columns that are read.
        return
    if path.suffix.lower() not in _JSON_SUFFIXES + _TABLE_SUFFIXES:
        raise DataError(path, None, "unknown format: save the data as .jsonl, .json, .parquet, .csv or .tsv.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(path, None, f"the file is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB: take a sample.")


def _as_row(item: object, number: int) -> AnyRow:
    match item:
        case (str(text), target) if isinstance(target, str | int):
            return number, [text, target if isinstance(target, str) else Number(target)]
        case Mapping():
            try:
                choice = _choice(tuple(map(str, item)))
            except DataError as error:
                raise DataError(None, number, error.args[-1]) from None
            values = list(item.values())
            return choice.row(number, [values[position] for position in choice.positions])
    if is_list(item) and (turns := list(item)) and isinstance(turns[0], Mapping):
        return ChatRow(number, turns, [None])
    forms = "two strings, as (text, target) or by those keys, or a conversation as `messages`"
    raise ValueError(f"example {number} is {shorten(str(item))}: give {forms}.")


@lru_cache(maxsize=16)  # a million records have few sets of keys
def _choice(keys: tuple[str, ...]) -> Choice:
    return Columns().choose(None, None, keys)


def _without_decimal_zeros(examples: list[Example]) -> list[Example]:
    """A column of whole numbers that passed through a data frame has `1.0` for `1`."""
    if not (any("." in each.target for each in examples) and all(isinstance(each.target, Number) for each in examples)):
        return examples
    return [example._replace(target=Number(label_key(example.target))) for example in examples]


def _refuse_total_row(path: Path, examples: list[Example], template: Template) -> None:
    last = examples[-1]
    if len(template.fields) == 1 and WHOLE_NUMBER.fullmatch(last.target):
        is_total = any(fold(last.text) == fold(template.fill([word])) for word in _TOTALS)
        if is_total and all(example.target != last.target for example in examples[:-1]):
            raise DataError(path, last.line, "the last row looks like a spreadsheet's total: remove it, or move it up.")


def _encoding_error(path: Path, encoding: str) -> DataError:
    # A streaming decoder's error counts from its last chunk, so only a second look gives the line.
    line = 1
    with path.open(encoding=encoding, errors="replace") as file, suppress(UnicodeError):  # UTF-16 without its mark
        while chunk := file.read(2**20):
            good, bad, _ = chunk.partition("\ufffd")
            line += good.count("\n")
            if bad:
                break
    remedy = "Save it as UTF-8, or pass --encoding (such as cp1252 or utf-16)."
    return DataError(path, line, f"not {encoding.removesuffix('-sig')} text. {remedy}")
