"""Rows from CSV and TSV. The `csv` module parses them; this file finds the header and the columns."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Final

from shardpipe.prompts.data.records import AnyRow, Columns
from shardpipe.prompts.data.rows import (
    MAX_ROW_CHARS,
    DataError,
    Indented,
    Row,
    find_columns,
    fold,
    row_too_long,
    shorten,
)

HEAD_ROWS = 200  # how much of a file is searched for its header and delimiter
_DELIMITERS = "\t,;|"
_NUMBERS_OF_DEFAULT_COLUMNS = {"text": "1", "target": "2"}
_MAX_WRITTEN_CHARS = 2 * MAX_ROW_CHARS  # a quote is written twice
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)\s*")
_GUARD = "\ud800"  # Keeps the csv module from skipping indentation. It is a lone surrogate, which no valid text holds.
_MAY_BE_QUOTED = re.compile(r' *"(?:[^"]|"")*+"? *')
_SENTENCE = re.compile(r"(\S+\s+){7}.*|(\S+\s+)+\S*[.!]|.*[\u3002\uff01]", re.DOTALL)  # eight words, or a full stop
_MAY_BE_A_NAME = re.compile(r"(\w{1,30}(\.|( \w+){0,2}))?")  # an abbreviation, or at most three words


@dataclass(frozen=True)
class Table:
    """A file, and how it is written. What the user left open is settled from the file."""

    path: Path
    encoding: str
    delimiter: str  # "": any of the usual ones
    quotes: bool | None  # False: they are ordinary characters. None: they enclose values in a CSV, or must not matter.
    header_line: int | None
    no_header: bool
    is_aligned: bool = False  # Spaces before a cell line up the columns, and are no indentation.
    prose: frozenset[int] = frozenset()  # The columns that are not of numbers. In the others, spaces only align those.

    def rows(self, *, strict: bool = True) -> Iterator[Row]:
        """Each row that is not blank."""
        line = first = self.header_line or 1

        def lines() -> Iterator[str]:
            size = 0  # of the row so far, which is refused before it can fill the memory
            with self.path.open(encoding=self.encoding) as file:
                for number, text in enumerate(iter(partial(file.readline, _MAX_WRITTEN_CHARS + 1), ""), 1):
                    if (size := len(text) + (size if number > line else 0)) > _MAX_WRITTEN_CHARS:
                        raise row_too_long(self.path, min(line, number))
                    if number >= first:
                        yield indentation.sub(_GUARD, text) if "  " in text and not self.is_aligned else text

        # Only CSV has a standard. Spreadsheets quote other tables likewise, while data sets leave quotes in the text.
        is_unsure = self.quotes is None and not (self.path.suffix.lower() == ".csv" and self.delimiter in ",;")
        is_plain = is_unsure or self.quotes is False
        quoting: Final = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
        start = "[^ ]" if is_plain else '[^ "]'
        indentation = re.compile(f"(?<![^{re.escape(self.delimiter)}])(?=  +{start})")
        reader = csv.reader(lines(), delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                if sum(map(len, row)) > MAX_ROW_CHARS:
                    raise row_too_long(self.path, line)
                if any(cells := [_unpadded(cell, at in self.prose) for at, cell in enumerate(row)]):
                    if strict and is_unsure and (cell := next(filter(_MAY_BE_QUOTED.fullmatch, cells), None)):
                        cause = f"the quotes of {shorten(cell)} may enclose the value, or be a part of it"
                        remedy = "pass --quotes if a spreadsheet or a CSV writer saved the file, or else --no-quotes."
                        raise DataError(self.path, line, f"{cause}: {remedy}")
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise row_too_long(self.path, line) from None
            cause = f'a quoted value is not closed properly ({error}). Write a quote inside quotes as "".'
            raise DataError(self.path, line, f"{cause} If quotes are plain text here, pass --no-quotes.") from None

    def head(self) -> list[Row]:
        """The first rows, to find names and labels in. A fault in the quotes is left for the full read to report."""
        try:
            return [
                (line, [cell[:1000] for cell in cells]) for line, cells in islice(self.rows(strict=False), HEAD_ROWS)
            ]
        except DataError:  # with another delimiter than the file's, a quote may run on past the limit
            if self.quotes is False:
                raise
            return replace(self, quotes=False).head()


def table_rows(given: Table, columns: Columns, is_label: Callable[[str], bool]) -> Iterator[AnyRow]:
    """Each row below the header."""
    with _field_limit():
        tables = [replace(given, delimiter=delimiter) for delimiter in given.delimiter or _DELIMITERS]
        heads = {table: table.head()[: 1 if given.header_line else None] for table in tables}
        if not all(heads.values()):  # blank, or delimiters alone
            return
        widest, wanted = max(len(cells) for head in heads.values() for _, cells in head), columns.of_a_pair()
        by_number = given.no_header or (not given.header_line and all(_is_position(each, widest) for each in wanted))
        table = (None if by_number else _from_header(heads, columns)) or _steadiest(heads)
        head, header, choice = list(islice(table.rows(), HEAD_ROWS)), set[str](), None
        if table.header_line:
            line, names = head.pop(0)
            choice, width = columns.choose(table.path, line, names), _width(names)
            table = replace(table, is_aligned=any(name.startswith("  ") for name in names))
            wanted = choice.columns.of_a_pair()
            positions = choice.positions[: len(wanted)]
            if not all(column.isdecimal() for column in wanted):  # Further down, a row of numbers is an example.
                header = set(map(_name, names))
        else:
            positions, width = _by_position(table, head, wanted, is_label)
        table = replace(table, prose=_prose_columns(head))
        # If the last column is not a wanted one, a row with a cell too many or too few would still seem whole.
        usual = {width, *(count for count, _ in Counter(len(cells) for _, cells in head).most_common(1))}
        for line, cells in islice(table.rows(), bool(table.header_line), None):
            if not (header and _is_header(table.path, (line, cells), header, wanted, positions)):
                is_odd = max(positions) < width - 1 and len(cells) not in usual
                if is_odd or len(cells) <= max(positions) or any(cells[width:]):
                    raise _ragged(table, line, cells, width)
                if choice and choice.beside:
                    yield choice.row(line, [cells[at] if at < len(cells) else "" for at in choice.positions])
                else:
                    yield line, [cells[at] for at in positions]


def _unpadded(cell: str, is_prose: bool) -> str:
    """Several lines, or an indented one, stay as they are."""
    is_unquoted, cell = cell.startswith(_GUARD), cell.replace(_GUARD, "")
    if cell.isspace() or not ("\n" in cell or cell.startswith(("\t", "  "))):
        return cell.strip()
    if not is_unquoted:
        return cell
    return cell.strip() if not is_prose and _NUMBER.fullmatch(cell) else Indented(cell)


def _prose_columns(rows: list[Row]) -> frozenset[int]:
    """Those in which at most half of the values are numbers."""
    lead = Counter[int]()
    for _, cells in rows:
        lead.update({at: 1 if _NUMBER.fullmatch(cell) else -1 for at, cell in enumerate(cells) if cell})
    return frozenset(at for at, numbers_ahead in lead.items() if numbers_ahead <= 0)


def _width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell), default=1)


def _is_position(column: str, width: int) -> bool:
    return column.isdecimal() and 1 <= int(column) <= width


@contextmanager
def _field_limit() -> Iterator[None]:
    before = csv.field_size_limit(MAX_ROW_CHARS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _from_header(heads: dict[Table, list[Row]], columns: Columns) -> Table | None:
    """The table that starts at the first row that names every wanted column."""
    for table, rows in heads.items():
        for index, (line, names) in enumerate(rows):
            if form := columns.among(names):
                positions = find_columns(table.path, line, names, form.of_a_pair())
                for above, cells in rows[:index]:
                    if all(position < len(cells) and cells[position] for position in positions):
                        cause = f"this row looks like an example, but the header is on line {line}: move the header"
                        raise DataError(table.path, above, f"{cause} up, or pass --header-line {line} to skip a title.")
                return replace(table, header_line=line)
    return None


def _is_header(path: Path, row: Row, header: set[str], columns: Sequence[str], positions: list[int]) -> bool:
    """Joined files repeat it."""
    line, cells = row
    if len(cells) <= positions[-1] or _name(cells[positions[-1]]) not in header:
        return False
    names = list(map(_name, cells))
    if not set(map(fold, columns)) <= set(names):
        return False
    if find_columns(path, line, names, columns) != positions:
        raise DataError(path, line, "a second header has the columns in another order: give all rows the same order.")
    return True


@lru_cache(maxsize=64)  # a million rows have few labels
def _name(cell: str) -> str:
    return fold(cell).strip('"')  # after a joined file's byte-order mark, quotes are not syntax


def _steadiest(heads: dict[Table, list[Row]]) -> Table:
    """The table whose delimiter cuts the most rows into the same number of columns."""
    votes = Counter[Table]()
    for table, head in heads.items():
        votes[table] = max(Counter(len(cells) for _, cells in head if len(cells) > 1).values(), default=0)
    (best, most), *others = votes.most_common()
    is_tsv = best.delimiter == "\t" and best.path.suffix.lower() != ".csv"
    if most and others and others[0][1] == most and not is_tsv:
        cause = f"both {best.delimiter!r} and {others[0][0].delimiter!r} could separate the columns: pass --delimiter."
        raise DataError(best.path, None, cause)
    return best


def _by_position(
    table: Table, rows: list[Row], columns: Sequence[str], is_label: Callable[[str], bool]
) -> tuple[list[int], int]:
    """The wanted columns' positions and the width of a table without a header."""
    line, first = next((row for row in rows if len(row[1]) > 1), rows[0])
    width = max(_width(cells[: len(first)]) for _, cells in rows)
    numbers = [_NUMBERS_OF_DEFAULT_COLUMNS.get(column, column) if width == 2 else column for column in columns]
    remedy = " If the file has no header, pass --no-header."
    if all(_is_position(number, width) for number in numbers):
        positions = [int(number) - 1 for number in numbers]
        label = first[positions[-1]]
        others = (cell for _, cells in rows if cells != first for cell in cells[positions[-1] :][:1])
        is_numbering = all(cell.isdecimal() for cell in first if cell)  # as pandas names columns
        # A column may be named for one of its labels, so only the rest of the row can show that it is no header.
        has_no_names = not all(_MAY_BE_A_NAME.fullmatch(cell) or cell == label for cell in first)
        is_example = any(map(_SENTENCE.fullmatch, first)) or (_NUMBER.fullmatch(label) and has_no_names)
        if table.no_header or (is_example and (is_label(label) or label in others)):
            return positions, width
        remedy += f" If this row is a header of numbers, also pass --header-line {line}." * is_numbering
    elif table.no_header:
        cause = f"the row has {width} column(s): give --text-column and --target-column as numbers from 1 to {width}."
        raise DataError(table.path, line, cause)
    wanted = set(map(fold, columns))  # the likeliest header may lie below a title
    line, first = max([(line, first), *rows], key=lambda row: len(wanted & set(map(fold, row[1]))))
    find_columns(table.path, line, first, columns, remedy)
    raise DataError(table.path, line, f"a header or an example? Pass --header-line {line} or --no-header.")


def _ragged(table: Table, line: int, cells: list[str], width: int) -> DataError:
    if len(cells) > width:
        cause = f"the row has {len(cells)} columns, not {width}: quote a value that holds {table.delimiter!r}."
    else:
        cause = f"the row {shorten(cells[0])} has {len(cells)} of {width} columns: complete or remove it."
    return DataError(table.path, line, cause)
