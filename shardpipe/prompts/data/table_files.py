"""Rows from CSV and TSV."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Final

from shardpipe.prompts.data.rows import (
    MAX_ROW_CHARS,
    DataError,
    Row,
    find_columns,
    fold,
    missing_column,
    row_too_long,
    shorten,
)

HEAD_LINES = 200  # how much of a file is searched for its header and delimiter
_DELIMITERS = "\t,;|"
_NUMBERS_OF_DEFAULT_COLUMNS = {"text": "1", "target": "2"}


@dataclass(frozen=True)
class Layout:
    """Where a table keeps the wanted columns."""

    delimiter: str
    positions: list[int]
    width: int
    header_line: int = 0
    header: frozenset[str] = frozenset()  # folded
    cell_counts: frozenset[int] | None = None  # those that a row may have, where another could hide a shift


def table_rows(
    path: Path,
    columns: Sequence[str],
    encoding: str,
    *,
    delimiter: str | None,
    no_header: bool,
    is_label: Callable[[str], bool],
) -> Iterator[Row]:
    """The wanted columns, of which the last is the target, from each row below the header."""
    with path.open(encoding=encoding) as file, _field_limit():
        lines = list(islice(file, HEAD_LINES))
        for number, text in enumerate(lines, 1):
            if len(text) > 2 * MAX_ROW_CHARS:  # before it is parsed once for each delimiter
                raise row_too_long(path, number)
        heads = {candidate: _head(path, lines, candidate) for candidate in delimiter or _DELIMITERS}
        if not all(heads.values()):  # blank, or delimiters alone
            return
        layout = None if no_header else _layout_by_header(path, heads, columns)
        layout = layout or _layout_by_position(path, heads, columns, no_header, is_label)
        file.seek(0)
        quoted = layout.delimiter != "\t" or _quotes_are_syntax(file)
        file.seek(0)
        layout = _with_cell_counts(layout, heads[layout.delimiter])
        name_of = lru_cache(maxsize=1024)(_name)  # a million rows have few labels
        for line, cells in _cells(path, file, layout.delimiter, quoted):
            if line < layout.header_line:
                _check_is_title(path, line, cells, layout)
            elif line > layout.header_line:
                may_be_header = (
                    len(cells) > layout.positions[-1] and name_of(cells[layout.positions[-1]]) in layout.header
                )
                if not (may_be_header and _repeats_header(path, line, cells, columns, layout)):
                    yield line, _pick(path, line, cells, layout)


def _name(cell: str) -> str:
    return fold(cell).strip('"')  # after a joined file's byte-order mark, quotes are not syntax


def _check_is_title(path: Path, line: int, cells: list[str], layout: Layout) -> None:
    if all(position < len(cells) and cells[position] for position in layout.positions):
        cause = f"this row looks like an example, but the header is on line {layout.header_line}"
        raise DataError(path, line, f"{cause}: move the header to the top, or remove the row if it is a title.")


def _repeats_header(path: Path, line: int, cells: list[str], columns: Sequence[str], layout: Layout) -> bool:
    """As joined files do."""
    names = list(map(_name, cells))
    if not set(map(fold, columns)) <= set(names):
        return False
    if find_columns(path, line, names, columns) != layout.positions:
        raise DataError(path, line, "a second header has the columns in another order: give all rows the same order.")
    return True


def _with_cell_counts(layout: Layout, rows: list[Row]) -> Layout:
    """If the last column is not a wanted one, a row with a cell too many or too few would still seem whole."""
    if max(layout.positions) == layout.width - 1:
        return layout
    counts = Counter(len(cells) for line, cells in rows if line > layout.header_line)
    return replace(layout, cell_counts=frozenset([layout.width, *(count for count, _ in counts.most_common(1))]))


@contextmanager
def _field_limit() -> Iterator[None]:
    before = csv.field_size_limit(MAX_ROW_CHARS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _cells(path: Path, lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[Row]:
    """Each row that is not blank, with its cells stripped, except those that hold a line break."""
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if sum(map(len, row)) > MAX_ROW_CHARS:
                raise row_too_long(path, line)
            if any(cells := [cell if "\n" in cell and not cell.isspace() else cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_long(path, line) from None
        cause = f'a quoted value is not closed properly ({error}). Write a quote inside quotes as "".'
        raise DataError(path, line, cause) from None


def _quotes_are_syntax(lines: Iterable[str]) -> bool:
    """Spreadsheets quote TSV as they do CSV, while data sets leave quotes in the text as they are."""
    try:
        rows = csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True)
        # A cell with both has swallowed the rows between two stray quotes.
        return not any("\n" in cell and "\t" in cell for row in rows for cell in row)
    except csv.Error:
        return False


def _head(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    """The first rows as they would be with this delimiter."""
    rows: list[Row] = []
    quoted = delimiter != "\t" or _quotes_are_syntax(lines)
    try:
        rows.extend(_cells(path, lines, delimiter, quoted))
    except DataError:  # the delimiter is only a guess, and the full read reports a fault that is real
        return rows or list(_cells(path, lines, delimiter, quoted=False))
    return rows


def _layout_by_header(path: Path, heads: dict[str, list[Row]], columns: Sequence[str]) -> Layout | None:
    if all(column.isdecimal() for column in columns):
        return None
    wanted = set(map(fold, columns))
    for delimiter, rows in heads.items():
        for line, cells in rows:
            if wanted <= set(map(fold, cells)):
                width = max(i for i, cell in enumerate(cells) if cell) + 1
                positions = find_columns(path, line, cells, columns)
                return Layout(delimiter, positions, width, line, frozenset(map(fold, cells)))
    return None


def _layout_by_position(
    path: Path, heads: dict[str, list[Row]], columns: Sequence[str], no_header: bool, is_label: Callable[[str], bool]
) -> Layout:
    delimiter = _steadiest_delimiter(path, heads)
    rows = heads[delimiter]
    line, first = next((row for row in rows if len(row[1]) > 1), rows[0])
    width = max((i for _, cells in rows for i, cell in enumerate(cells[: len(first)], 1) if cell), default=1)
    numbers = [_NUMBERS_OF_DEFAULT_COLUMNS.get(column, column) if width == 2 else column for column in columns]
    if all(number.isdecimal() and 1 <= int(number) <= min(width, len(first)) for number in numbers):
        positions = [int(number) - 1 for number in numbers]
        if no_header or _starts_with_an_example(first, rows, positions[-1], is_label):
            return Layout(delimiter, positions, width)
    elif no_header:
        cause = f"the row has {width} column(s): give --text-column and --target-column as numbers from 1 to {width}."
        raise DataError(path, line, cause)
    wanted = set(map(fold, columns))  # the likeliest header may lie below a title
    line, first = max([(line, first), *rows], key=lambda row: len(wanted & set(map(fold, row[1]))))
    missing = next((column for column in columns if fold(column) not in map(fold, first)), columns[0])
    raise DataError(path, line, missing_column(missing, first) + " If the file has no header, pass --no-header.")


def _starts_with_an_example(first: list[str], rows: list[Row], target: int, is_label: Callable[[str], bool]) -> bool:
    """A column's name is not one of its labels."""
    others = (cells[target] for _, cells in rows if cells != first and len(cells) > target)
    return bool(first[target]) and (is_label(first[target]) or first[target] in others)


def _steadiest_delimiter(path: Path, heads: dict[str, list[Row]]) -> str:
    """The delimiter that cuts the most rows into the same number of columns."""
    votes = {
        delimiter: max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)
        for delimiter, rows in heads.items()
    }
    most = max(votes.values())
    best = [delimiter for delimiter, count in votes.items() if count == most]
    if most and len(best) > 1 and "\t" not in best:  # prose has commas and semicolons, but no tabs
        raise DataError(path, None, f"both {best[0]!r} and {best[1]!r} could separate the columns: pass --delimiter.")
    return best[0]


def _pick(path: Path, line: int, cells: list[str], layout: Layout) -> list[str]:
    is_odd = layout.cell_counts is not None and len(cells) not in layout.cell_counts
    if any(cells[layout.width :]) or (is_odd and len(cells) > layout.width):
        cause = f"the row has {len(cells)} columns, not {layout.width}: quote a value that holds {layout.delimiter!r}."
        raise DataError(path, line, cause)
    if len(cells) <= max(layout.positions) or is_odd:
        cause = f"the row {shorten(cells[0])} has {len(cells)} of {layout.width} columns: complete or remove it."
        raise DataError(path, line, cause)
    return [cells[position] for position in layout.positions]
