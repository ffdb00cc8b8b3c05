"""What the JSON and table readers share: a row, how columns are matched, and the limits."""

from collections.abc import Sequence
from pathlib import Path

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARS = 1_000_000

Row = tuple[int, list[str]]  # the line it starts on, and the values of the wanted columns


class Number(str):
    """A number as a table or JSON spells it. Unlike a JSON string, it may have gained or lost decimal zeros."""

    __slots__ = ()


class DataError(ValueError):
    """A data file cannot be read as it stands."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)

    def __str__(self) -> str:
        path, line, cause = self.args
        return f"{path}: {cause}" if line is None else f"{path}, line {line}: {cause}"


def fold(name: str) -> str:
    """A column's name without what people vary: case, and spaces or underscores around and between words."""
    return " ".join(name.replace("\ufeff", "").replace("_", " ").casefold().split())


def shorten(value: str) -> str:
    """A value from a file, fit for a one-line message."""
    return repr(value if len(value) <= 40 else value[:37] + "...")


def find_columns(path: Path, line: int, names: Sequence[str], wanted: Sequence[str], remedy: str = "") -> list[int]:
    """The position among `names` of each wanted column."""
    positions = []
    for column in wanted:
        matches = [i for i, name in enumerate(names) if fold(name) == fold(column)]
        if len(matches) > 1:
            raise DataError(path, line, f"{len(matches)} columns are named {column!r}: rename all but one.")
        if not matches:
            cause = f"no column {column!r} among {', '.join(map(shorten, names[:10])) or 'nothing'}"
            raise DataError(path, line, f"{cause}. Name the columns with --text-column and --target-column.{remedy}")
        positions.append(matches[0])
    return positions


def row_too_long(path: Path, line: int, remedy: str = "") -> DataError:
    return DataError(path, line, f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters.{remedy}")
