"""Rows from CSV and TSV. The `csv` module parses them; this file finds the header and the columns."""

import csv
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Final

from shardpipe.prompts.data.rows import MAX_ROW_CHARS, DataError, Row, find_columns, fold, row_too_long, shorten

HEAD_ROWS = 200  # how much of a file is searched for its header and delimiter
_DELIMITERS = "\t,;|"
_NUMBERS_OF_DEFAULT_COLUMNS = {"text": "1", "target": "2"}
_MAX_WRITTEN_CHARS = 2 * MAX_ROW_CHARS  # a quote is written twice


@dataclass(frozen=True)
class Table:
    """A file, and how it is written. What the user left open is settled from the file."""

    path: Path
    encoding: str
    delimiter: str  # "": any of the usual ones
    quotes: bool | None  # False: they are ordinary characters
    header_line: int | None
    no_header: bool

    def rows(self, *, strict: bool = True, texts: Sequence[int] = ()) -> Iterator[Row]:
        """Each row that is not blank. The first that loses an indentation in the columns `texts` is warned of."""
        line = first = self.header_line or 1
        written = ""  # the row's first line

        def lines() -> Iterator[str]:
            nonlocal written
            size = 0  # of the row so far, which is refused before it can fill the memory
            with self.path.open(encoding=self.encoding) as file:
                for number, text in enumerate(iter(partial(file.readline, _MAX_WRITTEN_CHARS + 1), ""), 1):
                    if (size := len(text) + (size if number > line else 0)) > _MAX_WRITTEN_CHARS:
                        raise row_too_long(self.path, min(line, number))
                    written = text if number == line else written
                    if number >= first:
                        yield text

        quoting: Final = csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL
        reader = csv.reader(lines(), delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                if sum(map(len, row)) > MAX_ROW_CHARS:
                    raise row_too_long(self.path, line)
                if any(cells := list(map(_unpadded, row))):
                    if texts and self._loses_indentation(written, cells, texts):
                        cause = "the spaces before a text are dropped. If they are indentation, put the value in quotes"
                        warnings.warn(f"{self.path}, line {line}: {cause}, or use JSON.", stacklevel=2)
                        texts = ()
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise row_too_long(self.path, line) from None
            cause = f'a quoted value is not closed properly ({error}). Write a quote inside quotes as "".'
            raise DataError(self.path, line, f"{cause} If quotes are plain text here, pass --no-quotes.") from None

    def _loses_indentation(self, written: str, cells: list[str], texts: Sequence[int]) -> bool:
        if not written.startswith("  ") and f"{self.delimiter}  " not in written:
            return False
        quoting: Final = csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL
        pairs = enumerate(
            zip(next(csv.reader([written], delimiter=self.delimiter, quoting=quoting)), cells, strict=False)
        )
        return any(i in texts and cell and raw.startswith("  ") and raw.strip() == cell for i, (raw, cell) in pairs)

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


def table_rows(given: Table, columns: Sequence[str], is_label: Callable[[str], bool]) -> Iterator[Row]:
    """The wanted columns, of which the last is the target, from each row below the header."""
    with _field_limit():
        tables = [replace(given, delimiter=delimiter) for delimiter in given.delimiter or _DELIMITERS]
        heads = {table: table.head()[: 1 if given.header_line else None] for table in tables}
        if not all(heads.values()):  # blank, or delimiters alone
            return
        widest = max(len(cells) for head in heads.values() for _, cells in head)
        by_number = given.no_header or (not given.header_line and all(_is_position(each, widest) for each in columns))
        table = (None if by_number else _from_header(heads, columns)) or _steadiest(heads)
        if table.quotes is None and table.delimiter == "\t":
            table = replace(table, quotes=_is_validly_quoted(table))
        head, header = table.head(), set[str]()
        if table.header_line:
            line, names = head.pop(0)
            positions, width = find_columns(table.path, line, names, columns), _width(names)
            if not all(column.isdecimal() for column in columns):  # Further down, a row of numbers is an example.
                header = set(map(_name, names))
        else:
            positions, width = _by_position(table, head, columns, is_label)
        # If the last column is not a wanted one, a row with a cell too many or too few would still seem whole.
        usual = {width, *(count for count, _ in Counter(len(cells) for _, cells in head).most_common(1))}
        for line, cells in islice(table.rows(texts=positions[:-1]), bool(table.header_line), None):
            if not (header and _is_header(table.path, (line, cells), header, columns, positions)):
                is_odd = max(positions) < width - 1 and len(cells) not in usual
                if is_odd or len(cells) <= max(positions) or any(cells[width:]):
                    raise _ragged(table, line, cells, width)
                yield line, [cells[position] for position in positions]


def _unpadded(cell: str) -> str:
    """Several lines, or an indented one, stay as they are."""
    return cell if ("\n" in cell or cell.startswith(("\t", "  "))) and not cell.isspace() else cell.strip()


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


def _from_header(heads: dict[Table, list[Row]], columns: Sequence[str]) -> Table | None:
    """The table that starts at the first row that names every wanted column."""
    wanted = set(map(fold, columns))
    for table, rows in heads.items():
        for index, (line, names) in enumerate(rows):
            if wanted <= set(map(fold, names)):
                positions = find_columns(table.path, line, names, columns)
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
        for rows in (head, replace(table, quotes=False).head() if table.delimiter == "\t" else []):
            votes[table] = max(votes[table], 0, *Counter(len(cells) for _, cells in rows if len(cells) > 1).values())
    (best, most), *others = votes.most_common()
    is_tsv = best.delimiter == "\t" and best.path.suffix.lower() != ".csv"
    if most and others and others[0][1] == most and not is_tsv:
        cause = f"both {best.delimiter!r} and {others[0][0].delimiter!r} could separate the columns: pass --delimiter."
        raise DataError(best.path, None, cause)
    return best


def _is_validly_quoted(table: Table) -> bool:
    """Spreadsheets quote TSV as they do CSV, while data sets leave quotes in the text as they are."""
    try:
        spanning = [line for line, cells in table.rows() if any("\n" in cell for cell in cells)]
    except DataError:
        return False
    if spanning and len({len(cells) for _, cells in replace(table, quotes=False).rows()}) == 1:
        cause = "a quoted value runs over several lines, each of which could be a row. It is read as one value"
        warnings.warn(f"{table.path}, line {spanning[0]}: {cause}: pass --quotes if so, or --no-quotes.", stacklevel=2)
    return True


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
        names = [cell for cell in first if cell]
        is_numbering = len(names) > 1 and any(names == [str(i + start) for i in range(len(names))] for start in (0, 1))
        # A column's name is not one of its labels.
        if table.no_header or (not is_numbering and label and (is_label(label) or label in others)):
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
    hint = " Quotes were read as text: if they enclose values, --quotes finds the faulty one."
    return DataError(table.path, line, cause + hint * (table.quotes is False))
