"""Examples, each a text and its target: from a file, from Python values, or built in."""

import hashlib
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from shardpipe.prompts.data.json_files import json_rows
from shardpipe.prompts.data.rows import MAX_FILE_BYTES, DataError, Number, Row, fold, shorten
from shardpipe.prompts.data.table_files import Table, table_rows
from shardpipe.prompts.data.template import Template

MAX_LABELS = 20

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")
_TOTALS = ("total", "totals", "grand total", "sum")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Example(NamedTuple):
    """One thing to learn.

    Attributes:
        text: What the model reads.
        target: What it should give next.
        file: The file that it came from, or "".
        line: Its line in that file. Without a file, the example's number.
    """

    text: str
    target: str
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"example {self.line}"


Examples = Iterable[Example | tuple[str, str] | Mapping[str, str]] | str | os.PathLike[str]  # Or a file of them.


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
        path: JSON Lines, a JSON array, CSV or TSV.
        text_column, target_column: The columns' names. In a table without a header, their numbers from 1.
        template: Builds the text. `{text}` is the text column, and `{name}` any other.
        labels: A word for each label, such as {0: "negative", 1: "positive"}. A label that it lacks is an error.
        no_header: The table's first row is an example.
        header_line: The line of the table's header. Those above are skipped.
        delimiter: The character between cells. By default a tab, comma, semicolon or |.
        quotes: Whether quotes enclose values, or are plain text. By default they enclose values, except in a TSV
            that is not validly quoted.
        encoding: The file's encoding.
    """
    path, form = Path(path), Template(template)
    words = {_label_key(str(label)): word for label, word in (labels or {}).items()}
    if len(words) < len(labels or {}):
        raise ValueError(f"--labels has two labels that differ only in case or decimal zeros: {list(labels or {})}.")
    columns = [str(text_column) if field == "text" else field for field in form.fields] + [str(target_column)]
    _check_options(no_header, header_line, delimiter, encoding)
    _check_file(path)
    if is_table := path.suffix.lower() in _TABLE_SUFFIXES:
        table = Table(path, encoding, delimiter or "", quotes, header_line, no_header)
        rows = table_rows(table, columns, is_label=lambda cell: _label_key(cell) in words)
    else:
        rows = json_rows(path, columns, encoding)
    try:
        examples = list(_examples(path, rows, form, words, is_table))
    except UnicodeError:
        raise _encoding_error(path, encoding) from None
    if not examples:
        raise DataError(path, None, "the file has no examples.")
    if is_table:
        _refuse_total_row(path, examples, form)
    return _without_decimal_zeros(examples)


def builtin_task() -> tuple[list[Example], list[Example]]:
    """Model-written, model-labelled sentences to sort into four topics: the training and the held-out part."""
    folder = Path(__file__).parent / "builtin"
    return read_examples(folder / "train.jsonl"), read_examples(folder / "held_out.jsonl")


def as_examples(items: Examples) -> list[Example]:
    """Accept `Example`s, `(text, target)` pairs, or mappings with those two keys."""
    if isinstance(items, str | os.PathLike):
        return read_examples(items)
    examples = [item if isinstance(item, Example) else _as_example(item, n) for n, item in enumerate(items, 1)]
    if not examples:
        raise ValueError("there are no examples: give at least one (text, target) pair.")
    return examples


def label_counts(examples: Sequence[Example]) -> dict[str, int] | None:
    """How often each target occurs, if they are a small set of labels rather than each example's own answer."""
    counts = Counter(example.target for example in examples)
    return dict(sorted(counts.items())) if 2 <= len(counts) <= MAX_LABELS and len(counts) < len(examples) else None


def spelt_alike(held_out: list[Example], examples: list[Example]) -> list[Example]:
    """Whole numbers as the training examples have them: each file alone may have kept or lost its decimal zeros."""
    targets = {example.target for example in examples} if held_out else set()
    spelt = {_label_key(target): target for target in sorted(targets) if _WHOLE_NUMBER.fullmatch(target)}
    return [
        each._replace(target=spelt.get(_label_key(each.target), each.target))
        if isinstance(each.target, Number) and each.target not in targets
        else each
        for each in held_out
    ]


def digest(examples: Sequence[Example]) -> str:
    """Names the examples and their order, whichever file or format they came from."""
    hashed = hashlib.sha256()
    for example in examples:
        hashed.update(f"{example.text}\0{example.target}\0".encode())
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
        raise DataError(path, None, "not a file." if path.exists() else "no such file.")
    if path.suffix.lower() not in _JSON_SUFFIXES + _TABLE_SUFFIXES:
        raise DataError(path, None, "unknown format: save the data as .jsonl, .json, .csv or .tsv.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(path, None, f"the file is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB: take a sample.")


def _examples(
    path: Path, rows: Iterator[Row], template: Template, words: dict[str, str], is_table: bool
) -> Iterator[Example]:
    file = str(path)
    key_of = lru_cache(maxsize=1024)(_label_key)  # a million rows have few labels
    for line, (*values, target) in rows:
        if words and target.strip():
            if (word := words.get(key_of(target))) is None:
                raise DataError(path, line, f"the label {shorten(target)} is not in --labels ({', '.join(words)}).")
            target = word
        if cause := _fault("".join(values), target):
            raise DataError(path, line, cause)
        is_number = not words and (is_table or isinstance(target, Number)) and _WHOLE_NUMBER.fullmatch(target)
        yield Example(template.fill(values), Number(target) if is_number else _trim(target), file, line)


def _as_example(item: object, number: int) -> Example:
    match item:
        case {"text": str(text), "target": target} | (str(text), target) if isinstance(target, str | int):
            if cause := _fault(text, str(target)):
                raise ValueError(f"example {number}: {cause}")
            return Example(text, _trim(target) if isinstance(target, str) else Number(target), line=number)
    raise ValueError(f"example {number} is {shorten(str(item))}: give two strings, as (text, target) or by those keys.")


def _fault(text: str, target: str) -> str | None:
    for name, value in (("text", text), ("target", target)):
        if not value or value.isspace():
            return f"the {name} is empty: fill it in or remove the row."
        if not value.isascii() and _SURROGATE.search(value):
            return f"the {name} holds half of a character (a lone surrogate): it may have been cut short."
    return None


def _trim(target: str) -> str:
    """Drop the space that the encoder puts before a target anyway. More than one is indentation, and stays."""
    target = target.rstrip(" ")
    return target if target.startswith("  ") else target.removeprefix(" ")


def _label_key(label: str) -> str:
    """Spreadsheets and data frames write `true` as `TRUE`, and `1` as `1.0`."""
    label = label.strip().casefold()
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(label)) else label


def _without_decimal_zeros(examples: list[Example]) -> list[Example]:
    """A column of whole numbers that passed through a data frame has `1.0` for `1`."""
    dotted = next((example for example in examples if "." in example.target), None)
    if dotted is None or not all(isinstance(example.target, Number) for example in examples):
        return examples
    cause = f"every target is a whole number, so {dotted.target} is read as {_label_key(dotted.target)}"
    warnings.warn(f"{dotted.place}: {cause}. To keep the zeros, use --labels or JSON strings.", stacklevel=3)
    return [example._replace(target=Number(_label_key(example.target))) for example in examples]


def _refuse_total_row(path: Path, examples: list[Example], template: Template) -> None:
    last = examples[-1]
    if len(template.fields) == 1 and _WHOLE_NUMBER.fullmatch(last.target):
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
